"""Against the numbers of the peers' own code, in float64."""

from functools import partial

import numpy as np
import pytest
import torch

import bwref
from bwref.losses import whitening_mse
from bwref.torch import GroupWhitening, InstanceWhitening, SwitchableWhitening
from tests.support.family import PEERS
from tests.support.oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.* cannot")


def made(kind, **arguments):
    module = kind(8, dtype=torch.float64, **arguments)
    names = {"weight": "gamma", "bias": "beta", "covariance_logits": "cov_logits"}
    for name, parameter in module.named_parameters():
        parameter.data = torch.tensor(PEERS[names.get(name, name)][: len(parameter)])
    return module


def switchable(*more):
    settings = {"method": "itn", "momentum": 0.01, "group_size": 4, "initial_variance": 0}
    return made(SwitchableWhitening, statistics=["batch", "instance", *more], **settings)


def check(case, function, names, dy=None, **others):
    inputs = {name: torch.tensor(PEERS[name], requires_grad=True) for name in names.split()}
    y = function(*inputs.values())
    assert_close(y.detach(), PEERS[f"{case}.out"], 1e-8)
    y.backward(None if dy is None else torch.tensor(dy))
    recorded = {key.split(".d_")[1]: x for key, x in PEERS.items() if key.startswith(f"{case}.d_")}
    for name, expected in recorded.items():
        assert_close((inputs | others)[name].grad, expected, 1e-6)


def test_group_whitening():
    check("gw_itn", made(GroupWhitening, eps=0, groups=4), "img", PEERS["img_dy"])
    check("gw_svd", made(GroupWhitening, groups=4, method="zca"), "img", PEERS["img_dy"])
    check("gw_rows", lambda a: bwref.group_whiten(a, groups=2, epsilon=0), "a", PEERS["rows_dy"])


def test_instance_whitening():
    check(
        "iw",
        made(InstanceWhitening, affine=False, group_size=4, method="itn"),
        "img",
        PEERS["img_dy"],
    )
    function = partial(bwref.instance_whiten, method="itn", axis=1, group_size=4)
    check("iw", function, "img", PEERS["img_dy"])


def test_switchable_whitening():
    for case, module in (("sw3", switchable("layer")), ("sw2", switchable())):
        logits = {"mean_logits": module.mean_logits, "cov_logits": module.covariance_logits}
        check(case, module, "img", PEERS["img_dy"], **logits)
    assert_close(module.running_mean, PEERS["sw2.running_mean"].ravel(), 1e-8)
    assert_close(module.running_covariance, PEERS["sw2.running_cov"], 1e-8)
    check("sw2_eval", module.eval(), "img2", PEERS["img_dy"])


@pytest.mark.parametrize(
    ("case", "names"), [("htdt", "a b"), ("lightly", "a b"), ("htdt3", "a b c")]
)
def test_whitening_mse(case, names):
    settings = {"slice_size": 16, "permutation": PEERS["row_perm"]}
    check(f"wmse_{case}", lambda *views: whitening_mse(views, **settings), names)


def test_wct_and_coral():
    def wct(content, style):
        return bwref.transfer(content, style, axis=0, epsilon=(1, 0))

    check("wct", wct, "content style", PEERS["img_dy"][0])
    assert_close(wct(PEERS["content"], PEERS["style_flat"]), PEERS["wct_flat.out"], 1e-8)
    for case, ridge in (("coral_adapt", 1e-5), ("coral_adapt1", 1)):
        y = bwref.transfer(PEERS["a"], PEERS["target"], epsilon=ridge, center=False)
        assert isinstance(y, np.ndarray)
        assert_close(y, PEERS[f"{case}.out"], 1e-8)

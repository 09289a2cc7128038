"""What ``BatchNormalization`` survives in PyTorch, every method survives."""

import copy
import io

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support import features
from tests.support.feature_oracle import DY, V, X

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning"
)
FEATURES = []
feature = FEATURES.append


class Called(torch.nn.Module):
    def __init__(self, layer, training):
        super().__init__()
        self.layer, self.mode = layer, training

    def forward(self, x):
        return self.layer(x, training=self.mode)


class Tagged(torch.Tensor):
    pass


def first_order(function, name="dx"):
    y = function(x := torch.tensor(X, requires_grad=True))
    y.backward(torch.tensor(DY))
    return {"y": y.as_subclass(torch.Tensor), name: x.grad}


def pure_loss(layer):
    groups = [
        [v.value for v in each]
        for each in (layer.trainable_variables, layer.non_trainable_variables)
    ]
    return lambda x: (layer.stateless_call(*groups, x, training=True)[0] * torch.tensor(DY)).sum()


def traced_and_loaded(module):
    torch.jit.save(
        torch.jit.trace(module, torch.tensor(2 * X[:20]), check_trace=not module.mode),
        file := io.BytesIO(),
    )
    return torch.jit.load(io.BytesIO(file.getvalue()))


@feature
def training_between_inference_and_its_backward(layer):
    def interleaved(x):
        y = layer(x)
        layer(3 * x.detach(), training=True)
        return y

    return first_order(interleaved, "inference_dx")


@feature
def a_subclass_changed_in_place(layer):
    return first_order(lambda x: layer(x.as_subclass(Tagged), training=True).mul_(2).div_(2))


def torchscript_at_inference(layer):
    return first_order(traced_and_loaded(Called(layer, False)), "inference_dx")


def torchscript_in_training(layer):
    return first_order(traced_and_loaded(Called(layer, True)))


if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has no TorchScript.
    FEATURES += [torchscript_at_inference, torchscript_in_training]


@feature
def checkpointing(layer):
    return first_order(lambda x: checkpoint(Called(layer, True), x, use_reentrant=False))


@feature
def forward_mode(layer):
    x, v = torch.tensor(X), torch.tensor(V)
    product = torch.func.jvp(torch.func.grad(pure_loss(layer)), (x,), (v,))[1]
    return {
        "slope": torch.func.jvp(pure_loss(layer), (x,), (v,))[1],
        "curvature": (product * v).sum(),
    }


@feature
def vmap(layer):
    return {
        "dx": torch.func.vmap(torch.func.grad(pure_loss(layer)))(
            torch.tensor(np.stack([X, 2 * X]))
        )[0]
    }


@feature
def training_after_inference_mode(layer):
    with torch.inference_mode():
        layer(torch.tensor(X))
    with torch.autograd.set_detect_anomaly(True):
        return first_order(Called(layer, True))


@feature
def a_deep_copy(layer):
    return {"y": copy.deepcopy(layer)(X)}


@pytest.mark.parametrize("norm", features.NORMS)
@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_feature(feature, norm):
    features.check(norm, feature(features.build(norm)))


@pytest.mark.parametrize("norm", features.NORMS[1:])
def test_an_averaged_g_outlives_a_training_call(norm):
    [interleaved] = (f for f in FEATURES if f.__name__.startswith("training_between"))
    features.check(norm, interleaved(features.build(norm, estimate="whitening")))

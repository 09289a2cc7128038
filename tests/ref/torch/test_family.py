"""Instance, group and switchable whitening as modules."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from torch import nn

import bwref.torch
from bwref.torch import (
    GroupWhitening,
    InstanceWhitening,
    SwitchableWhitening,
    convert,
    freeze,
    recalibrate,
)
from tests.support import family, oracle, random_layers
from tests.support.oracle import DATA, assert_close

MODULES = {
    "instance": (InstanceWhitening, {"group_size": 4}),
    "group": (GroupWhitening, {"groups": 3}),
    "switchable": (SwitchableWhitening, {"group_size": 4}),
}
each_kind = pytest.mark.parametrize("kind", MODULES)


def build(kind):
    """A module for 6 channels, and its oracle for channels first."""
    make, settings = MODULES[kind]

    def expected(x, **others):
        x = np.moveaxis(np.float64(x), 1, -1)
        return np.moveaxis(getattr(family, kind)(x, **settings, **others), -1, 1)

    return make(6, **settings), expected


@pytest.fixture
def x(rng):
    return torch.tensor(oracle.correlated(rng, (4, 6, 5, 4), 1), dtype=torch.float32)


@each_kind
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_values_and_two_derivatives(kind, x, layout):
    (module, expected), (dy, v) = build(kind), torch.randn(2, *x.shape)
    given = x.contiguous(memory_format=layout).clone().requires_grad_()
    y = module(given)
    assert y.stride() == given.stride()
    assert_close(y.detach(), expected(x), 1e-4)
    [dx] = torch.autograd.grad(y.mul_(1), given, dy, create_graph=True)

    def slope(x):
        return oracle.directional_derivative(
            lambda x: np.sum(expected(x) * dy.numpy()), x, v.numpy(), 1e-3
        )

    assert_close((dx * v).sum().detach(), slope(x), 1e-3)
    curvature = (torch.autograd.grad(dx, given, v)[0] * v).sum()
    assert_close(curvature, oracle.directional_derivative(slope, x, v.numpy(), 1e-3), 1e-3)


@each_kind
def test_half_precision_and_the_meta_device(kind, x):
    module, expected = build(kind)
    module.to("meta").to_empty(device="cpu").reset_parameters()
    y = copy.deepcopy(module).half()(x := (300 * x).half())
    assert y.dtype == torch.float16
    assert_close(y.detach(), expected(x.numpy()), 2e-3)


@pytest.mark.slow
@each_kind
def test_compiled(kind, x):
    torch.compiler.reset()
    module, expected = build(kind)
    y = torch.compile(module, fullgraph=True, backend="aot_eager")(
        given := x.clone().requires_grad_()
    )
    y.sin().sum().backward()
    oracle.assert_gradient(given.grad, lambda x: np.sin(expected(x)).sum(), x, 1e-4)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@each_kind
def test_onnx_with_free_sizes(kind, x):
    module, expected = build(kind)
    sizes = (dict.fromkeys([0, 2], torch.export.Dim.DYNAMIC),)
    program = torch.onnx.export(module.eval(), (x,), dynamic_shapes=sizes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    other = np.ascontiguousarray(x[:3, :, 1:])
    running = {"running": (np.zeros(6), np.eye(6))} if kind == "switchable" else {}
    assert_close(session.run(None, {"input": other})[0], expected(other, **running), 1e-4)


@each_kind
def test_convert_recalibrate_and_freeze(kind, x):
    old = nn.Sequential(nn.BatchNorm2d(6))
    nn.init.constant_(old[0].weight, 2)
    new = convert(old, to=kind, data=x, batch_size=len(x), **MODULES[kind][1]).eval()
    assert_close(new(x).detach(), 2 * build(kind)[1](x), 1e-4)
    with pytest.raises(ValueError, match="'0' whiten each example"):
        freeze(new)
    if kind == "switchable":
        recalibrate(new, 3 * x + 1, batch_size=1)
        assert_close(new(3 * x + 1).detach(), 2 * build(kind)[1](3 * x + 1), 1e-4)
    else:
        with pytest.raises(ValueError, match="keep none"):
            recalibrate(new, x)


def test_a_stored_state_dict():
    stored = np.load(DATA / "family/expected.npz")
    model = nn.Sequential(*(build(kind)[0] for kind in MODULES)).eval()
    with pytest.raises(RuntimeError, match="`method='itn'`"):
        model.load_state_dict(state := torch.load(DATA / "family/state.pt"))
    for module in model:
        module.method = "itn"
    model.load_state_dict(state)
    y = model(torch.tensor(stored["x"]).movedim(-1, 1)).movedim(1, -1)
    assert_close(y.detach(), stored["y"], 1e-4)


@pytest.mark.filterwarnings("ignore:.*cannot (be )?whiten")
@given(random_layers.generators, random_layers.family_settings)
def test_any_member_whitens_each_example_as_the_reference_does(rng, member):
    kind, chosen = member
    module = getattr(bwref.torch, f"{kind.title()}Whitening")(12, axis=-1, **chosen)
    random_layers.assert_whitens_each_example(
        rng, kind, chosen, lambda x: module(torch.tensor(x)).detach().numpy()
    )

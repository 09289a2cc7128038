"""What ``nn.BatchNorm2d`` survives in PyTorch, every method survives."""

import copy
import io
import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jvp, stack_module_state, vmap
from torch.utils.checkpoint import checkpoint

from bwref.torch import BatchWhitening
from tests.support import feature_oracle
from tests.support.feature_oracle import NORMS
from tests.support.oracle import DEFAULT

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
# The oracle's rows, as channels-last images.
X, DY, V = (
    torch.tensor(rows).reshape(4, 2, 4, 4).permute(0, 3, 1, 2)
    for rows in (feature_oracle.X, feature_oracle.DY, feature_oracle.V)
)
FEATURES, SLOW = [], []
feature, slow_feature = FEATURES.append, SLOW.append


def build(norm):
    """The control or a method, in training, with the statistics of X."""
    if norm == "control":
        module = nn.BatchNorm2d(4, 1e-3, 1.0)
    else:
        module = BatchWhitening(4, 1e-3, 1.0, method=norm, iterations=2)
    for buffer, values in zip(module.buffers(), feature_oracle.statistics(norm), strict=False):
        buffer.copy_(torch.tensor(values))
    return module


def batch_for(module):
    """A batch norm's running variance is the unbiased one, so it gets many copies of the batch."""
    return X if isinstance(module, BatchWhitening) else X.repeat(2048, 1, 1, 1)


def check(norm, results):
    def rows(x):
        x = torch.as_tensor(x).detach().as_subclass(torch.Tensor).float()
        return (x.permute(0, 2, 3, 1).reshape(-1, 4) if x.ndim else x).numpy()

    feature_oracle.check(norm, results, rows)


def first_order(function, name="dx", x=X):
    y = function(x := x.clone().requires_grad_())
    y.backward(DY)
    return {"y": y, name: x.grad}


def at_inference(module):
    return first_order(module.eval(), "inference_dx")


def pure_loss(module):
    def loss(x, state):
        return (functional_call(module, {k: v.clone() for k, v in state.items()}, x) * DY).sum()

    return loss


def forgetful(module):
    module.reset_running_stats()
    return module


@feature
def eval_after_training(module):
    with torch.no_grad():
        forgetful(module)(batch_for(module))
    assert module.num_batches_tracked == 1
    return at_inference(module)


@feature
def cumulative_average(module):
    forgetful(module).momentum = None
    for shift in (-3, 1, 2):
        module(batch_for(module) + shift)
    assert module.num_batches_tracked == 3
    return at_inference(module)


@feature
def channels_last(module):
    results = first_order(module)
    assert module(X).stride() == module.eval()(X).stride() == X.stride()
    return results


@feature
def channels_first(module):
    results = first_order(module, x=(x := X.contiguous()))
    assert module(x).stride() == module.eval()(x).stride() == x.stride()
    return results


@feature
def a_slice_of_channels(module):
    wider = torch.cat([X, X], 1)
    assert module(wider[:, :4]).stride() == X.stride()
    return first_order(lambda x: module(torch.cat([x, x], 1)[:, 4:]))


@feature
def changed_in_place(module):
    return first_order(lambda x: module(x).mul_(2).div_(2))


@feature
def a_subclass_of_tensor(module):
    class Tagged(torch.Tensor):
        pass

    return first_order(lambda x: module(x.as_subclass(Tagged)).mul_(2).div_(2))


@feature
def state_dict(module):
    torch.save(module.state_dict(), file := io.BytesIO())
    forgetful(module).eval()(X)
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return at_inference(module)


@feature
def a_deep_copy(module):
    module.eval()(X)
    twin = copy.deepcopy(module)
    forgetful(module)
    return at_inference(twin)


@feature
def a_pickle(module):
    module.eval()(X)
    return at_inference(pickle.loads(pickle.dumps(module)))


@feature
def float64(module):
    assert module.double()(X.double()).dtype == module.running_mean.dtype == torch.float64
    return first_order(module, x=X.double())


@feature
def from_the_meta_device(module):
    assert module.to("meta")(X.to("meta")).shape == X.shape
    module.to_empty(device="cpu")
    for tensor in module.state_dict().values():
        tensor.fill_(7)
    module.reset_parameters()
    torch.testing.assert_close(
        module.eval()(X[:1]).norm() / X[:1].norm(), torch.tensor(0.9), atol=0.11, rtol=0
    )
    return first_order(module.train())


@feature
def assigned_on_the_meta_device(module):
    state = module.state_dict()
    module.to("meta").load_state_dict(state, assign=True)
    return at_inference(module)


@feature
def autocast(module):
    with torch.autocast("cpu"):
        results = first_order(module)
        assert module(X.bfloat16()).dtype == module.eval()(X.bfloat16()).dtype == torch.bfloat16
    return results


@feature
def checkpointing(module):
    return first_order(lambda x: checkpoint(module, x, use_reentrant=False))


@feature
def reentrant_checkpointing(module):
    return first_order(lambda x: checkpoint(module, x, use_reentrant=True))


@feature
def two_calls_before_the_backward_pass(module):
    return first_order(lambda x: module(x) + 0 * module(3 * x.detach()))


@feature
def training_after_inference_mode(module):
    with torch.inference_mode():
        module.eval()(X)
    with torch.autograd.set_detect_anomaly(True):
        return at_inference(module) | first_order(module.train())


@feature
def second_derivatives(module):
    x = X.clone().requires_grad_()
    (dx,) = torch.autograd.grad(module(x), x, DY, create_graph=True)
    return {"curvature": (torch.autograd.grad(dx, x, V)[0] * V).sum()}


@feature
def batched_gradients(module):
    x = X.clone().requires_grad_()
    return {
        "dx": torch.autograd.grad(module(x), x, torch.stack([V, DY]), is_grads_batched=True)[0][1]
    }


@feature
def forward_mode(module):
    def loss(x):
        return pure_loss(module)(x, module.state_dict())

    curvature = (jvp(grad(loss), (X,), (V,))[1] * V).sum()
    return {"slope": jvp(loss, (X,), (V,))[1], "curvature": curvature}


@feature
def an_ensemble(module):
    parameters, buffers = stack_module_state([module, copy.deepcopy(module)])
    batches = torch.stack([2 * X, X]).contiguous()
    return {"dx": vmap(grad(pure_loss(module)))(batches, parameters | buffers)[1]}


@feature
def gradients_for_each_example(module):
    def loss(x, dy):
        return (module(x[None]) * dy).sum()

    module.eval()
    return {"inference_dx": vmap(grad(loss))(X, DY)}


@feature
def a_symbolic_trace(module):
    return at_inference(torch.fx.symbolic_trace(nn.Sequential(module)))


def a_torchscript_trace(module):
    torch.jit.save(torch.jit.trace(module.eval(), 2 * X[:3]), file := io.BytesIO())
    return at_inference(torch.jit.load(io.BytesIO(file.getvalue())))


if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has no TorchScript.
    feature(a_torchscript_trace)


@slow_feature
def compiled(module):
    torch.compiler.reset()
    function = torch.compile(forgetful(module), fullgraph=True, backend="aot_eager")
    results = first_order(function)
    with torch.no_grad():
        function(batch_for(module))
    assert module.num_batches_tracked == 2
    return results | {"inference_dx": at_inference(function)["inference_dx"]}


@slow_feature
def exported(module):
    batch = torch.export.Dim("batch")
    program = torch.export.export(module.eval(), (2 * X[:3],), dynamic_shapes=({0: batch},))
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    return {"y": torch.cat([loaded(X[:1]), loaded(X[1:])])}


@slow_feature
def exported_in_training(module):
    return first_order(torch.export.export(module, (2 * X,)).module())


@slow_feature
def exported_strictly(module):
    return first_order(torch.export.export(module, (2 * X,), strict=True).module())


def onnx(module):
    state = copy.deepcopy(module.state_dict())
    model = nn.Sequential(forgetful(module)).eval()
    model(X)
    module.load_state_dict(state)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.onnx.export(model, (X[:3].contiguous(),), dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    parts = [np.ascontiguousarray(x) for x in (X[:1], X[1:], X)]
    return {"y": np.concatenate([session.run(None, {"input": x})[0] for x in parts])[:4]}


slow_feature(onnx)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_feature(feature, norm):
    check(norm, feature(build(norm)))


@pytest.mark.slow
@feature_oracle.each_traced(SLOW, by_method=["compiled", "exported_in_training"])
def test_traced_feature(feature, norm):
    check(norm, feature(build(norm)))


# An export holds G and no decomposition, but "bn" has a layout of its own.
@pytest.mark.slow
@pytest.mark.parametrize("norm", ["bn", "zca"])
def test_onnx_of_other_methods(norm):
    check(norm, onnx(build(norm)))


@pytest.mark.slow
@pytest.mark.parametrize("norm", [DEFAULT, "zca"])
def test_inductor(norm):
    torch.compiler.reset()
    module = forgetful(build(norm))
    check(norm, first_order(torch.compile(module, fullgraph=True)))
    np.testing.assert_allclose(module.running_mean, feature_oracle.X.mean(0), 1e-5)

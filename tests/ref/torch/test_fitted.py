"""`Whitening` and `PatchWhitening` as PyTorch modules."""

import pickle
import tracemalloc

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bwref
from bwref.sklearn import Whitener
from bwref.torch import PatchWhitening, Whitening
from tests.support import fitted_oracle as reference
from tests.support import hard_inputs
from tests.support.fitted_oracle import METHODS, pictures, skewed
from tests.support.oracle import DATA, assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def first(images):
    return torch.tensor(images).permute(0, 3, 1, 2).contiguous()


def last(y):
    return y.detach().permute(0, 2, 3, 1).double()


@pytest.fixture
def images(rng):
    return pictures(rng)


@pytest.fixture(params=["Whitening", "PatchWhitening"])
def case(request, images):
    """A module, its input, and the right output with the channels last."""
    x = first(images := np.round(4 * images) + 100)  # exact in both half types
    if request.param == "PatchWhitening":
        return PatchWhitening(3, 2).adapt(x), x, reference.whiten_patches(images, images, 2)
    expected = reference.whiten(images.reshape(-1, 3), images, "zca")
    return Whitening(bwref.fit_whitening(x, axis=1)), x, expected


@pytest.mark.parametrize("rows", [4, 40])
@pytest.mark.parametrize("method", ["zca", "zca-cor", "cholesky", "itn"])
def test_a_transform_and_its_gradient(rng, method, rows):
    x, new = skewed(rng, rows, 6), torch.tensor(rng.normal(size=(3, 6)), requires_grad=True)
    y = Whitening(Whitener(method, epsilon=0.1).fit(x), dtype=torch.float64)(new)
    y.sum().backward()
    assert_close(y.detach(), reference.whiten(x, new.detach().numpy(), method, epsilon=0.1), 1e-9)
    assert_close(new.grad[0], reference.matrix(x, method, epsilon=0.1).sum(0), 1e-9)


def test_components_of_whole_images(images):
    module = Whitening(bwref.fit_whitening(images, "pca", axis=(1, 2, 3), n_components=4))
    y = module(torch.tensor(images))
    assert_close(y.T @ y / len(y), np.eye(4), 1e-5)


def test_the_low_rank_form_is_kept(rng):
    module = Whitening(bwref.fit_whitening(wide := rng.normal(size=(3, 20_000))))
    y = module(torch.tensor(wide))
    assert_close(y @ y.T / 3, np.eye(3) - 1 / 3, 1e-5)
    assert sum(buffer.numel() for buffer in module.buffers()) < 8 * 20_000


def test_long_integers_keep_their_digits(rng):
    offsets = rng.integers(100, size=(50, 2))
    times = torch.tensor(offsets + 1_700_000_000)
    y = Whitening(bwref.fit_whitening(times))(times)
    assert y.dtype == torch.float32
    assert_close(y, reference.whiten(offsets, offsets, "zca"), 1e-5)


@pytest.mark.parametrize(("size", "stride"), [(1, 1), (2, 1), (3, 2), (2, 3)])
@pytest.mark.parametrize("method", METHODS)
def test_patches_equal_the_definition(rng, images, method, size, stride):
    new = pictures(rng, (2, 9, 5, 3))
    module = PatchWhitening(3, size, stride, method=method).adapt(first(images))
    expected = reference.whiten_patches(images, new, size, stride, method)
    assert_close(last(module(first(new))), expected, 1e-5)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("autocast", [False, True], ids=["convolution", "product"])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "margins"),
    [((3, 2), 1, "same", ((1, 1), (0, 1))), (3, (2, 1), (1, 2), ((1, 1), (2, 2))), (2, 2, 1, 1)],
)
def test_it_stands_in_for_any_convolution(images, size, stride, padding, margins, autocast):
    x = first(far := images + np.float32(1000))
    module = PatchWhitening(3, size, stride, padding).adapt(x)
    with torch.autocast("cpu", enabled=autocast):
        y, one = module(x), module(x[0])
    assert y.shape == nn.Conv2d(3, module.out_channels, size, stride, padding)(x).shape
    assert_close(last(y), reference.whiten_patches(far, far, size, stride, margins=margins), 1e-5)
    assert_close(one, y[0], 1e-5)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("autocast", [False, True], ids=["convolution", "product"])
def test_patches_keep_the_memory_format(images, layout, autocast):
    module = PatchWhitening(3, 3, 2).adapt(first(images))
    with torch.autocast("cpu", enabled=autocast):
        y = module(first(images).float().contiguous(memory_format=layout))
    assert y.is_contiguous(memory_format=layout)
    assert_close(last(y), reference.whiten_patches(images, images, 3, 2), 1e-5)


@pytest.mark.parametrize("method", ["zca", "pca"])
def test_fewer_patches_than_values(images, method):
    x = first(images[:1, :3, :3])
    y = last(PatchWhitening(3, 2, method=method, shrinkage=0).adapt(x)(x)).reshape(4, 12)
    assert_close(y @ y.T / 4, np.eye(4) - 1 / 4, 1e-5)


def test_the_default_ignores_the_channels_units(images):
    plain, scaled = (first(images * np.float32(units)) for units in (1, [1, 1, 3000]))
    expected = PatchWhitening(3, 3).adapt(plain)(plain)
    assert_close(PatchWhitening(3, 3).adapt(scaled)(scaled), expected, 1e-4)


@pytest.mark.parametrize("change", ["noise", "tint"])
def test_the_default_hardly_amplifies_what_the_images_lack(rng, change):
    grey = first(np.repeat(rng.normal(size=(50, 8, 8, 1)).cumsum(1).cumsum(2), 3, -1)).float()
    module, tint = PatchWhitening(3, 3).adapt(grey), torch.tensor([1.0, 0, -1])[:, None, None]
    step = torch.randn(grey.shape) if change == "noise" else tint.expand_as(grey)
    gain = (module(grey + step) - module(grey)).square().mean() / step.square().mean()
    assert gain.sqrt() < 4 / grey.std()


SOURCES = {
    "array": lambda x: x.numpy(),
    "with a gradient": lambda x: x.clone().requires_grad_(),
    "labelled": lambda x: (x, x[:, 0, 0, 0]),
    "batches": lambda x: [x[:1], x[:0], x[1:]],
    "a tuple of batches": lambda x: x.split(4),
    "loader": lambda x: DataLoader(TensorDataset(x, x[:, 0, 0, 0]), 5),
    "bytes": lambda x: x.to(torch.uint8),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("source", SOURCES)
def test_sources(images, source):
    x = first(images := np.round(4 * images) + 100)
    y = PatchWhitening(3, 2).adapt(SOURCES[source](x))(x)
    assert_close(last(y), reference.whiten_patches(images, images, 2), 1e-5)


@pytest.mark.parametrize("entries", [30, 200, 1000])
def test_slices_of_an_image_hold_each_patch_once(images, entries, monkeypatch):
    monkeypatch.setattr("bwref._arrays.slices.CHUNK", entries)
    y = PatchWhitening(3, 3, 2).adapt(first(images))(first(images))
    assert_close(last(y), reference.whiten_patches(images, images, 3, 2), 1e-5)


def test_adapting_never_holds_all_the_patches(rng, monkeypatch):
    monkeypatch.setattr("bwref._arrays.slices.CHUNK", 2**14)
    image, module = rng.normal(size=(1, 3, 300, 300)), PatchWhitening(3, 3)
    module.adapt(image[..., :9])  # for the imports
    tracemalloc.start()
    module.adapt(image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes  # The patches take nine times that.


@pytest.mark.parametrize("check", hard_inputs.FOR_FITTED)
@pytest.mark.parametrize("kind", [Whitening, PatchWhitening])
def test_hard_inputs(kind, check):
    def whiten(x):
        x = rows = torch.tensor(np.float32(x), requires_grad=True)
        if kind is Whitening:
            y = Whitening(bwref.fit_whitening(x.detach(), epsilon=hard_inputs.EPSILON))(x)
        else:  # Each row is one patch.
            x = rows.reshape(len(x), 2, 2, -1).permute(0, 3, 1, 2)
            y = PatchWhitening(x.shape[1], 2, method="zca", shrinkage=1e-12).adapt(x)(x).flatten(1)
        y.backward(torch.ones_like(y))
        return y.detach().numpy(), rows.grad.numpy()

    check(whiten, "zca", True)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e15])
def test_extreme_magnitudes(images, scale):
    x = first(scale * images)
    y = PatchWhitening(3, 2).adapt(x)(x)
    assert_close(last(y), reference.whiten_patches(images, images, 2), 1e-5)
    y = Whitening(bwref.fit_whitening(x, axis=1))(x)
    assert_close(last(y), reference.whiten(images.reshape(-1, 3), images, "zca"), 1e-5)


def test_odd_batches(case):
    module, x, expected = case
    assert last(module(x[:0])).shape == expected[:0].shape
    assert module(x).is_contiguous()
    x[0, 0, 0, 0] = torch.nan
    assert module(x)[0].isnan().any()
    assert_close(last(module(x))[1:], expected[1:], 1e-5)
    with pytest.raises(ValueError, match=r"`input` must have .*3.*shape=\(12, 2, 6, 7\)"):
        module(x[:, :2])
    with pytest.raises(ValueError, match="a real type"):
        module(x.cfloat())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_only_the_output(case, dtype):
    module, x, expected = case
    with torch.autocast("cpu", dtype):
        assert_close(last(module(x)), expected, 1e-5)
    nn.Sequential(module).to(dtype)
    assert_close(last(module(x)), expected, 1e-5)
    y = module(x.to(dtype))
    assert y.dtype == dtype
    assert_close(last(y), expected, torch.finfo(dtype).eps / 2)


def test_the_state_and_a_pickle_hold_everything(case):
    module, x, expected = case
    other = bwref.fit_whitening(x**2, axis=1)
    fresh = Whitening(other) if isinstance(module, Whitening) else PatchWhitening(3, 2)
    fresh.load_state_dict(module.state_dict())
    assert not list(module.parameters())
    assert b"bwref._" not in pickle.dumps(module)
    for each in (fresh, pickle.loads(pickle.dumps(module))):
        assert_close(last(each(x)), expected, 1e-5)


def test_stored_modules():
    stored = torch.load(DATA / "saved" / "modules.pt", weights_only=False)
    states = torch.load(DATA / "saved" / "states.pt")
    fresh = {
        "dense": Whitening(bwref.fit_whitening(np.eye(7, 6))),
        "patches": PatchWhitening(3, 2, 2),
    }
    for name, module in fresh.items():
        module.load_state_dict(states[name])
    with np.load(DATA / "saved" / "expected.npz") as file:
        for modules in (stored, fresh):
            assert_close(modules["dense"](torch.tensor(file["dense_x"])), file["dense_y"], 1e-5)
            assert_close(last(modules["patches"](first(file["images"]))), file["patches"], 1e-5)


@pytest.mark.slow
def test_exports_for_any_batch_and_image_size(case):
    module, x, expected = case
    model, any_length = nn.Sequential(module).eval(), torch.export.Dim.DYNAMIC
    example, shapes = (torch.ones(4, 3, 9, 8),), (dict.fromkeys((0, 2, 3), any_length),)
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    assert_close(last(program.module()(x)), expected, 1e-5)
    file = torch.onnx.export(program, verbose=False).model_proto
    (y,) = onnxruntime.InferenceSession(file.SerializeToString()).run(None, {"input": x.numpy()})
    assert_close(last(torch.tensor(y)), expected, 1e-5)


@pytest.mark.slow
def test_compiles_as_one_graph(case):
    module, x, expected = case
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_close(last(compiled(x)), expected, 1e-5)


def test_use_before_adapting(images):
    module = PatchWhitening(3, 2).adapt(x := first(images))
    module(x)
    module.load_state_dict(PatchWhitening(3, 2).state_dict())
    for each in (module, PatchWhitening(3, 2)):
        with pytest.raises(RuntimeError, match="no statistics yet"):
            each(x)


@pytest.mark.slow
@pytest.mark.parametrize(
    "run",
    [
        lambda module, x: torch.compile(module, backend="aot_eager")(x),
        lambda module, x: torch.export.export(module, (x,)).module()(x),
    ],
    ids=["compile", "export"],
)
def test_compiled_code_needs_statistics_too(images, run):
    module, x = PatchWhitening(3, 2, padding=1), first(images)
    with pytest.raises(RuntimeError, match="no statistics yet"):
        run(module, x)
    module.load_state_dict(PatchWhitening(3, 2).adapt(x).state_dict())
    expected = reference.whiten_patches(images, images, 2, margins=1)
    for each in (module, pickle.loads(pickle.dumps(module))):
        assert_close(last(run(each, x)), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("exports", [False, True])
def test_statistics_that_were_written_in_place_count_when_compiled(images, exports):
    module, x = PatchWhitening(3, 2), first(images)
    for own, given in zip(module.buffers(), PatchWhitening(3, 2).adapt(x).buffers(), strict=True):
        own.copy_(given)  # as DistributedDataParallel does
    torch.compiler.reset()  # It remembers the frames that raised in other tests.
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    y = (torch.export.export(module, (x,)).module() if exports else compiled)(x)
    assert_close(last(y), reference.whiten_patches(images, images, 2), 1e-5)


def test_refused_data_leave_the_module_as_it_was(images):
    module = PatchWhitening(3, 2).adapt(x := first(images))
    for data, error, message in [
        ([x, x * np.nan], ValueError, r"`data\[1\]` must be finite"),
        (images, ValueError, r"shape \(images, 3, height, width\)"),
        (x[0], ValueError, "must have the shape"),
        (x[:, :, :1], ValueError, "at least 2"),
        (x[:1, :, :2, :2], ValueError, "at least two patches"),
        (iter([]), ValueError, "used up"),
        ([{"pixels": x}], TypeError, "a dict of"),
        (TensorDataset(x), TypeError, "DataLoader"),
    ]:
        with pytest.raises(error, match=message):
            module.adapt(data)
    assert_close(last(module(x)), reference.whiten_patches(images, images, 2), 1e-5)


def test_refused_settings():
    for name, value in [("in_channels", 0), ("kernel_size", 1.5), ("stride", 0), ("shrinkage", 2)]:
        with pytest.raises(ValueError, match=f"`{name}` must be"):
            PatchWhitening(**{"in_channels": 3, "kernel_size": 2, name: value})
    for padding in ("same", "full", -1):
        with pytest.raises(ValueError, match="`padding` must be"):
            PatchWhitening(3, 3, 2, padding)
    with pytest.raises(TypeError, match="Received: str"):
        Whitening("transform.npz")

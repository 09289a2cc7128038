"""The fused kernels within TensorFlow. The layers' other suites run on them too."""

import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf
from hypothesis import given
from tensorflow.python.eager import context

import bwref
from bwkeras._experiments.training import devices
from bwkeras.layers import BatchWhitening
from bwref import reference
from bwref._batch import step as steps
from bwref._matrices.methods import METHODS
from bwref._passes.cpu import on_tensorflow, on_tensorflow_xla
from tests.support import fused, oracle, passes_contract
from tests.support.oracle import assert_close


@pytest.fixture(autouse=True)
def _by_default(monkeypatch):
    monkeypatch.delenv("BWREF_KERNELS", raising=False)
    monkeypatch.setattr(steps, "_plans", {})


def native_calls(function):
    """How many calls of our op are in the graphs that TensorFlow runs for ``function()``."""
    with context.collect_graphs(optimized=True) as graphs:
        function()
    called = {
        x.name: x.attr["f"].func.name for graph in graphs for x in graph.node if "f" in x.attr
    }
    return sum("fused_whitening" in name for name in called.values())


def custom_calls(step, *arguments):
    """How many calls of our kernels XLA compiles into the step, and how many conditionals."""
    program = step.experimental_get_compiler_ir(*map(tf.constant, arguments))("optimized_hlo")
    return program.count('custom_call_target="bwref'), program.count(" conditional(")


def training_step(layer, shape, jit_compile=False):
    layer.build(shape)

    def step(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, x, dy)

    signature = [tf.TensorSpec(shape)] * 2
    return tf.function(step, signature, autograph=False, jit_compile=jit_compile)


def assert_right(results, x, dy, axis=-1):
    paper = reference.BatchWhitening("itn-cor", group_size=64, shrinkage="auto")
    y, dx, batch, upstream = (
        np.moveaxis(np.float64(each), axis, 0).reshape(x.shape[axis], -1)
        for each in (*results, x, dy)
    )
    assert_close(y, paper(batch, reference.initial_population(batch), training=True)[0], 1e-4)
    assert_close(dx, paper.backward(batch, upstream), 1e-4)


@pytest.mark.parametrize("case", [*passes_contract.CASES, *fused.LARGE], ids=str)
def test_contract(case, monkeypatch):
    monkeypatch.setenv("BWREF_KERNELS", "cpu")
    fused.check_contract(tf.constant, case)


@given(case=fused.cases())
def test_any_shape(case, monkeypatch):
    monkeypatch.setenv("BWREF_KERNELS", "cpu")
    fused.check_contract(tf.constant, case)


def test_fit_makes_one_call_forward_and_one_backward(rng):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(70), BatchWhitening()])
    model.compile("sgd", "mse")
    x, y = rng.normal(size=(50, 6)), rng.normal(size=(50, 70))  # The last batch is short.
    assert native_calls(lambda: model.fit(x, y, verbose=0)) == 2


def trained_model(rng, shape):
    """A model of one layer, inputs for it, and the reference's outputs at inference."""
    model = keras.Sequential([keras.Input(shape), layer := BatchWhitening(shrinkage=0)])
    model(x := np.float32(oracle.correlated(rng, (40, *shape))), training=True)
    stacks = np.float64(layer.moving_covariance)
    covariances = [stacks[0], stacks[1][:6, :6]]
    whitening = scipy.linalg.block_diag(
        *(reference.whitening_matrix(x, "itn-cor") for x in covariances)
    )
    return model, x, (x - layer.moving_mean.numpy()) @ whitening.T


def test_predict_derives_the_matrices_in_one_call_and_applies_them_in_another(rng):
    model, x, expected = trained_model(rng, (70,))
    assert native_calls(lambda: assert_close(model.predict(x, verbose=0), expected, 1e-4)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_a_trace_of_inference_can_be_a_signature(rng, tmp_path, xla):
    model, x, expected = trained_model(rng, (70,))
    traced = tf.function(lambda x: model(x), jit_compile=xla, autograph=False)
    signature = traced.get_concrete_function(tf.TensorSpec((None, 70)))
    tf.saved_model.save(model, str(tmp_path), signature)
    assert not re.search(
        rb"XlaCallModule|Whitening(Avx|Plain)", (tmp_path / "saved_model.pb").read_bytes()
    )
    served = tf.saved_model.load(str(tmp_path))
    assert_close(*served.signatures["serving_default"](tf.constant(x)).values(), expected, 1e-4)


@pytest.mark.slow
def test_a_trace_of_inference_converts_without_export(rng):
    import onnxruntime
    import tf2onnx
    from ai_edge_litert.interpreter import Interpreter

    model, x, expected = trained_model(rng, (3, 2, 70))
    signature = [tf.TensorSpec(x.shape, name="x")]
    traced = tf.function(lambda x: model(x), signature, autograph=False)
    graph = tf2onnx.convert.from_function(traced, signature)[0].SerializeToString()
    assert_close(onnxruntime.InferenceSession(graph).run(None, {"x": x})[0], expected, 1e-4)
    lite = tf.lite.TFLiteConverter.from_concrete_functions([traced.get_concrete_function()], traced)
    (run := Interpreter(model_content=lite.convert())).allocate_tensors()
    run.set_tensor(run.get_input_details()[0]["index"], x)
    run.invoke()
    assert_close(run.get_tensor(run.get_output_details()[0]["index"]), expected, 1e-4)


@pytest.mark.parametrize("synchronized", [False, True])
def test_replicas_run_the_kernels(rng, synchronized):
    strategy, x = (
        devices.strategy(*tf.config.list_logical_devices("CPU")),
        tf.constant(rng.normal(size=(20, 6)), tf.float32),
    )
    with strategy.scope():
        (layer := BatchWhitening(synchronized=synchronized)).build((None, 6))
    step = tf.function(lambda: strategy.run(lambda: layer(x, training=True)), autograph=False)
    assert native_calls(step) >= 2 * 3  # The exchanges lie between them.


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("axis", [1, -1])
def test_one_trace_serves_every_length(rng, axis, xla):
    shape = [None] * 3
    shape[axis] = 70
    step = training_step(layer := BatchWhitening(axis), shape, xla)
    for lengths in ((3, 40), (17, 9), (50, 1)):
        x, dy = np.float32(oracle.correlated(rng, (2, *lengths, 70))).swapaxes(-1, axis % 3 + 1)
        assert_right(step(x, dy), x, dy, axis)
    before = layer.get_weights()
    for empty in (x[:0], np.zeros((2, 0, 70), "float32").swapaxes(-1, axis)):
        assert [each.shape for each in step(empty, empty)] == [empty.shape] * 2
    np.testing.assert_equal(layer.get_weights(), before)


@pytest.mark.parametrize("xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_gradient_of_another_shape_is_refused_and_not_read(rng, xla):
    x = np.float32(rng.normal(size=(4000, 6)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        training_step(BatchWhitening(), (None, 6), xla)(x, x[:2])


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(90, 6), (None, 6)])
def test_xla_compiles_one_call_each_way(rng, shape):
    x, dy = np.float32(oracle.correlated(rng, (2, 90, 6)))
    step = training_step(BatchWhitening(), shape, jit_compile=True)
    assert_right(step(x, dy), x, dy)
    assert custom_calls(step, x, dy) == (2 * on_tensorflow_xla.is_supported(), 0)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_under_xla_a_length_may_depend_on_the_data(rng, axis):
    x, dy = np.float32(oracle.correlated(rng, (2, 12, 12, 6)))
    inner = training_step(BatchWhitening(), (None, None, 6)).python_function

    @tf.function(jit_compile=True, autograph=False)
    def step(x, dy, kept):
        return inner(*(tf.boolean_mask(each, kept, axis=axis) for each in (x, dy)))

    for kept in (np.arange(12) % 3 > 0, np.ones(12, bool)):
        assert_right(step(x, dy, kept), *(each.compress(kept, axis) for each in (x, dy)))


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_a_step_can_be_vectorized(rng, xla):
    batches = np.float32(oracle.correlated(rng, (3, 8, 4)))
    (layer := BatchWhitening()).build((None, 4))

    traced = tf.function(jit_compile=xla, autograph=False)

    @traced
    def with_jacobian(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.jacobian(y, x)

    y, jacobian = with_jacobian(batches[0])
    assert_right((y, np.tensordot(batches[1], jacobian)), batches[0], batches[1])
    each = traced(lambda xs: tf.vectorized_map(lambda x: bwref.whiten(x, "itn"), xs))(batches)
    assert_close(each, np.array([oracle.whiten(np.float64(x), "itn") for x in batches]), 1e-4)


@pytest.mark.slow
def test_a_trace_for_xla_also_runs_outside_it(rng):
    x, dy = np.float32(oracle.correlated(rng, (2, 90, 6)))
    step = training_step(BatchWhitening(), (None, 6), jit_compile=None)
    assert_right(tf.function(lambda *given: step(*given), jit_compile=True)(x, dy), x, dy)
    assert_right(step(x, dy), x, dy)
    assert step.experimental_get_tracing_count() == 1


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", ["under XLA", "without the optimizer"])
def test_a_trace_with_kernels_also_runs(rng, elsewhere):
    x, dy = np.float32(oracle.correlated(rng, (2, 90, 6)))
    step = training_step(BatchWhitening(), (None, 6)).get_concrete_function()
    again = tf.function(step, jit_compile=elsewhere == "under XLA", autograph=False)
    tf.config.optimizer.set_experimental_options({"implementation_selector": False})
    try:
        assert native_calls(lambda: assert_right(again(x, dy), x, dy)) == 0
    finally:
        tf.config.optimizer.set_experimental_options({"implementation_selector": True})
    assert native_calls(lambda: step(tf.constant(x), tf.constant(dy))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("xla", [False, True])
def test_a_step_that_was_traced_before_saving_runs_without_this_library(rng, tmp_path, xla):
    x, dy = np.float32(oracle.correlated(rng, (2, 90, 6)))
    module, layer = tf.Module(), BatchWhitening()
    module.step = training_step(layer, (None, 6), xla)
    module.weights = [weight.value for weight in layer.weights]
    assert native_calls(lambda: module.step(x, dy)) == (0 if xla else 2)
    traced = module.step.get_concrete_function()
    if xla and on_tensorflow_xla.is_supported():
        with pytest.raises(ValueError, match="in place of its concrete function"):
            tf.saved_model.save(module, str(tmp_path / "model"), traced)
    tf.saved_model.save(module, str(tmp_path / "model"), module.step if xla else traced)
    np.savez(tmp_path / "inputs.npz", x=x, dy=dy)
    program = (
        "import sys, numpy as np, tensorflow as tf\n"
        "inputs = {name: tf.constant(x) for name, x in np.load('inputs.npz').items()}\n"
        "found = (model := tf.saved_model.load('model')).signatures['serving_default'](**inputs)\n"
        "assert 'bwref' not in sys.modules\n"
        "np.save('results.npy', [found['output_0'], found['output_1']])"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_right(np.load(tmp_path / "results.npy"), x, dy)


def test_forward_mode_over_the_upstream_gradient_alone(rng):
    x, dy, direction = map(tf.constant, np.float32(oracle.correlated(rng, (3, 40, 6))))
    with tf.autodiff.ForwardAccumulator(dy, direction) as accumulator:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(dy * (y := BatchWhitening()(x, training=True)))
        dx = tape.gradient(loss, x)
    assert_right((y, accumulator.jvp(dx)), x, direction)  # since dx is linear in dy


def test_what_takes_the_portable_passes_says_why(monkeypatch):
    x, found = tf.ones((8, 4)), []
    assert bwref.kernels(x).name.startswith("cpu-")
    monkeypatch.setattr(tf, "__version__", "2.19.0")
    tf.function(lambda x: found.append(bwref.kernels(x)) or x, jit_compile=True, autograph=False)(x)
    assert found[0].name == "portable-cpu"
    assert "under XLA, the fused passes need TensorFlow 2.22" in found[0].reason
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind=None: [kind])
    assert bwref.kernels(x) == ("portable-accelerator", "TensorFlow has a GPU or a TPU")


def test_a_tensorflow_that_lacks_a_function_trains_all_the_same(rng, monkeypatch):
    monkeypatch.setattr(on_tensorflow, "_registered", on_tensorflow._registered.__wrapped__)
    monkeypatch.setattr(on_tensorflow, "_C_API", ("NoSuchFunction",))
    x, dy = np.float32(oracle.correlated(rng, (2, 90, 6)))
    assert "TF_NoSuchFunction" in bwref.kernels(tf.constant(x)).reason
    assert_right(training_step(BatchWhitening(), (None, 6))(x, dy), x, dy)


@pytest.mark.slow
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("method", ["itn-cor", "zca", "by-tape"])
def test_forward_mode_around_a_traced_function(rng, method, masked, monkeypatch):
    if method == "by-tape":  # A method without a backward pass opens a tape of its own too.
        for key in (method, f"{method}-cor"):
            monkeypatch.setitem(METHODS, key, METHODS["cholesky"])
        bwref.register_method(method, lambda xp, cov: xp.linalg.inv(xp.linalg.cholesky(cov)))
    x, direction = np.float32(oracle.correlated(rng, (2, 40, 6)))
    (layer := BatchWhitening(method=method)).build((None, 6))
    mask = tf.ones(40, tf.bool) if masked else None
    step = tf.function(lambda x: x + layer(x, training=True, mask=mask), autograph=False)
    with tf.autodiff.ForwardAccumulator(given := tf.constant(x), tf.constant(direction)) as forward:
        y = step(given)
    name = method.replace("by-tape", "cholesky")
    slope = oracle.directional_derivative(lambda x: x + oracle.layer(x, name), x, direction)
    assert_close(forward.jvp(y), slope, 1e-3)

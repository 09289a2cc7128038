"""What TensorFlow does differently where it sees an accelerator, with the device mocked."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from bwkeras.layers import BatchWhitening, InstanceWhitening, PatchWhitening, Whitening
from bwref._arrays.namespaces.tensorflow import TensorFlowNamespace, _have_tf32
from bwref._matrices.ridge import _is_definite_by_products
from tests.keras.surgery.test_export import LITERT, run_litert
from tests.support import on_tensorflow as native
from tests.support import oracle
from tests.support.oracle import assert_close


def pretend(monkeypatch, kind):
    real = tf.config.get_visible_devices
    monkeypatch.setattr(
        tf.config, "get_visible_devices", lambda k=None: [kind] if k == kind else real(k)
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", LITERT)
def test_an_export_from_a_machine_with_a_gpu_runs_in_litert(kind, rng, tmp_path, monkeypatch):
    pretend(monkeypatch, "GPU")
    x = oracle.correlated(rng, (40, 6)).astype("float32")
    (fitted := Whitening()).adapt(x)
    norm = BatchWhitening(momentum=0, method="zca", recovery="coloring", epsilon=0)
    model = keras.Sequential([keras.Input((6,)), fitted, norm])
    model(x, training=True)
    model.export(str(tmp_path / "model.tflite"), kind, verbose=False)
    assert_close(
        run_litert(str(tmp_path / "model.tflite"), x), oracle.whiten(x, "zca", epsilon=0), 1e-3
    )


@pytest.mark.filterwarnings("error")
def test_a_tpu_gets_a_warning_until_it_multiplies_in_float32(monkeypatch):
    pretend(monkeypatch, "TPU")
    x = np.eye(8, 2, dtype="float32")
    with pytest.warns(UserWarning, match=r"bfloat16.*enable_tensor_float_32_execution\(False\)"):
        BatchWhitening()(x, training=True)
    monkeypatch.setattr(tf.config.experimental, "tensor_float_32_execution_enabled", lambda: False)
    BatchWhitening()(x, training=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("axis", [1, -1])
def test_a_compiled_step_on_a_tpu_asks_for_float32_in_every_product(rng, monkeypatch, axis):
    pretend(monkeypatch, "TPU")
    x, dy = np.float32(oracle.correlated(rng, (2, 8, 6, 6)))
    layer = BatchWhitening(axis, shrinkage=0)
    layer.build(x.shape)

    def loss(x):
        return tf.reduce_sum(dy * (y := layer(x, training=True))), y

    step = native.compiled(lambda x: native.gradients(loss, x, []), "xla")
    program = step.experimental_get_compiler_ir(x := tf.constant(x))("hlo")
    products = [line for line in program.splitlines() if " dot(" in line]
    assert {"operand_precision={highest,highest}" in line for line in products} == {True}
    assert_close(step(x)[0], oracle.whiten(x.numpy(), "itn-cor", axis=axis), 1e-4)


@pytest.mark.parametrize(("versions", "expected"), [([7], False), ([8], True), ([6, 9], True)])
def test_only_a_gpu_that_has_tf32_pays_for_it(monkeypatch, request, versions, expected):
    pretend(monkeypatch, "GPU")
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: versions)
    details = lambda major: {"compute_capability": (major, 5)}  # noqa: E731
    monkeypatch.setattr(tf.config.experimental, "get_device_details", details)
    _have_tf32.cache_clear()
    request.addfinalizer(_have_tf32.cache_clear)
    assert TensorFlowNamespace().tf32 is expected


def test_zca_under_xla_needs_no_eigensolver():
    layer = BatchWhitening(method="zca")
    layer.build((9, 3))
    step = tf.function(lambda x: layer(x, training=True), jit_compile=True, autograph=False)
    graph = step.get_concrete_function(tf.TensorSpec((9, 3))).graph
    assert [op.type for op in graph.get_operations() if "Eig" in op.type] == []


def test_few_rows_of_an_unknown_batch_size_are_reported_once(rng, capfd):
    layer = (
        BatchWhitening(method="bn"),
        BatchWhitening(group_size=8, iterations=1, shrinkage=0, name="narrow"),
    )
    model = keras.Sequential([keras.Input((16,)), *layer])
    step = tf.function(
        lambda x: model(x, training=True), input_signature=[tf.TensorSpec((None, 16))]
    )
    counts = []
    for rows in (9, 8, 3):
        step(rng.normal(size=(rows, 16)).astype("float32"))
        counts.append(capfd.readouterr().err.count("(Layer 'narrow')"))
    assert counts == [0, 1, 0]


def operations_of(layer, shape, **options):
    layer.build(shape)
    step = tf.function(lambda x: layer(x, training=True), **options)
    return step.get_concrete_function(tf.TensorSpec(shape)).graph.get_operations()


def test_the_host_decides_whether_a_batch_is_too_small(monkeypatch):
    pretend(monkeypatch, "GPU")
    layer = BatchWhitening(shrinkage=0)
    [choice] = [op for op in operations_of(layer, (None, 8)) if op.type == "Case"]
    pending = [choice]
    while pending:
        op = pending.pop()
        if op.type not in ("Size", "Shape", "Const"):  # These never leave the host.
            assert "CPU" in op.device, op.type
            pending += [x.op for x in op.inputs]


@pytest.mark.slow
def test_zca_on_a_gpu_does_not_wait_for_each_examples_eigenvalues(monkeypatch):
    pretend(monkeypatch, "GPU")
    found = operations_of(InstanceWhitening(method="zca"), (32, 50, 4))
    assert not [op for op in found if "Eig" in op.type]


def test_zca_of_a_huge_group_is_not_a_long_chain_of_products_under_xla():
    found = operations_of(
        BatchWhitening(method="zca", group_size=None), (4096, 2048), jit_compile=True
    )
    assert len([op for op in found if "MatMul" in op.type or "Dot" in op.type]) < 20


@pytest.mark.parametrize("settings", [{}, {"method": "zca"}])
def test_a_trace_for_an_unknown_batch_size_can_be_compiled_later(rng, settings):
    layer, x = BatchWhitening(**settings), rng.normal(size=(30, 4)).astype("float32")
    layer.build(x.shape)
    spec = [tf.TensorSpec((None, 4))]
    step = tf.function(lambda x: layer(x, training=True), input_signature=spec)
    expected = step(x)
    assert_close(tf.function(lambda x: step(x), jit_compile=True)(x), expected, 1e-4)


def traced_on_a_gpu(monkeypatch, layer, shape):
    """A training step without XLA, and all of its operations."""
    pretend(monkeypatch, "GPU")
    layer.build(shape)

    def step(x, dy):
        def loss(x):
            return tf.reduce_sum(dy * (y := layer(x, training=True))), y

        return native.gradients(loss, x, [])

    specs = tf.TensorSpec(shape), tf.TensorSpec(layer.compute_output_shape(shape))
    traced = native.compiled(step, "graph").get_concrete_function(*specs)
    return traced, traced.graph.get_operations()


@pytest.mark.parametrize("examples", [13, None])
def test_a_gpu_sums_a_long_batch_in_many_products(monkeypatch, rng, examples):
    layer = BatchWhitening(group_size=16)
    step, operations = traced_on_a_gpu(monkeypatch, layer, (examples, 401, 64))
    sums = [x for x in operations if x.type == "BatchMatMulV2" and x.get_attr("adj_x")]
    assert sum(x.outputs[0].shape[:-2].num_elements() >= 40 for x in sums) == 2
    x, dy = np.float32(oracle.correlated(rng, (2, 13, 401, 64)))
    y, (dx,) = step(x, dy)
    assert_close(y, oracle.layer(x, group_size=16), 1e-4)
    loss = oracle.loss_near(x, dy, "itn-cor", group_size=16, shrinkage="auto")
    oracle.assert_gradient(dx, loss, x, 1e-3, directions=1)


def test_a_gpu_with_tf32_keeps_the_patches_in_float32(monkeypatch, rng):
    (layer := PatchWhitening(7, 2)).adapt(rng.random((40, 16, 16, 3)))
    _, operations = traced_on_a_gpu(monkeypatch, layer, (None, 224, 224, 3))
    assert TensorFlowNamespace().tf32
    assert tf.float64 not in {y.dtype for x in operations for y in x.outputs}


@pytest.mark.parametrize(("method", "iterations"), [("zca", 5), ("zca-cor", 5), ("itn", 12)])
def test_a_gpu_runs_no_solver_for_a_method_of_products(monkeypatch, rng, method, iterations):
    layer = BatchWhitening(method=method, iterations=iterations)
    step, operations = traced_on_a_gpu(monkeypatch, layer, (None, 6))
    assert not {x.type for x in operations} & {"Cholesky", "SelfAdjointEigV2"}
    x = np.float32(oracle.correlated(rng, (50, 6)))
    assert_close(step(x, x)[0], oracle.whiten(x, method, iterations=iterations), 1e-4)


@pytest.mark.parametrize("least", [-1e-3, -1e-9, 1e-9, 1e-3, 1])
def test_products_tell_a_definite_matrix_in_any_units(rng, least):
    axes, units = np.linalg.qr(rng.normal(size=(9, 9)))[0], np.geomspace(1e-6, 1e6, 9)
    matrix = axes * [least, *np.linspace(1, 2, 8)] @ axes.T * np.outer(units, units)
    found = _is_definite_by_products(TensorFlowNamespace(), tf.constant(matrix[None]))
    assert bool(found[0]) == (least > 0)

"""Every function takes TensorFlow's tensors and keeps their gradient, or refuses them."""

import inspect

import numpy as np
import pytest
import tensorflow as tf

import bwref
from bwref._batch import step
from tests.support import fitted_oracle, oracle
from tests.support.oracle import assert_close

X = oracle.correlated(np.random.default_rng(0), (24, 4))
WEIGHTS = np.random.default_rng(1).normal(size=(4, 4))
FITTED = bwref.fit_whitening(X**2)
ESTIMATOR = bwref.RunningEstimator("zca", group_size=3)


def covariance(x):
    return bwref.moments(x).covariance[0]


def images(x):
    return x[None, ...]


# Other tests hold each of these to an oracle on NumPy.
DIFFERENTIABLE = {
    "whiten": lambda x: bwref.whiten(x, "zca", group_size=3),
    "whiten_vjp": lambda x: bwref.whiten_vjp(x, "itn-cor")[1](x * x),
    "whitening_matrix": lambda x: bwref.whitening_matrix(covariance(x), "cholesky"),
    "moments": lambda x: bwref.moments(x).merge(bwref.moments(2 * x)).covariance,
    "scale_shift": lambda x: bwref.scale_shift(x, x[0], WEIGHTS[0]),
    "color": lambda x: bwref.color(x, WEIGHTS, x[0]),
    "instance_whiten": lambda x: bwref.instance_whiten(images(x)),
    "group_whiten": lambda x: bwref.group_whiten(images(x), groups=2),
    "transfer": lambda x: bwref.transfer(x, x * x),
    "spectrum": bwref.spectrum,
    "variance_shift": lambda x: bwref.variance_shift(0.5, x[0], x[1] ** 2, weights=WEIGHTS),
    "dropout_variances": lambda x: bwref.dropout_variances(0.5, x[0], x[1] ** 2).train,
    "dropout_correlation": lambda x: bwref.dropout_correlation(0.5, x[0], x[1] ** 2, 0.3),
    "uout_shift": lambda x: bwref.uout_shift(0.3, x[0], x[1] ** 2),
    "dropout_covariance": lambda x: bwref.dropout_covariance(0.5, x[0], covariance(x)),
    "covariance_shift": lambda x: bwref.covariance_shift(0.5, x[0], covariance(x)),
    "WhiteningTransform": lambda x: FITTED.invert(FITTED.apply(x) ** 2),
    "RunningEstimator": lambda x: ESTIMATOR.whiten(ESTIMATOR.update(ESTIMATOR.init(X), X), x),
}
MEASURES = {
    "condition_number": bwref.condition_number,
    "snd": lambda x: bwref.snd(x, "zca", batch_size=12, num_batches=3, num_samples=2, rng=0),
    "snd_details": lambda x: bwref.snd_details(x, abs, batch_size=12, num_samples=2, rng=0).scale,
    "fit_whitening": lambda x: bwref.fit_whitening(x).matrix(),
}


def test_no_function_is_left_out():
    functions = {name for name in bwref.__all__ if inspect.isfunction(getattr(bwref, name))}
    assert functions - {*DIFFERENTIABLE, *MEASURES} == {"diversity", "kernels", "register_method"}


@pytest.mark.parametrize("mode", ["eager", pytest.param("graph", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_values_and_gradients(rng, name, mode):
    function = DIFFERENTIABLE[name]
    dy = rng.normal(size=function(X).shape)

    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return y, tape.gradient(y, x, tf.constant(dy))

    if mode == "graph":
        spec = tf.TensorSpec((None, 4), tf.float64)
        run = tf.function(run, input_signature=[spec], autograph=False)
    y, dx = run(tf.constant(X))
    assert y.dtype == tf.float64
    assert_close(y, function(X), 1e-9)
    oracle.assert_gradient(tf.convert_to_tensor(dx), lambda x: np.sum(dy * function(x)), X, 1e-5, 1)


@pytest.mark.parametrize("name", MEASURES)
def test_what_needs_values_runs_eagerly_and_refuses_a_graph(name):
    assert_close(MEASURES[name](tf.Variable(X)), MEASURES[name](X), 1e-9)
    with pytest.raises(TypeError, match=r"in a `tf\.function`"):
        tf.function(MEASURES[name], autograph=False)(tf.constant(X))


@pytest.mark.slow
def test_running_statistics_in_a_graph():
    def run(x):
        state = ESTIMATOR.update(ESTIMATOR.init(x), x)
        return state.matrix, bwref.diversity([x[0], x[1]]).deviation

    for found, expected in zip(tf.function(run)(tf.constant(X)), run(X), strict=True):
        assert_close(found, expected, 1e-9)
    assert bwref.kernels(tf.constant(X)).name == "portable-cpu"


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.int64])
def test_dtypes_and_variables(dtype):
    whole = np.round(8 * X)
    x = tf.Variable(tf.cast(whole, dtype))
    for y, expected in (
        (bwref.whiten(x, "zca"), oracle.whiten(whole, "zca")),
        (bwref.fit_whitening(x).apply(x), fitted_oracle.whiten(whole, whole, "zca")),
    ):
        assert y.dtype == (dtype if dtype.is_floating else tf.float32)
        assert_close(tf.cast(y, tf.float32), expected, 1e-2 if dtype.size == 2 else 1e-5)


def test_a_gradient_is_never_cut_in_silence():
    x = tf.Variable(X)
    with tf.GradientTape():
        for call in (
            lambda: bwref.fit_whitening(x),
            lambda: bwref.scale_shift(X, x[0]),
            lambda: bwref.transfer(X, x),
        ):
            with pytest.raises(TypeError, match=r"`GradientTape` records|would lose its gradient"):
                call()
        assert tf.is_tensor(bwref.whiten([x[i] for i in range(9)], "zca"))
    for other in (tf.sparse.from_dense(X), tf.RaggedTensor.from_tensor(X)):
        with pytest.raises(TypeError, match="must be a dense tensor"):
            bwref.whiten(other, "zca")


def test_an_eager_step_makes_its_plan_only_once(monkeypatch):
    bwref.whiten(x := tf.constant(X), "itn")
    monkeypatch.setattr(step, "Plan", None)
    assert_close(bwref.whiten(x, "itn"), oracle.whiten(X, "itn"), 1e-9)

"""What ``nnx.BatchNorm`` survives in Flax, every method survives."""

import pickle
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from bwref.flax import BatchWhitening
from tests.support import feature_oracle, oracle
from tests.support.feature_oracle import DY, V, X
from tests.support.oracle import assert_close

pytestmark = pytest.mark.slow
FEATURES = []
feature = FEATURES.append


def maker(norm):
    def make(rngs=None, **arguments):
        arguments = {"momentum": 0.0, "epsilon": 1e-3, "rngs": rngs or nnx.Rngs(0), **arguments}
        if norm == "control":
            return nnx.BatchNorm(4, **arguments)
        return BatchWhitening(4, method=norm, iterations=2, **arguments)

    return make


def first_order(function, module, name="dx", x=X, dy=DY):
    def loss(module, x):
        return jnp.sum((y := function(module, x)) * dy), y

    dx, y = nnx.jit(nnx.grad(loss, argnums=1, has_aux=True))(module, x)
    return {"y": y, name: dx}


def called(module, x):
    return module(x)


def then_eval(results, module):
    """The module must have learned the statistics of X."""
    module.eval()
    assert_close(module.mean[...], X.mean(0), 1e-5)
    return results | {"inference_dx": first_order(called, module)["dx"]}


@feature
def train_and_eval(make):
    module = make(use_running_average=True)
    module.train()
    return then_eval(first_order(called, module), module)


@feature
def a_view_and_a_flag(make):
    module = make(use_running_average=None)
    nnx.jit(called)(nnx.view(module, use_running_average=False), X)
    return first_order(lambda module, x: module(x, True), module, "inference_dx")


@feature
def remat(make):
    return first_order(nnx.remat(called), make())


@feature
def second_derivatives(make):
    def slope(module, x):
        return jnp.sum(
            nnx.grad(lambda module, x: jnp.sum(module(x) * DY), argnums=1)(module, x) * V
        )

    return {"curvature": jnp.sum(nnx.jit(nnx.grad(slope, argnums=1))(make(), X) * V)}


@feature
def an_ensemble(make):
    modules = nnx.vmap(make)(nnx.Rngs(0).fork(split=2))
    results = first_order(nnx.vmap(called), modules, x=np.stack([2 * X, X]))
    assert_close(modules.mean[...], [2 * X.mean(0), X.mean(0)], 1e-5)
    return {name: value[1] for name, value in results.items()}


@feature
def a_scan_over_batches(make):
    scanned = nnx.scan(lambda m, x: (m, m(x)), in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    results = first_order(lambda m, x: scanned(m, x)[1], module := make(), x=np.stack([2 * X, X]))
    return then_eval({name: value[1] for name, value in results.items()}, module)


@feature
def a_mask(make):
    x, dy = (np.concatenate([each, 9 + each[:5]]) for each in (X, DY))
    mask, dy[32:] = (np.arange(37) < 32)[:, None], 0
    results = first_order(lambda m, x: m(x, mask=mask), module := make(), x=x, dy=dy)
    return then_eval({name: value[:32] for name, value in results.items()}, module)


def sharded(make, kind):
    mesh = jax.make_mesh((2,), ("data",), (kind,))
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("data")))
        results = first_order(called, module := make(), x=x)
        assert results["y"].sharding.is_equivalent_to(x.sharding, 2)
        return then_eval(results, module)


@feature
def a_sharded_batch(make):
    return sharded(make, AxisType.Auto)


@feature
def explicit_axes(make):
    return sharded(make, AxisType.Explicit)


@feature
def an_axis_of_vmap(make):
    mapped = nnx.vmap(called, in_axes=(None, 0), axis_name="parts")
    module = make(axis_name="parts")
    results = first_order(lambda m, x: mapped(m, x.reshape(4, 8, 4)).reshape(32, 4), module)
    return then_eval(results, module)


@feature
def one_sample_at_a_time(make):
    mapped = nnx.vmap(called, in_axes=(None, 0), axis_name="batch")
    results = first_order(mapped, module := make(axis_name="batch"))
    module.eval()
    return results | {"inference_dx": first_order(mapped, module)["dx"]}


@feature
def an_axis_of_shard_map(make):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    mapped = nnx.shard_map(called, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    return then_eval(first_order(mapped, module := make(axis_name="data")), module)


@feature
def gradients_within_pmap(make):
    def on_device(module, x, dy):
        return nnx.grad(lambda module, x: jnp.sum(module(x) * dy), argnums=1)(module, x)

    mapped = nnx.pmap(on_device, in_axes=(None, 0, 0), axis_name="data")
    dx = mapped(make(axis_name="data"), X.reshape(2, 16, 4), DY.reshape(2, 16, 4))
    return {"dx": np.reshape(dx, X.shape)}


@feature
def a_checkpoint(make):
    nnx.jit(called)(module := make(), X)
    graph, abstract = nnx.split(nnx.eval_shape(make))
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/state", nnx.state(module))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(f"{folder}/state", abstract))
    return then_eval({}, pickle.loads(pickle.dumps(restored)))


@feature_oracle.each_traced(FEATURES, by_method=["an_axis_of_shard_map"])
def test_feature(feature, norm):
    feature_oracle.check(norm, feature(maker(norm)))


@pytest.mark.parametrize("first", [5, 0])
def test_unequal_shards_give_the_joined_batchs_gradients(first):
    """Shards are made unequal by a mask, since an array cannot be."""
    mask = (np.arange(32) < first) | (np.arange(32) >= 16)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))

    @nnx.shard_map(mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P("data"))
    def mapped(module, x, mask):
        return module(x, mask=mask)

    module = maker("zca")(axis_name="data")
    x = np.where(mask[:, None], X, np.nan)
    gradient = nnx.jit(nnx.grad(lambda m, x: jnp.sum(mapped(m, x, mask) * DY), argnums=(0, 1)))
    d_module, dx = gradient(module, x)
    kept, dy = X[mask], DY[mask]
    oracle.assert_gradient(np.asarray(dx)[mask], oracle.loss_near(kept, dy, "zca"), kept, 1e-3)
    assert_close(d_module["scale"][...], np.sum(dy * oracle.whiten(kept, "zca"), axis=0), 1e-4)
    assert_close(d_module["bias"][...], DY.sum(0), 1e-5)
    assert_close(module.covariance[0], oracle.covariance_of(kept) + 1e-3 * np.eye(4), 1e-5)


def test_a_mask_may_broadcast_as_for_batch_norm():
    x, mask = X.reshape(4, 8, 4), (np.arange(8) < 6)[:, None]
    for each in (mask, np.broadcast_to(mask, x.shape)):
        y = nnx.jit(lambda module, mask: module(x, mask=mask))(maker("itn")(), each)
        assert_close(y[:, :6], oracle.whiten(x[:, :6], "itn", iterations=2), 1e-4)


def test_without_scale_and_bias_there_are_no_parameters():
    module = maker("itn")(use_scale=False, use_bias=False, shrinkage=0)
    assert not nnx.state(module, nnx.Param)
    assert set(nnx.state(module, nnx.BatchStat)) == {"mean", "covariance"}
    assert_close(nnx.jit(called)(module, X), oracle.whiten(X, "itn", iterations=2), 1e-4)


def test_view_info_describes_the_flag():
    described = nnx.view_info(BatchWhitening(4, rngs=nnx.Rngs(0)))
    assert "use_running_average: bool | None = None\n    Whether to go by" in described


@pytest.mark.parametrize("use_fast_variance", [True, False])
def test_the_arguments_for_precision_act_as_batch_norms_do(use_fast_variance):
    def doubling(arrays, dtype):
        return [(2 * each).astype(jnp.bfloat16) for each in arrays]

    arguments = {"use_fast_variance": use_fast_variance, "promote_dtype": doubling}
    ours, theirs = maker("bn")(**arguments), maker("control")(**arguments)
    y, expected = ours(X), theirs(X)
    assert y.dtype == expected.dtype == jnp.bfloat16
    assert_close(y, expected, 2**-7)
    assert_close(ours.mean[...], theirs.mean[...], 1e-5)


def test_the_default_ignores_units_and_has_batch_norms_epsilon(rng):
    x = oracle.correlated(rng, (200, 12))
    for units in 10 ** rng.uniform(0, 8, (5, 12)):
        module = BatchWhitening(12, momentum=0, rngs=nnx.Rngs(0))
        for infers in (False, True):
            y = nnx.jit(type(module).__call__, static_argnums=2)(module, x * units, infers)
            assert_close(y, oracle.layer(x, "itn-cor", epsilon=0), 1e-4)
    small, control = 1e-3 * x[:, :1], nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    assert_close(BatchWhitening(1, rngs=nnx.Rngs(0))(small), control(small), 1e-4)


def test_a_schedule_of_the_momentum_compiles_nothing_new(rng, caplog):
    module, x = BatchWhitening(4, momentum=0.5, rngs=nnx.Rngs(0)), rng.normal(size=(20, 4))
    module(x)
    with jax.log_compiles():
        for module.momentum in (0.6, 0.7):
            module(x)
    assert "Compiling" not in caplog.text
    assert_close(module.mean[...], (1 - 0.5 * 0.6 * 0.7) * x.mean(0), 1e-5)

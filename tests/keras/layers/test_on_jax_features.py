"""What ``BatchNormalization`` survives in JAX, every method survives."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import bwref
from tests.support import features, oracle
from tests.support.feature_oracle import DY, X, each_traced
from tests.support.on_jax import values

pytestmark = pytest.mark.slow
FEATURES = []
feature = FEATURES.append

ROWS = PartitionSpec("d")


def pure(layer, training=True):
    weights, state = values(layer.trainable_variables), values(layer.non_trainable_variables)
    return lambda x: layer.stateless_call(weights, state, x, training=training)[0]


def first_order(function, x=X, dy=DY):
    def both(x, dy):
        y, pullback = jax.vjp(function, x)
        return {"y": y, "dx": pullback(dy)[0]}

    return jax.jit(both)(x, dy)


def sharded(array):
    return jax.device_put(array, NamedSharding(jax.make_mesh((2,), ("d",)), ROWS))


@feature
def explicit_sharding(layer):
    return first_order(pure(layer), sharded(X), sharded(DY))


@feature
def explicit_sharding_eagerly_at_inference(layer):
    y = layer(sharded(X))
    assert y.sharding.spec[0] == "d"
    return {"y": y}


def shard_map(layer):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    each = jax.shard_map(pure(layer), mesh=mesh, in_specs=ROWS, out_specs=ROWS)
    return first_order(lambda x: each(jnp.concat([x, 2 * x]))[: len(x)])


feature(shard_map)


@feature
def checkpoint_inside_scan_inside_vmap(layer):
    def scan(x):
        return jax.lax.scan(
            lambda carry, _: (jax.checkpoint(pure(layer))(carry), None), x, length=1
        )[0]

    return first_order(lambda x: jax.vmap(scan)(jnp.stack([x, 2 * x]))[0])


@feature
def strict_modes(layer):
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
    ):
        return first_order(pure(layer))


@feature
def forward_mode_at_inference(layer):
    return {"inference_dx": jax.jit(jax.jacfwd(lambda x: jnp.sum(pure(layer, False)(x) * DY)))(X)}


@each_traced(FEATURES, by_method=["explicit_sharding", "strict_modes"])
def test_feature(feature, norm):
    features.check(norm, feature(features.build(norm)))


def test_bwref_takes_an_explicitly_sharded_batch():
    x, estimator = sharded(X), bwref.RunningEstimator("zca", momentum=0)
    y, pullback = bwref.whiten_vjp(x, "zca")
    inferred = estimator.whiten(estimator.update(estimator.init(x), x), x)
    for each in (y, bwref.whiten(x, "zca"), inferred):
        oracle.assert_close(each, oracle.whiten(X, "zca"), 1e-4)
    oracle.assert_gradient(pullback(sharded(DY)), oracle.loss_near(X, DY, "zca"), X, 1e-4)
    oracle.assert_close(bwref.moments(x).covariance[0], oracle.covariance_of(X), 1e-5)


@pytest.mark.filterwarnings("error:`synchronized")
def test_shard_map_cannot_synchronize_and_says_so():
    with pytest.warns(UserWarning, match="no effect inside `shard_map`"):
        features.check("itn", shard_map(features.build("itn", synchronized=True)))
    shard_map(features.build("itn"))
    first_order(pure(features.build("itn", synchronized=True)))

"""What the Flax module stored still gives its recorded outputs."""

import numpy as np
import pytest
from flax import nnx, serialization

import bwref.flax
from tests.stored.modules import EXPECTED, FOLDER, each_stored
from tests.support.oracle import DATA, assert_close


@pytest.mark.slow
@each_stored
def test_a_flax_state(name, settings):
    module = bwref.flax.BatchWhitening(10, **settings, rngs=nnx.Rngs(0))
    values = serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())
    assert {*values, "steering", "method_stamp", "iterations_stamp"} == set(nnx.state(module))
    nnx.update(module, values)
    assert_close(module(EXPECTED["x"], use_running_average=True), EXPECTED[f"flax-{name}"], 1e-5)


def stored(name):
    values = serialization.msgpack_restore((DATA / "defaults" / f"{name}.msgpack").read_bytes())
    return values, *np.load(DATA / "defaults" / f"{name}.npz").values()


def by_update(module, values):
    nnx.update(module, values)
    return module


def by_variables(module, values):
    kinds = {"scale": nnx.Param, "bias": nnx.Param}
    state = {key: kinds.get(key, nnx.BatchStat)(value) for key, value in values.items()}
    return by_update(module, nnx.State(state))


def by_merge(module, values):
    return nnx.merge(nnx.graphdef(module), values)


def by_pure_dict(module, values):
    graph, state = nnx.split(module)
    nnx.replace_by_pure_dict(state, values)
    return nnx.merge(graph, state)


@pytest.mark.slow
@pytest.mark.parametrize("load", [by_update, by_variables, by_merge, by_pure_dict])
@pytest.mark.parametrize(
    ("name", "own", "others"),
    [
        ("flax", {"method": "itn"}, [{}]),
        ("flax2", {}, [{"method": "itn"}, {"method": "zca-cor"}]),
    ],
)
def test_a_default_state_loads_only_with_its_method(load, name, own, others):
    values, x, y = stored(name)

    def predict(settings):
        fixed = {"momentum": 0.9, "shrinkage": 0} if load is by_merge else {}
        module = bwref.flax.BatchWhitening(6, **settings, **fixed, rngs=nnx.Rngs(0))
        return load(module, values)(x, use_running_average=True)

    assert_close(predict(own), y, 1e-5)
    words = "method='itn" if load in (by_update, by_variables) else "method='itn|leaves|key in pure"
    for settings in others:
        with pytest.raises(ValueError, match=words):
            predict(settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "loading", "cure"),
    [
        ({"method": "zca"}, {"method": "cholesky"}, "method='zca'"),
        ({"method": "zca", "momentum": 0.9}, {"method": "pca", "momentum": 0.9}, "method='zca'"),
        ({"iterations": 7}, {}, "iterations=7"),
    ],
)
@pytest.mark.parametrize("load", [by_update, by_merge])
def test_a_state_of_other_settings_is_refused(load, saved, loading, cure):
    source, other = (bwref.flax.BatchWhitening(6, **x, rngs=nnx.Rngs(0)) for x in (saved, loading))
    with pytest.raises(ValueError, match=f"Build the layer with `{cure}`"):
        load(other, nnx.state(source))(np.ones((2, 6)), use_running_average=True)

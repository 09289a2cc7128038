"""Layers with random settings do what `bwref.reference` does."""

import keras
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bwkeras import layers
from tests.support import random_layers
from tests.support.harness import MODES, run, to_numpy

# JAX compiles every operation anew for each shape.
few_on_jax = settings(max_examples=4 if keras.backend.backend() == "jax" else 30)
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot (be )?whiten")


@few_on_jax
@given(random_layers.generators, st.integers(1, 20), random_layers.batch_settings)
def test_any_settings_run_algorithm_1(rng, features, chosen):
    layer = layers.BatchWhitening(momentum=0.5, **chosen)
    random_layers.assert_runs_algorithm_1(
        rng,
        features,
        chosen,
        train=lambda x, dy: run(layer, x, dy, MODES[0])[:2],
        infer=lambda x: to_numpy(layer(x)),
    )


@few_on_jax
@given(random_layers.generators, random_layers.family_settings)
def test_any_member_of_the_family_whitens_each_example(rng, member):
    kind, chosen = member
    layer = getattr(layers, f"{kind.title()}Whitening")(**chosen)
    random_layers.assert_whitens_each_example(
        rng, kind, chosen, lambda x: to_numpy(layer(x, training=True))
    )

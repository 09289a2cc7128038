"""`compare` with functions that build models, and with the moving statistics as they are."""

import keras
import numpy as np
import pytest
from keras import layers

import bwkeras
from bwkeras.layers import BatchWhitening, PatchWhitening
from tests.keras.comparison.test_compare import ROWS, compare, descent, network, problem
from tests.keras.surgery.backends import everywhere
from tests.support.harness import BACKEND

PLAIN = {"momentum": 0, "epsilon": 1e-9, "center": False, "scale": False}


class Line(keras.Model):
    """`network` as a subclass, whose own step doubles the rate by taking two of Keras's."""

    def __init__(self, norm):
        super().__init__()
        self.norm, self.dense = norm, layers.Dense(1, kernel_initializer="zeros")

    def call(self, x, training=False):
        return self.dense(self.norm(x, training=training))

    def compile(self, rate=0.05, **others):
        super().compile(**{"optimizer": keras.optimizers.SGD(rate), "loss": "mse", **others})
        return self

    def train_step(self, *state_and_data):
        result = super().train_step(*state_and_data)
        state = result[1:] if BACKEND == "jax" else ()
        return super().train_step(*state, state_and_data[-1])


def with_batch_norm():
    return Line(layers.BatchNormalization(**PLAIN)).compile()


def with_zca():
    return Line(BatchWhitening(method="zca", **PLAIN))


@everywhere
def test_a_subclassed_model_trains_by_its_own_step():
    result = compare(with_batch_norm, problem(0.9), candidates={"zca": with_zca}, rate_factors=[2])
    for run, curvature in zip(result.runs, (0.1, 1), strict=True):
        assert run.scores == pytest.approx(descent([0.1] * 6, curvature)[1::2], rel=1e-3)
    assert result.winner == "zca"
    assert result.advice.endswith("with_zca()")


@everywhere
def test_a_stem_of_patch_whitening_is_compared_with_batch_norm():
    x, y = problem(0.9)
    images = x.reshape(-1, 1, 2, 1)

    def with_stem(stem):
        dense = layers.Dense(1, kernel_initializer="zeros")
        return keras.Sequential([keras.Input((1, 2, 1)), *stem, layers.Flatten(), dense])

    def with_patches():
        (patches := PatchWhitening((1, 2), shrinkage=1e-7)).adapt(images)
        return with_stem([patches])

    model = with_stem([layers.BatchNormalization(2, **PLAIN)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    result = compare(model, (images, y), candidates={"stem": with_patches}, rate_factors=[1])
    for run, curvature in zip(result.runs, (0.1, 1), strict=True):
        assert run.scores == pytest.approx(descent([0.05] * 3, curvature), rel=1e-3)


def test_a_compiled_candidate_keeps_its_own_rate():
    candidates = {"fast": lambda: with_zca().compile(0.2), "converted": {"method": "zca"}}
    result = compare(network, problem(0.9), candidates=candidates, rate_factors=[1])
    assert list(result.best) == ["bn", "fast", "converted"]
    assert [each.learning_rate for each in result.best.values()] == [0.05, 0.2, 0.05]
    assert result.best["fast"].scores == pytest.approx(descent([0.2] * 6, 1)[1::2], rel=1e-3)
    assert result.best["converted"].scores == pytest.approx(descent([0.05] * 3, 1), rel=1e-3)
    assert "× 1" in repr(result)


def random_line(*before):
    stack = [keras.Input((2,)), *before, layers.BatchNormalization(), layers.Dense(1)]
    (model := keras.Sequential(stack)).compile("sgd", "mse")
    return model


@everywhere
def test_each_seed_has_initial_weights_of_its_own_for_all_norms_and_rates():
    candidates = {"same": random_line, "converted": {"method": "bn"}}
    settings = {"rate_factors": [1e-9, 2e-9], "max_extra_rates": 0, "seeds": 3, "epochs": 1}
    result = compare(random_line, problem(0.9), candidates=candidates, **settings)
    scores = np.array([[x.scores[0] for x in result.runs if x.seed == seed] for seed in range(3)])
    assert np.ptp(scores, axis=1).max() < 1e-4
    assert np.diff(np.sort(scores[:, 0])).min() > 1e-3


def test_a_layer_that_all_builds_share_starts_every_run_alike_and_is_left_unchanged():
    (shared := layers.Dense(2)).build((None, 2))
    before, data = shared.get_weights(), problem(0.9)

    def build():
        return network(before=[shared])

    candidates = {"same": build, "converted": {"method": "bn"}}
    result = compare(build, data, candidates=candidates, rate_factors=[3], seeds=2)
    for run in result.runs:
        assert run.scores == pytest.approx(result.runs[0].scores, rel=1e-4)
    np.testing.assert_equal(shared.get_weights(), before)


ESTIMATES = {
    name: {"method": "zca", "estimate": name, "momentum": 0.5}
    for name in ("covariance", "whitening")
}


def test_without_recalibrating_the_moving_statistics_are_scored():
    x, y = problem(0.9)
    result = compare(network(), (x, y), candidates=ESTIMATES, rate_factors=[10], recalibrate=False)
    # One step at this rate fits y. Along it the variance is 0.1, and the averages start at 1.
    old = 0.5 ** np.arange(1, 4)
    gains = {
        "covariance": (old + (1 - old) * 0.1) ** -0.5,
        "whitening": old + (1 - old) * 0.1**-0.5,
    }
    for name, gain in gains.items():
        assert result.best[name].scores == pytest.approx((1 - gain * 0.1**0.5) ** 2, rel=1e-3)
    assert "moving statistics" in result.notes[0]


def by_estimate(estimate, rate=0.05):
    return lambda: Line(BatchWhitening(method="zca", estimate=estimate, **PLAIN)).compile(rate)


@pytest.mark.parametrize(
    "candidates",
    [
        ESTIMATES,
        {"steered": {"momentum": "auto"}, "fixed": {"momentum": 0.9}},
        {name: by_estimate(name) for name in ESTIMATES},
    ],
)
def test_candidates_that_recalibrating_would_make_identical_are_refused(candidates):
    with pytest.raises(ValueError, match=r"very same scores\. Pass `recalibrate=False`"):
        compare(network(), problem(0.9), candidates=candidates)


def test_candidates_that_also_train_differently_are_not_refused():
    candidates = {"slow": by_estimate("covariance"), "fast": by_estimate("whitening", 0.1)}
    result = compare(network(), problem(0.9), candidates=candidates, rate_factors=[1])
    assert result.best["fast"].score < result.best["slow"].score


class OwnOptimizer(Line):
    def train_step(self, data):
        return {"loss": 1.0}


class Untracked(Line):
    def test_step(self, data):
        return {"loss": keras.ops.mean((self(data[0]) - data[1]) ** 2)}


def with_two_optimizers():
    (model := with_zca().compile()).second = keras.optimizers.Adam()
    return model


MODEL = network()
REFUSED = {
    "must return a Model. Received: NoneType": lambda: None,
    "must build a new model on every call": lambda: MODEL,
    "must apply `self.optimizer`": lambda: OwnOptimizer(BatchWhitening()),
    "must keep 'loss' in one of `self.metrics`": lambda: Untracked(BatchWhitening()),
    "scored by 'mae', and the baseline by 'loss'": lambda: with_zca().compile(metrics=["mae"]),
    "another loss than the baseline": lambda: with_zca().compile(loss="mae"),
    "several optimizers": with_two_optimizers,
    "functions that build a model": MODEL,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_compared_is_refused(message):
    optimizer = MODEL.optimizer
    with pytest.raises((TypeError, ValueError), match=message):
        compare(network, problem(0.9), candidates={"mine": REFUSED[message]})
    assert MODEL.optimizer is optimizer


def test_accumulated_gradients_count_as_steps_of_the_optimizer():
    def build():
        return network(
            keras.optimizers.SGD(0.05, gradient_accumulation_steps=2),
            loss=keras.losses.MeanSquaredError(),
        )

    result = compare(build, problem(0.9), candidates={"same": build}, rate_factors=[1], epochs=4)
    assert result.best["same"].scores[1::2] == pytest.approx(descent([0.05] * 2, 0.1), rel=1e-3)


def test_exclusions_from_decay_are_not_lost_on_the_way_to_a_candidate():
    model = network(optimizer := keras.optimizers.AdamW())
    optimizer.exclude_from_weight_decay(model.trainable_weights[-1:])
    with pytest.raises(ValueError, match="'mine' must compile its model"):
        compare(model, problem(0.9), candidates={"mine": with_zca})


def test_where_convert_must_refuse_it_points_to_functions():
    (model := with_batch_norm())(np.zeros((ROWS, 2), "float32"))
    with pytest.raises(ValueError, match="give `compare` a function"):
        bwkeras.convert(model)
    with pytest.raises(ValueError, match="give `compare` a function"):
        compare(model, problem(0.9))
    with pytest.raises(ValueError, match="Give `compare` a function"):
        compare(model, problem(0.9), candidates={"mine": with_zca})

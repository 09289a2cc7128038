"""`compare` on the active backend, on problems whose answer is known."""

import json
import math
import time

import keras
import numpy as np
import pytest

import bwkeras
from bwkeras._comparison import contender, feeds
from tests.keras.surgery.backends import also_on, cases, everywhere
from tests.support.harness import BACKEND, to_numpy
from tests.support.oracle import assert_close

ZCA = {"zca": {"method": "zca"}}
ROWS = 256


def network(optimizer=None, *, before=(), **compiled):
    """A norm without weights, and then a linear layer that starts at zero."""
    norm = keras.layers.BatchNormalization(
        momentum=0, epsilon=1e-9, center=False, scale=False, name="norm"
    )
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((2,)), *before, norm, dense], name="line")
    model.compile(optimizer or keras.optimizers.SGD(0.05), **{"loss": "mse", **compiled})
    return model


def problem(correlation):
    """Two features of exactly this correlation, and their difference, scaled to variance 1."""
    white = np.random.default_rng(0).normal(size=(ROWS, 2))
    white = np.linalg.qr(white - white.mean(0))[0] * ROWS**0.5
    x = white @ np.linalg.cholesky([[1, correlation], [correlation, 1]]).T
    y = x[:, :1] - x[:, 1:]
    return np.float32(x), np.float32(y / y.std())


def compare(model, data, **settings):
    usual = {"epochs": 3, "batch_size": ROWS, "candidates": ZCA, "verbose": False}
    return bwkeras.compare(model, data, settings.pop("validation", data), **{**usual, **settings})


def descent(rates, curvature):
    """The loss after each step of gradient descent, along one direction of that variance."""
    return np.cumprod([(1 - 2 * rate * curvature) ** 2 for rate in rates])


@pytest.fixture(scope="module")
def correlated():
    model = network()
    return model, compare(model, problem(0.9), rate_factors=[1, 6, 1e15], seeds=2)


@everywhere
def test_every_run_is_gradient_descent_at_its_rate(correlated):
    finite = [run for run in correlated[1].runs if run.rate_factor < 10]
    assert len(finite) == 8
    for run in finite:
        assert run.learning_rate == pytest.approx(0.05 * run.rate_factor)
        assert run.steps == (1, 2, 3)
        curvature = {"bn": 0.1, "zca": 1}[run.name]
        assert run.scores == pytest.approx(descent([run.learning_rate] * 3, curvature), rel=1e-3)


def test_whitening_wins_on_correlated_features(correlated):
    result = correlated[1]
    assert (result.metric, result.rises, result.winner) == ("loss", False, "zca")
    assert result.advice.startswith("Use zca at 6 times your learning rate (0.3)")
    assert "edge" not in result.advice
    ours, theirs = result.best["zca"], result.best["bn"]
    assert (ours.score, theirs.score) == pytest.approx((0.4**6, 0.94**6), rel=1e-3)
    assert (ours.steps_to_target, theirs.steps_to_target) == (1, 3)
    assert ours.seconds_to_target == ours.seconds_per_step > 0


def test_a_run_that_diverges_is_a_result(correlated):
    result = correlated[1]
    assert [run.diverged for run in result.runs] == [run.rate_factor > 10 for run in result.runs]
    assert "diverged" in str(result)


@everywhere
def test_the_model_is_unchanged(correlated):
    model = correlated[0]
    np.testing.assert_equal(model.get_weights(), network().get_weights())
    assert not model.optimizer.built
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(0.05)


def test_it_is_saved_and_shown(correlated, tmp_path):
    result = correlated[1]
    for name in ("a.json", "a.png"):
        result.save(tmp_path / name)
    stored = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert (stored["format_version"], len(stored["runs"])) == (1, 12)
    assert stored["best"]["zca"]["score"] == result.best["zca"].score
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match=r"\.json or \.png"):
        result.save(tmp_path / "a.txt")


@pytest.mark.slow
def test_batch_norm_wins_where_whitening_weakens_the_signal():
    # One iteration leaves each of two white features with variance 25 / 32.
    candidates = {"<i>$\\x$": {"iterations": 1}}
    result = compare(network(), problem(0), candidates=candidates, rate_factors=[1, 3])
    # Both grids grow to 9 times the rate, which is the best, and to 27 times, which overshoots.
    assert [run.rate_factor for run in result.runs] == [1, 1, 3, 3, 9, 9, 27, 27]
    assert result.best["<i>$\\x$"].score == pytest.approx(descent([0.45] * 3, 25 / 32)[-1], 1e-3)
    assert (result.winner, result.best["bn"].learning_rate) == ("bn", 0.45)
    assert "keep batch normalization" in result.advice
    assert "edge" not in result.advice
    assert "<i>" not in result._repr_html_()
    result.plot().draw_without_rendering()


@pytest.mark.slow
@everywhere
def test_a_schedule_of_the_users_own_is_scaled_whole():
    class Tent(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 - 0.04 * keras.ops.abs(keras.ops.cast(step, "float32") - 1)

    model = network(keras.optimizers.SGD(Tent()))
    result = compare(model, problem(0), rate_factors=[0.5, 2], max_extra_rates=0)
    for run in result.runs:
        rates = run.rate_factor * np.array([0.06, 0.1, 0.06])
        assert run.learning_rate == pytest.approx(rates[1])
        assert run.scores == pytest.approx(descent(rates, 1), rel=1e-3)
    assert result.winner is None
    assert "too close to call" in result.advice


@pytest.mark.slow
@also_on("tensorflow")
def test_the_whole_recipe_reaches_the_copies():
    def fresh():
        inner = keras.optimizers.AdamW(0.1, weight_decay=2.0, clipvalue=0.5)
        model = network()
        model.layers[-1].bias.assign([1.0])
        inner.exclude_from_weight_decay([model.layers[-1].bias])
        optimizer = keras.optimizers.LossScaleOptimizer(inner, 8.0)
        model.compile(optimizer, keras.losses.Huber(0.3), metrics=[metric])
        return model

    metric, (x, y) = keras.metrics.R2Score(), problem(0.5)
    data = (x, y, np.linspace(0, 2, ROWS, dtype="float32"))
    history = fresh().fit(x, y, ROWS, 3, 0, sample_weight=data[2], validation_data=data).history
    before = float(metric.result())
    result = compare(fresh(), data, rate_factors=[1], test_data=data)
    assert (result.metric, result.rises) == ("r2_score", True)
    assert_close(result.best["bn"].scores, history["val_r2_score"], 1e-3)
    assert result.best["bn"].test_score == pytest.approx(result.best["bn"].score)
    assert float(metric.result()) == before


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_which_way_a_metric_of_the_users_own_goes(sign):
    def closeness(y, guess):
        return -sign * keras.ops.abs(y - guess)

    model = network(metrics=[closeness])
    result = compare(model, problem(0.9), rate_factors=[1, 6], max_extra_rates=0)
    assert (result.rises, result.best["zca"].rate_factor) == (sign > 0, 6)
    assert result.advice.startswith("There is no winner yet, since bn could catch up")


@pytest.mark.slow
@also_on("tensorflow")
def test_several_inputs_and_outputs_as_lists():
    (x, y), inputs = problem(0.9), [keras.Input((1,)), keras.Input((1,))]
    norm = keras.layers.BatchNormalization(epsilon=1e-9, center=False, scale=False)
    features = norm(keras.layers.Concatenate()(inputs))
    heads = [keras.layers.Dense(1, kernel_initializer="zeros")(features) for _ in range(2)]
    model = keras.Model(inputs, heads)
    model.compile(keras.optimizers.SGD(0.3), ["mse", "mse"])
    result = compare(model, (np.hsplit(x, 2), [y, -y]), rate_factors=[1], epochs=1)
    assert [run.scores[0] for run in result.runs] == pytest.approx([2 * 0.94**2, 2 * 0.4**2], 1e-3)


class Reshuffled(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y, self.order = x, y, np.arange(ROWS)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.x[self.order[index::4]], self.y[self.order[index::4]]

    def on_epoch_end(self):
        np.random.default_rng().shuffle(self.order)


def in_form(form, x, y):
    if form == "arrays":
        return x, y
    if form == "PyDataset":
        return Reshuffled(x, y)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(ROWS).batch(64)
    import torch

    return torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 64, shuffle=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", cases(["arrays", "PyDataset", "the framework's"], tensorflow=[2], jax=[0])
)
@everywhere
def test_runs_of_one_seed_share_their_batches_and_their_dropout(form):
    data = in_form(form, *problem(0.5))
    result = compare(
        network(before=[keras.layers.Dropout(0.3)]),
        data,
        batch_size=64 if form == "arrays" else None,
        candidates={"same": {"method": "bn", "layers": "norm"}},
        rate_factors=[1],
        seeds=2,
    )
    first, twin, second, _ = result.runs
    assert first.steps == (4, 8, 12)
    assert first.scores == pytest.approx(twin.scores, rel=1e-4)
    assert first.scores != pytest.approx(second.scores, rel=1e-3)


@pytest.mark.slow
def test_a_stream_too_large_to_record_is_read_as_it_is(monkeypatch):
    monkeypatch.setattr(feeds, "MAX_RECORDED_BYTES", 100)
    result = compare(network(), Reshuffled(*problem(0.9)), batch_size=None, rate_factors=[3])
    assert (result.runs[0].steps, result.winner) == ((4, 8, 12), "zca")
    assert "their order differed" in result.notes[-1]


def test_an_interrupt_keeps_the_finished_runs(monkeypatch, capsys):
    train, started = contender.Contender.train, []

    def interrupted(*arguments):
        started.append(None)
        if len(started) == 4:
            raise KeyboardInterrupt
        return train(*arguments)

    monkeypatch.setattr(contender.Contender, "train", interrupted)
    result = compare(network(), problem(0.9), epochs=1, verbose=True)
    assert ([run.name for run in result.runs], result.interrupted) == (["bn", "zca", "bn"], True)
    assert "Interrupted after 3 of 8 runs" in str(result)
    assert "limit" not in result.advice
    assert "Run 3 of 8: bn, rate × 1, seed 0, epoch 1: loss 0.9801" in capsys.readouterr().out


def test_batch_norm_ties_with_itself_at_another_momentum(capsys):
    x, y = problem(0.5)
    model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization(epsilon=1e-9)])
    model.layers[0].gamma.trainable = model.layers[0].beta.trainable = False
    model.add(keras.layers.Dense(1, kernel_initializer="zeros"))
    model.compile(keras.optimizers.SGD(0.3), "mse")
    candidates = {"quick": {"method": "bn", "momentum": 0.0}}
    # Statistics of the validation data would cancel its shift, and those that lag would add to it.
    validation = (50 + 10 * (x + np.float32([1, 0])), y)
    settings = {"candidates": candidates, "rate_factors": [1], "verbose": True}
    result = compare(model, (50 + 10 * x, y), validation=validation, **settings)
    learned = 1 - 0.7 ** np.arange(1, 4)  # of the true weights, which are 1 and −1
    for run in result.runs:
        assert run.scores == pytest.approx((1 - learned) ** 2 + learned**2, rel=1e-3)
    assert result.winner is None
    assert capsys.readouterr().out.count(", epoch ") == 6


@pytest.mark.slow
def test_recalibration_spares_frozen_norms_training_and_the_clock(monkeypatch):
    def fresh():
        frozen = keras.layers.BatchNormalization(trainable=False, name="frozen")
        # Batch renormalization trains by its moving statistics.
        norm = keras.layers.BatchNormalization(renorm=True, name="norm")
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([keras.Input((2,)), frozen, norm, dense])
        model.compile(keras.optimizers.SGD(0.001), "mse")
        return model

    x, y = problem(0.5)
    model, x = fresh(), 1 + 2 * x
    model.fit(x, y, ROWS, 3, 0)
    inputs = x / np.sqrt(1 + 1e-3)
    gamma, beta, kernel, bias = (np.array(weight.numpy()) for weight in model.trainable_weights)
    outputs = ((inputs - inputs.mean(0)) / np.sqrt(inputs.var(0) + 1e-3) * gamma + beta) @ kernel

    recalibrate, now, hours, frozen = contender.recalibrate_in_training, time.perf_counter, [], []

    def for_an_hour(copy, batches):
        hours.append(recalibrate(copy, batches))
        frozen.append(copy.get_layer("frozen").get_weights()[2:])

    monkeypatch.setattr(contender, "recalibrate_in_training", for_an_hour)
    monkeypatch.setattr(time, "perf_counter", lambda: now() + 3600 * len(hours))
    with pytest.warns(UserWarning, match="renorm"):
        result = compare(fresh(), (x, y), candidates={"a": {"layers": "norm"}}, rate_factors=[1])
    assert result.best["bn"].score == pytest.approx(np.mean((outputs + bias - y) ** 2), rel=1e-4)
    np.testing.assert_array_equal(frozen, [[[0, 0], [1, 1]]] * len(hours))
    assert result.runs[0].seconds[-1] < 3600


@pytest.mark.parametrize(
    "metric",
    [
        keras.metrics.Recall,
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (
                keras.metrics.Precision,
                lambda: keras.metrics.F1Score(threshold=0.5),
                keras.metrics.AUC,
            )
        ),
    ],
    ids=["recall", "precision", "F1", "AUC"],
)
def test_eight_hits_against_seven_are_too_close_to_call(metric):
    # The model fires above 1. One iteration of ItN shrinks its input to 0.88, and so loses the
    # positive at 1.1. Two more positives are always missed, and eight negatives always fire.
    x, y = np.full((2000, 2), -3, "float32"), np.zeros((2000, 1), "float32")
    x[:18, 0], y[:10] = [1.1, *[3] * 7, -3, -3, *[3] * 8], 1
    model = network()
    model.layers[-1].set_weights([np.float32([[200], [0]]), np.float32([-200])])
    model.add(keras.layers.Activation("sigmoid"))
    model.compile(keras.optimizers.SGD(1e-12), "mse", metrics=[metric()])
    settings = {"candidates": {"itn": {"iterations": 1}}, "rate_factors": [1], "epochs": 1}
    result = compare(model, problem(0), validation=(x, y), **settings)
    assert result.best["bn"].score > result.best["itn"].score + 0.03
    assert result.winner is None
    assert "too close to call" in result.advice


@pytest.mark.parametrize("size", cases([1, 8, 64], tensorflow=[1], jax=[1]))
@everywhere
def test_the_scores_without_each_part_of_the_examples(size):
    x, y = (part[:64] for part in problem(0.5))
    model = network(metrics=[keras.metrics.RootMeanSquaredError("rmse")])
    # Whatever the batches, examples i and i + 32 make up a part.
    rows = np.arange(64).reshape(2, 32).T.reshape(-1, 2)
    batches = {1: np.arange(64)[:, None], 8: rows.reshape(8, 4, 2).swapaxes(1, 2).reshape(8, 8)}
    batches = [(x[each], y[each]) for each in batches.get(size, [np.arange(64)])]
    found, examples = contender.jackknife(model, "rmse", batches, len(batches))
    assert examples == 64
    assert_close(found, [np.sqrt(np.mean(np.delete(y, part) ** 2)) for part in rows], 1e-5)


def spoiled(part, value):
    data = problem(0.5)
    data[part][100, 0] = value
    return data


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"validation": spoiled(0, np.nan)}, "`validation_data` has NaN or infinity in its inputs"),
        ({"test_data": [spoiled(1, np.nan)] * 4}, "`test_data` has NaN or infinity in its labels"),
        ({"data": spoiled(0, np.inf), "validation": problem(0)}, "`data` has NaN or infinity"),
    ],
    ids=["validation", "a stream", "training"],
)
def test_data_that_is_not_finite_is_refused_at_once(changes, message, monkeypatch):
    monkeypatch.setattr(keras.Model, "fit", lambda *_, **__: pytest.fail("It trained."))
    settings = {"data": problem(0), **changes}
    with pytest.raises(ValueError, match=message):
        compare(network(), settings.pop("data"), **settings)


@pytest.mark.slow
def test_labels_that_the_loss_skips_may_be_nan():
    def where_known(y, guess):
        return (keras.ops.nan_to_num(y) - guess) ** 2 * (1 - keras.ops.cast(y != y, "float32"))

    data = spoiled(1, np.nan)
    result = compare(network(loss=where_known), data, candidates=None, rate_factors=[3])
    assert (list(result.best), result.winner) == (["bn", "itn-cor-64"], "itn-cor-64")
    assert str(result).endswith("Build it with:\n    bwkeras.convert(model)")


class Drained:
    def __init__(self):
        self.batches = iter([problem(0)])

    def __iter__(self):
        return self.batches


def plain():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {
                "model": lambda: keras.Sequential(
                    [keras.Input((2,)), keras.layers.BatchNormalization()]
                )
            },
            "not compiled",
        ),
        ({"model": plain}, "no BatchNormalization"),
        ({"data": (batch for batch in [problem(0)])}, "`data` can be read only once"),
        ({"data": Drained(), "validation": problem(0), "batch_size": None}, "read only once"),
        ({"validation": iter([problem(0)])}, "`validation_data` can be read only once"),
        ({"data": problem(0)[0]}, "no labels"),
        ({"data": (problem(0)[0], np.ones(3))}, "one length. Received: 3, 256"),
        ({"data": (np.ones((0, 2)), np.ones(0))}, "no examples"),
        ({"data": Reshuffled(*problem(0))}, "batch_size"),
        ({"candidates": {"bn": {}}}, "candidates"),
        ({"candidates": ["zca"]}, "candidates"),
        ({"candidates": {"a": {"method": "zac"}}}, "method"),
        ({"rate_factors": [1, 0]}, "rate_factors"),
        ({"rate_factors": [math.nan]}, "rate_factors"),
        ({"max_extra_rates": -1}, "max_extra_rates"),
        ({"epochs": 0}, "epochs"),
        ({"mode": "up"}, "mode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused_before_any_training(changes, message, monkeypatch):
    monkeypatch.setattr(keras.Model, "fit", lambda *_, **__: pytest.fail("It trained."))
    settings = {"model": network, "data": problem(0), **changes}
    with pytest.raises(ValueError, match=message):
        compare(settings.pop("model")(), settings.pop("data"), **settings)


@pytest.mark.filterwarnings("ignore:.*dropout")
def test_a_candidate_that_whitens_nothing_is_refused(rng):
    stack = [keras.layers.Dense(8), keras.layers.Dropout(0.3), keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((6,)), *stack, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    data = rng.normal(size=(40, 6)), rng.normal(size=(40, 1))
    with pytest.raises(ValueError, match="nothing to compare"):
        bwkeras.compare(model, data, data, epochs=1)


def test_ends_will_not_pass_over_a_last_norm_that_cannot_be_replaced():
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.BatchNormalization(name="hidden")

        def call(self, x):
            return self.norm(x)

    model = network()
    model.add(Block())
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="hidden"):
        compare(model, problem(0), candidates="ends")


def test_a_trained_model_starts_every_norm_from_its_predictions():
    x, y = data = problem(0.9)
    stack = [keras.Input((2,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
    model = keras.Sequential(stack)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x, y, batch_size=ROWS, epochs=20, verbose=0)  # Its moving statistics still lag.
    expected = np.mean((to_numpy(model(x, training=True)) - y) ** 2)
    candidates = {"default": {}, "plain": {"recovery": "scale_shift"}}
    result = compare(model, data, epochs=1, rate_factors=[1e-6], candidates=candidates)
    assert [run.scores[0] for run in result.runs[:2]] == pytest.approx([expected] * 2, rel=1e-3)
    assert "default was converted with `data`" in result.notes[-2]
    assert "plain do not keep its predictions" in result.notes[-1]

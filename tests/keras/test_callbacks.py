"""WhiteningMonitor's logs against each batch's own matrices."""

import csv

import keras
import numpy as np
import pytest

from bwkeras.callbacks import WhiteningMonitor
from bwkeras.layers import BatchWhitening
from tests.support import oracle
from tests.support.oracle import ESTIMATES


@pytest.mark.parametrize("estimate", ESTIMATES)
def test_logs_reach_the_csv_logger(rng, tmp_path, estimate):
    x = oracle.correlated(rng, (160, 5)).astype("float32")
    layer = BatchWhitening(method="zca", group_size=3, estimate=estimate, name="white")
    frozen = BatchWhitening(method="bn", trainable=False, name="frozen")
    model = keras.Sequential([keras.Input((5,)), keras.Sequential([layer], name="block"), frozen])
    model.compile("sgd", "mse")
    callbacks = [WhiteningMonitor(), keras.callbacks.CSVLogger(tmp_path / "log.csv")]
    model.fit(x, x, batch_size=20, epochs=2, shuffle=False, callbacks=callbacks, verbose=0)
    with (tmp_path / "log.csv").open() as file:
        _, logged = csv.DictReader(file)

    def matrices(batch):
        blocks = oracle.blocks(oracle.covariance_of(batch) + 1e-3 * np.eye(5), 3)
        return [
            b if estimate == "covariance" else oracle.whitening_matrix(b, "zca") for b in blocks
        ]

    sequence = [matrices(batch) for batch in x.reshape(8, 20, 5)]
    entries = np.array([np.concatenate([block.ravel() for block in each]) for each in sequence])
    _, average, weights = oracle.steered_average(2 * np.split(x, 8), "zca", 3, estimate)[-1]
    assert weights.max() > 0.1
    condition = max(map(np.linalg.cond, average))
    expected = {
        "block/white/diversity": entries.std(axis=0).mean(),
        "block/white/normalized_diversity": (entries / np.linalg.norm(entries, axis=0))
        .std(0)
        .mean(),
        "block/white/condition": condition if estimate == "covariance" else condition**2,
        "frozen/diversity": np.nan,
        "frozen/condition": 1,
    }
    assert {key: float(logged[key]) for key in expected} == pytest.approx(
        expected, 1e-3, nan_ok=True
    )


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (keras.layers.BatchNormalization, "no BatchWhitening"),
        (BatchWhitening, "steps_per_execution"),
    ],
)
def test_what_cannot_be_monitored_is_named(layer, message):
    model, monitor = keras.Sequential([keras.Input((2,)), layer()]), WhiteningMonitor()
    model.compile("sgd", "mse")
    model.steps_per_execution = 2  # which PyTorch's `compile` would refuse
    monitor.set_model(model)
    with pytest.raises(ValueError, match=message):
        monitor.on_train_begin()


@pytest.mark.parametrize("estimate", ESTIMATES)
def test_it_keeps_the_diversity_of_both_estimates_and_plots_it(rng, estimate):
    x, monitor = oracle.correlated(rng, (160, 5)).astype("float32"), WhiteningMonitor()
    layer = BatchWhitening(method="cholesky", group_size=3, estimate=estimate, name="white")
    (model := keras.Sequential([keras.Input((5,)), layer])).compile("sgd", "mse")
    with pytest.raises(ValueError, match="pass it to `fit`"):
        monitor.plot()
    model.fit(x, x, batch_size=20, epochs=2, shuffle=False, callbacks=[monitor], verbose=0)

    covariances = [oracle.covariances(batch, 3) for batch in 2 * np.split(x, 8)]
    functions = (np.asarray, lambda block: oracle.whitening_matrix(block, "cholesky"))
    labels = [text.get_text() for text in monitor.plot("white").axes[0].get_legend().get_texts()]
    for name, function, label in zip(("covariance", "whitening"), functions, labels, strict=True):
        entries = [np.concatenate([function(x).ravel() for x in each]) for each in covariances]
        found = monitor.diversities["white"][name]
        assert found.length == 16
        oracle.assert_close(found.deviation, np.std(entries, axis=0), 1e-3)
        assert label.endswith(f"mean {np.std(entries, axis=0).mean():.2g}")


@pytest.mark.parametrize("verbose", [1, 2])
def test_the_progress_line_has_none_of_its_keys(rng, capsys, verbose):
    (model := keras.Sequential([keras.Input((2,)), BatchWhitening(name="white")])).compile(
        "sgd", "mse"
    )
    x = rng.normal(size=(64, 2))
    history = model.fit(x, x, epochs=2, callbacks=[WhiteningMonitor()], verbose=verbose).history
    printed = capsys.readouterr().out
    assert "loss" in printed
    assert "white" not in printed
    assert len(history["white/condition"]) == 2

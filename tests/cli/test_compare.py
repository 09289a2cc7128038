"""`bwkeras compare` from the outside."""

import json
from pathlib import Path

import keras
import pytest

from bwkeras._cli.main import main
from bwkeras._comparison.contender import Contender


def save(name, loss, outputs=10):
    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense(outputs, "softmax")
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.BatchNormalization(momentum=0.5), dense]
    )
    if loss:
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
    model.save(name)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(name):
    return json.loads(Path(f"runs/{name}-comparison/comparison.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["sparse_categorical_crossentropy", "categorical_crossentropy"])
def test_a_saved_model(capsys, loss):
    save("m.keras", loss)
    flags = "--data digits --epochs 1 --batch-size 64 --rate-factors 1/1000 3 --norm bn zca-cor-4"
    flags += " --max-extra-rates 0"
    assert main(f"compare m.keras {flags}".split()) == 0
    best = stored("m")["best"]
    assert list(best) == ["bn", "zca-cor-4"]
    assert [each["learning_rate"] for each in best.values()] == [0.3, 0.3]
    assert min(each["score"] for each in best.values()) > 0.7
    assert "by learning rate" in capsys.readouterr().out
    assert Path("runs/m-comparison/comparison.png").exists()


@pytest.mark.parametrize(
    ("flags", "whitened"), [("--layers ends", "ac"), ("--layers b c --norm zca-4", "bc")]
)
def test_layers_chooses_the_norms(monkeypatch, flags, whitened):
    norms = [keras.layers.BatchNormalization(name=name) for name in "abc"]
    model = keras.Sequential([keras.Input((64,)), *norms, keras.layers.Dense(10)])
    model.compile("sgd", "sparse_categorical_crossentropy")
    model.save("m.keras")
    found = []

    def note_and_stop(self, _):
        found.append("".join(x.name for x in self.model.layers if hasattr(x, "method")))
        if len(found) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Contender, "warm_up", note_and_stop)
    main(f"compare m.keras --data digits {flags}".split())
    assert found == ["", whitened]


@pytest.mark.slow
def test_the_example_is_saved_as_far_as_it_got(monkeypatch):
    train = Contender.train

    def once(*arguments):
        monkeypatch.setattr(Contender, "train", stop)
        return train(*arguments)

    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Contender, "train", once)
    assert main(["compare", "--epochs", "1", "--rate-factors", "1"]) == 130
    (run,) = stored("example")["runs"]
    assert run["scores"][0] < 0.15  # A constant would err by 0.3.


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("m.keras", 2, "both MODEL.keras and --data"),
        ("--data digits", 2, "both MODEL.keras and --data"),
        ("--norm bn", 2, "needs a whitening method"),
        ("--rate-factors 1/0", 2, "positive number"),
        ("absent.keras --data digits", 1, "is not a file"),
        ("bare.keras --data digits", 1, "is not compiled"),
        ("--layers absent", 1, "'absent', which the model lacks"),
        ("m.keras --data digits", 1, "10 classes, but the model has 3 outputs"),
    ],
)
def test_refusals(capsys, flags, status, message):
    save("m.keras", "categorical_crossentropy", 3)
    save("bare.keras", None)
    assert main(f"compare {flags}".split()) == status
    assert message in capsys.readouterr().err

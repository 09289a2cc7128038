"""`bwkeras train` from the outside: its output, its files and its exit status."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from bwkeras._cli.main import main
from bwkeras._cli.train import TrainingResults
from bwkeras._experiments.training import sgd
from bwkeras._experiments.training.norms import NormSpec
from tests.support.harness import BACKEND

# Columns in very different units, and labels that are not indices.
LABELS = np.array(["ant", "bee", "cow"])[np.arange(260) % 3]
FEATURES = np.random.default_rng(0).normal(size=(260, 3)) + 5 * np.eye(3)[np.arange(260) % 3]
FEATURES = FEATURES * [1e-3, 1, 1e3] + [0, 50, -2e4]

LOADED_FIRST = ("bwkeras._cli.main", "bwkeras._cli.parser")

# A Python warning would land in the user's terminal.
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train, test = slice(200), slice(200, None)
    np.savez(
        "table.npz",
        x_train=FEATURES[train],
        y_train=LABELS[train],
        x_test=FEATURES[test],
        y_test=LABELS[test],
    )


def arguments(flags):
    return f"train --data table.npz --epochs 1 --norm {flags}".split()


def results(folder="runs/table"):
    return json.loads(Path(folder, "results.json").read_text(), parse_constant=pytest.fail)


def files(folder="runs/table"):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.slow
def test_a_comparison_and_its_files(capsys, monkeypatch):
    figures, draw = [], TrainingResults.figure
    monkeypatch.setattr(TrainingResults, "figure", lambda r: figures.append(draw(r)) or figures[-1])
    assert main(arguments("BN cd-4 cholesky-4 --epochs 8 --learning-rate 0.1 --seed 3")) == 0
    captured, document = capsys.readouterr(), results()

    assert files() == ["bn.keras", "cd-4.keras", "curves.png", "results.json"]
    assert (document["format_version"], document["complete"]) == (1, True)
    assert document["settings"] == {
        "model": "mlp",
        "width": 256,
        "placement": "A",
        "sgd_momentum": 0.0,
        "norms": ["bn", "cd-4"],
        "epochs": 8,
        "batch_size": 32,
        "learning_rate": 0.1,
        "seed": 3,
        "momentum": 0.9,
        "backend": keras.backend.backend(),
    }
    assert document["versions"]["keras"] == keras.__version__
    assert captured.err == ""
    with Image.open("runs/table/curves.png") as image:
        assert image.format == "PNG"

    for index, run in enumerate(document["runs"]):
        last = run["epochs"][-1]
        logits = keras.saving.load_model(f"runs/table/{run['model']}").predict_on_batch(
            FEATURES[200:]
        )
        predicted = np.array(document["data"]["classes"])[logits.argmax(axis=1)]
        assert np.mean(predicted == LABELS[200:]) == last["test_accuracy"] > 0.9
        assert [line for line in captured.out.splitlines() if f", {run['norm']}: " in line] == [
            f"Epoch {epoch['epoch']} of 8, {run['norm']}: test {epoch['test_accuracy']:.1%}"
            for epoch in run["epochs"]
        ]
        [row] = [line for line in captured.out.splitlines() if line.startswith(run["norm"])]
        assert row.split()[2:4] == [f"{last['train_error']:.2%}", f"{last['test_accuracy']:.2%}"]
        errors = [(epoch["train_error"], 1 - epoch["test_accuracy"]) for epoch in run["epochs"]]
        for axes, curve in zip(figures[-1].axes, np.transpose(errors), strict=True):
            assert axes.get_yscale() == "log"
            assert axes.lines[index].get_ydata() == pytest.approx(np.maximum(100 * curve, 0.01))


@pytest.mark.slow
def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert main(arguments("bn --width 4")) == 0
    captured = capsys.readouterr()
    assert "6/6" in captured.err
    assert "Epoch 1 of" not in captured.out


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 20), (13, 16, 16)], ids=str)
def test_images_with_their_channels_first_are_refused(capsys, monkeypatch, shape):
    monkeypatch.setattr(sgd, "train", lambda *_, **__: pytest.fail("It trained."))
    np.savez("planes.npz", x=np.zeros((20, *shape), "uint8"), y=np.arange(20) % 2)
    assert main(["train", "--data", "planes.npz", "--model", "vgg", "--width", "1"]) == 1
    assert f"{shape}, which looks like (channels, height, width)" in capsys.readouterr().err


@pytest.mark.slow
def test_results_depend_on_the_seed_and_not_on_the_other_norms():
    for flags in ("itn bn", "bn", "bn --seed 1"):
        assert main(arguments(flags)) == 0
    second, alone, reseeded = (
        results(f"runs/{name}")["runs"][-1]["epochs"] for name in ("table", "table-2", "table-3")
    )
    assert second == alone != reseeded


@pytest.mark.slow
def test_digits_are_the_default_and_point_to_a_tuned_comparison(capsys):
    assert main(["train", "--norm", "zca-16", "--epochs", "4"]) == 0
    assert "bwkeras compare" in capsys.readouterr().out
    assert results("runs/digits")["runs"][0]["epochs"][-1]["test_accuracy"] > 0.9


@pytest.mark.slow
def test_another_model():
    flags = "--model ResNet18 --placement b --width 2 --norm cd --epochs 1 --batch-size 512"
    assert main(["train", *flags.split()]) == 0
    model = keras.saving.load_model("runs/digits/cd.keras")
    widths = [x.output.shape[-1] for x in model.layers if type(x).__name__ == "BatchWhitening"]
    assert (widths, results("runs/digits")["settings"]["learning_rate"]) == ([2, 16], 0.1)


@pytest.mark.slow
def test_a_diverged_norm_is_reported_and_the_next_goes_on(capsys, monkeypatch):
    # At this rate the network blows up unless it is normalized, so take one norm's layers away.
    layer = NormSpec.layer
    monkeypatch.setattr(
        NormSpec,
        "layer",
        lambda norm, **_: layer(norm) if norm.method == "bn" else keras.layers.Identity(),
    )
    Path("out").mkdir()
    Path("out/pca.keras").write_text("from an earlier run")
    assert main(arguments("pca bn --learning-rate 1e4 --out out --overwrite")) == 0
    diverged, finished = results("out")["runs"]
    assert (diverged["status"], diverged["diverged_in_epoch"]) == ("diverged", 1)
    assert (diverged["model"], finished["status"]) == (None, "finished")
    assert files("out") == ["bn.keras", "curves.png", "results.json"]
    output = capsys.readouterr().out
    assert "diverged in epoch 1" in output
    assert "pca whitens 256 features from 32 samples" in output


@pytest.mark.slow
def test_when_every_norm_diverges_the_command_fails(capsys):
    assert main(arguments("bn zca-4 --learning-rate 1e30")) == 1
    assert capsys.readouterr().err.endswith("every norm diverged: try a lower --learning-rate\n")
    assert [run["status"] for run in results()["runs"]] == ["diverged", "diverged"]


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_norms(capsys, monkeypatch):
    train = sgd.train

    def interrupt_zca(model, data, settings, label):
        if label == "zca":
            signal.default_int_handler(signal.SIGINT, None)
        return train(model, data, settings, label)

    monkeypatch.setattr(sgd, "train", interrupt_zca)
    assert main(arguments("bn zca")) == 130
    assert files() == ["bn.keras", "curves.png", "results.json"]
    assert (results()["complete"], len(results()["runs"])) == (False, 1)
    assert "Results are in" in capsys.readouterr().out


@pytest.mark.slow
def test_a_failed_write_leaves_the_earlier_file(capsys, monkeypatch):
    def fill_the_disk(path, text, encoding):
        path.write_bytes(text[:10].encode())
        raise OSError(28, "No space left on device")

    Path("out").mkdir()
    Path("out/results.json").write_text("[1]")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert main(arguments("bn --out out --overwrite")) == 1
    assert capsys.readouterr().err.endswith("results.json: No space left on device\n")
    assert (results("out"), files("out")) == ([1], ["bn.keras", "results.json"])


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("svd-16", 2, "'svd-16' is not METHOD or METHOD-GROUPSIZE"),
        ("zca16", 2, "as in zca-16"),
        ("zca-0", 2, "group size must be a positive integer"),
        ("zca-", 2, "group size must be a positive integer"),
        ("bn-16", 2, "bn has no groups"),
        ("bn --epochs 0", 2, "--epochs: must be at least 1"),
        ("bn --epochs many", 2, "--epochs: invalid integer value: 'many'"),
        ("bn --batch-size 1", 2, "--batch-size: must be at least 2"),
        ("bn --seed -1", 2, "--seed: must be at least 0"),
        ("bn --learning-rate nan", 2, "--learning-rate: must be a positive number"),
        ("bn --learning-rate fast", 2, "--learning-rate: must be a positive number"),
        ("bn --fast", 2, "unrecognized arguments: --fast"),
        ("bn --batch-size 201", 1, "more than the 200 training samples"),
        ("bn --model vgg", 1, "this model needs images"),
        ("bn --placement B", 1, "applies only to --model resnet18"),
        ("bn --data absent.npz", 1, "'absent.npz' is not an existing path"),
        ("bn --out table.npz", 1, "cannot write to the folder table.npz"),
        ("bn --out table.npz/below", 1, "cannot write to the folder"),
        ("bn --out earlier", 1, "bn.keras exists: choose another --out, or pass --overwrite"),
        ("zca --out earlier --overwrite", 1, "zca.keras: it is a folder"),
    ],
)
def test_mistakes_get_one_line_before_any_work(flags, status, message, capsys):
    Path("earlier/zca.keras").mkdir(parents=True)
    Path("earlier/bn.keras").write_text("keep")
    assert main(arguments(flags)) == status
    captured = capsys.readouterr()
    [line] = captured.err.splitlines()
    assert line.startswith("bwkeras: error: ")
    assert message in line
    assert (captured.out, files(".")) == ("", ["earlier", "table.npz"])
    assert Path("earlier/bn.keras").read_text() == "keep"


def test_no_command(capsys):
    assert main([]) == 2
    assert "required: COMMAND (see 'bwkeras --help')" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("sklearn", "scikit-learn"),
        ("matplotlib", "matplotlib"),
        ("PIL", "pillow"),
        ("tqdm", "tqdm"),
    ],
)
def test_a_missing_package_is_named(module, package, capsys, monkeypatch):
    for name in list(sys.modules):
        if name.partition(".")[0] == module:
            monkeypatch.setitem(sys.modules, name, None)
        elif (
            name.startswith(("bwkeras._experiments.", "bwkeras._cli.")) and name not in LOADED_FIRST
        ):
            parent, _, child = name.rpartition(".")
            if parent in ("bwkeras._experiments", "bwkeras._cli"):
                monkeypatch.delattr(sys.modules[parent], child)
            monkeypatch.delitem(sys.modules, name)
    assert main(["train"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert f"{package} is missing" in line
    assert 'pip install ".[experiments]"' in line


def run_module(flags, backend):
    environment = os.environ | {
        "KERAS_BACKEND": backend,
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    # Importing TensorFlow in this process has set it, and a user's shell would not.
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    command = [sys.executable, "-m", "bwkeras", *arguments(flags)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("backend", sorted({"tensorflow", "jax", "torch"} - {BACKEND}))
@pytest.mark.slow
def test_other_backends(backend):
    process = run_module("zca-4 --epochs 8 --learning-rate 0.1 --width 16", backend)
    assert process.returncode == 0, process.stderr
    assert results()["settings"]["backend"] == backend
    assert results()["runs"][0]["epochs"][-1]["test_accuracy"] > 0.9


@pytest.mark.slow
def test_tensorflow_adds_nothing_to_an_error():
    process = run_module("bn --data absent", "tensorflow")
    assert process.returncode == 1
    assert len(process.stderr.splitlines()) == 1, process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_column_far_from_zero_is_not_rounded_away(dtype, rng, capsys):
    y = np.arange(400) % 2
    x = np.column_stack([1.7e9 + 14 * y + rng.uniform(-10, 0, 400), rng.normal(size=400)]).astype(
        dtype
    )
    np.savez("table.npz", x=x, y=y)
    assert main(arguments("bn --epochs 6 --width 16 --learning-rate 0.3")) == 0
    assert results()["runs"][0]["epochs"][-1]["test_accuracy"] > 0.97
    assert "Note: column(s) 0 lie too far from 0" in capsys.readouterr().out
    model = keras.saving.load_model("runs/table/bn.keras")
    assert (
        np.mean(model.predict_on_batch(x - results()["data"]["input_shift"]).argmax(1) == y) > 0.97
    )


@pytest.mark.slow
def test_names_that_the_terminal_cannot_show(monkeypatch):
    folder = Path(os.fsdecode(b"caf\xe9"))
    for shade, name in enumerate(("\u732b", os.fsdecode(b"\xe9meu"))):
        (folder / name).mkdir(parents=True)
        for number in range(5):
            Image.new("L", (2, 2), 99 * shade + number).save(folder / name / f"{number}.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252"))
    assert main(["reproduce", "--list"]) == 0
    assert (
        main(["train", "--data", str(folder), *["--norm", "bn", "--epochs", "1", "--out", "out"]])
        == 0
    )
    assert results("out")["data"]["classes"] == ["\\xe9meu", "\u732b"]
    assert b"\\u732b" in printed.getvalue()


@pytest.mark.parametrize(
    "flags", ["--help", "train --help", "reproduce --help", "train --norm zca-0"]
)
def test_help_and_bad_flags_load_no_framework(flags):
    command = [sys.executable, "-X", "importtime", "-m", "bwkeras", *flags.split()]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "usage: bwkeras" in process.stdout or "bwkeras: error" in process.stderr
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "bwkeras" in loaded
    assert not loaded & {"keras", "tensorflow", "jax", "torch", "sklearn", "matplotlib"}

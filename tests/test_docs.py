"""The manual: its examples run as written, its links lead somewhere, and it covers every name."""

import argparse
import importlib
import inspect
import re
import runpy
import shlex
import shutil
import sys
from importlib import metadata
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import pytest
from PIL import Image

from bwkeras._cli import parser
from bwkeras._cli.main import main
from bwkeras._experiments.recipes import RECIPES

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EVIDENCE = [page for page in PAGES if page.parent.name == "evidence"]
SHORTER = {"train": "--epochs 1", "compare": "--epochs 1 --rate-factors 1"}
MODULES = [
    name for page in PAGES for name in re.findall(r"automodule:: (\S+)", page.read_text("utf-8"))
]


def examples(page, language="python"):
    pattern = rf"^```{language}\n(.*?)^```"
    return re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def commands(page, program):
    """The arguments of each shell line that calls ``program``, after any variables."""
    lines = (
        line for block in examples(page, "sh") for line in block.replace("\\\n", "").splitlines()
    )
    found = (re.fullmatch(rf"(?:\w+=\S+ )*{program}(.*)", line) for line in lines)
    return [shlex.split(match[1], comments=True) for match in found if match]


def targets(page):
    return re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    names = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), names)
    plt.close("all")
    if page.parent.name == "tutorials":
        shown = {Path(target).name for target in targets(page) if target.endswith(".png")}
        assert {path.name for path in tmp_path.glob("*.png")} == shown != set()
        for name in shown if request.config.getoption("redraw") else ():
            shutil.copy(name, ROOT / "docs/images")


@pytest.fixture
def users_files(tmp_path, monkeypatch, rng):
    """The folder of photographs and the compiled classifier that the commands speak of."""
    monkeypatch.chdir(tmp_path)
    for name in ("cat", "dog"):
        Path("photos", name).mkdir(parents=True)
        for index, pixels in enumerate(rng.integers(256, size=(200, 2, 2, 3), dtype="uint8")):
            Image.fromarray(pixels).save(f"photos/{name}/{index}.png")
    stack = [keras.layers.Flatten(), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((2, 2, 3)), *stack, keras.layers.Softmax()])
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save("model.keras")


@pytest.mark.usefixtures("users_files")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in EVIDENCE and commands(page, "bwkeras")],
    ids=lambda page: page.name,
)
def test_commands_run(page):
    for arguments in commands(page, "bwkeras"):
        assert main([*arguments, *SHORTER.get(arguments[0], "").split()]) == 0, arguments


@pytest.mark.parametrize("page", EVIDENCE, ids=lambda page: page.name)
def test_the_commands_behind_the_evidence_are_understood(page, monkeypatch):
    """They take up to an hour each, so they stop once their arguments are read."""
    recipes, benchmarks = commands(page, "bwkeras"), commands(page, "python -m")
    assert recipes or benchmarks
    for arguments in recipes:
        assert set(parser.build().parse_args(arguments).recipes) <= set(RECIPES)

    def parse_and_stop(self, parse=argparse.ArgumentParser.parse_args):
        parse(self)
        raise SystemExit("understood")

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    for module, *arguments in benchmarks:
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        with pytest.raises(SystemExit, match="understood"):
            runpy.run_module(module, run_name="__main__")


def test_the_extras_are_those_that_the_manual_names():
    extras = set(metadata.metadata("batch-whitening").get_all("Provides-Extra"))
    table = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/installing.md").read_text("utf-8"), re.M)
    assert set(re.findall("`(.*?)`", " ".join(table))) == extras
    lists = [x for page in PAGES for x in re.findall(r'"\.\[(.*?)\]"', page.read_text("utf-8"))]
    assert set(",".join(lists).split(",")) <= extras


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert [target for target in targets(page) if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", MODULES)
def test_every_public_name_has_an_example(name):
    module = importlib.import_module(name)
    for value in (getattr(module, each) for each in module.__all__):
        if inspect.ismodule(value):  # The reference has a page, which shows all of its code.
            assert value.__name__ in (*MODULES, "bwref.reference"), value
        else:
            assert ">>>" in value.__doc__, value

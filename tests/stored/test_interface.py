"""Programs written against a release keep working: their names, arguments and flags remain."""

import json

import keras
import pytest

import bwref
from bwkeras._cli import parser
from tests.stored import interface
from tests.support.oracle import DATA
from tests.support.versions import HAS_FLAX

RELEASED = json.loads((DATA / "interface-1.json").read_bytes())
ADDED = {
    f"bwkeras.layers.{layer}.{verb}_own_variables"
    for layer in ("BatchWhitening", "Whitening")
    for verb in ("save", "load")
} | {
    "bwkeras.compare",
    "bwkeras.Report.apply",
    "bwkeras.Report.max_noise",
    *(f"bwref.{name}" for name in ("instance_whiten", "group_whiten", "transfer", "losses")),
    "bwref.losses.whitening_mse",
    *(
        f"{package}.{kind}Whitening{member}"
        for kind in ("Instance", "Group", "Switchable")
        for package, call in (("bwkeras.layers", ".call"), ("bwref.torch", ".forward"))
        for member in ("", ".__init__", call)
    ),
    *(f"bwkeras.layers.{kind}Whitening.get_config" for kind in ("Group", "Switchable")),
    "bwkeras.layers.SwitchableWhitening.build",
    "bwref.torch.SwitchableWhitening.reset_parameters",
    "bwref.kernels",
    *(f"bwref.Kernels{member}" for member in ("", ".name", ".reason", ".__new__")),
    *(f"bwref.torch.{name}" for name in ("convert", "recalibrate", "freeze")),
    *(f"bwref.torch.BatchWhitening{member}" for member in ("", ".__init__", ".forward")),
    *(f"bwref.torch.BatchWhitening.reset_{what}" for what in ("parameters", "running_stats")),
    *(f"bwref.torch.BatchWhitening.{method}" for method in ("named_modules", "extra_repr")),
    *(f"bwref.flax.BatchWhitening{member}" for member in ("", ".__init__", ".__call__")),
    "bwref.flax.BatchWhitening.set_view",
    *(f"bwkeras.Comparison{member}" for member in ("", ".__init__", ".plot", ".save", ".to_json")),
    *(f"bwkeras.Comparison.{field}" for field in ("model", "metric", "rises", "best", "target")),
    *(
        f"bwkeras.Comparison.{field}"
        for field in ("winner", "advice", "notes", "runs", "interrupted")
    ),
}
"""Public names that no release has yet. Each is a promise, so list it here on purpose."""


def accepts(new, old):
    """Whether every call that fits the parameters ``old`` means the same under ``new``."""
    if old is None or new is None:
        return old is new

    def positional(parameters):
        return [each for each in parameters if each[1].startswith("POSITIONAL")]

    added = [each for each in new if each not in old]
    return (
        all(each in new for each in old)
        and positional(new)[: len(positional(old))] == positional(old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a, c=2, b=1: None, False),
        (lambda a, b=2: None, False),
        (lambda a, *, b=1: None, False),
        (lambda x, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_what_counts_as_a_break(new, fits):
    assert accepts(interface.parameters(new), interface.parameters(lambda a, b=1: None)) == fits


def test_names_and_signatures():
    names = interface.names()
    added = {name for name in ADDED if HAS_FLAX or not name.startswith("bwref.flax.")}
    assert set(names) == set(RELEASED["names"]) | added
    assert [name for name, old in RELEASED["names"].items() if not accepts(names[name], old)] == []


def test_registered_classes():
    assert set(RELEASED["registered"]) <= set(keras.saving.get_custom_objects())


def test_flags():
    flags = interface.flags(parser.build())
    assert {flag: flags.get(flag) for flag in RELEASED["flags"]} == RELEASED["flags"]


def test_bwref_exports_nothing_by_accident():
    # A submodule becomes an attribute once anything has imported it.
    public = {name for name in vars(bwref) if name[0] != "_"} - {
        "sklearn",
        "torch",
        "flax",
        "internal",
    }
    assert public == set(bwref.__all__)

"""The public interface as plain data: names, signatures, registered classes and flags."""

import argparse
import dataclasses
import importlib
import inspect

from tests.support.versions import HAS_FLAX

MODULES = (
    *("bwref", "bwref.sklearn", "bwkeras", "bwkeras.layers", "bwkeras.models"),
    *("bwkeras.scores", "bwkeras.callbacks", "bwref.torch", "bwref.losses"),
    *["bwref.flax"] * HAS_FLAX,
)


def parameters(function):
    """Each as [name, kind, default]. A function as a default is told by its presence alone."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return "a function" if inspect.isfunction(value) else repr(value)

    listed = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in listed]


def members(kind):
    """What this project's part of a class defines: a signature for a method, or else None."""
    found = dict.fromkeys(getattr(kind, "_fields", ()))
    if dataclasses.is_dataclass(kind):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    for name, value in vars(kind).items():
        if name.startswith("_") and name not in ("__init__", "__call__"):
            continue
        if inspect.isfunction(value) or isinstance(value, classmethod):
            found[name] = parameters(getattr(kind, name))
        elif isinstance(value, property):
            found[name] = None
    if hasattr(kind, "_fields"):
        found["__new__"] = parameters(kind)
    return found


def names():
    """Every public name by its full path, with its signature if it has one."""
    found = {}
    for path in MODULES:
        module = importlib.import_module(path)
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{path}.{name}"] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                found |= {f"{path}.{name}.{key}": each for key, each in members(value).items()}
    return found


def flags(parser):
    """Each command's arguments, as [how many values, default, choices, whether required]."""

    def required(x):
        # Any number of values may be given, but older versions of argparse call that required.
        return x.required or (x.nargs == "*" and not x.option_strings)

    [commands] = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    return {
        f"{command} {flag}": [x.nargs, repr(x.default), x.choices and list(x.choices), required(x)]
        for command, own in commands.choices.items()
        for x in own._actions
        for flag in x.option_strings or [x.dest]
    }

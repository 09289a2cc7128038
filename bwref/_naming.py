"""Lasting module names for public classes and functions, whose own files may move."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def published_as(module: str) -> Callable[[Class], Class]:
    """Make ``module`` a second name of the class's own module, and the one that the class goes by.

    A pickle names a class by its module, so once released, ``module`` must never change. It must
    lie directly in a public package whose import defines the class. The package itself would not
    do, since `inspect.getsource` looks for a class in the file of its module.
    """

    def publish(cls: Class) -> Class:
        first_line = vars(cls).get("__firstlineno__")  # Setting `__module__` deletes it.
        sys.modules[module] = sys.modules[cls.__module__]
        cls.__module__ = module
        if first_line:
            cls.__firstlineno__ = first_line  # type: ignore[attr-defined]
        return cls

    return publish


def publish_functions(package: dict[str, Any]) -> None:
    """Make the public functions among a package's globals go by its name, in pickles too."""
    for name in package["__all__"]:
        if inspect.isfunction(package[name]):
            package[name].__module__ = package["__name__"]

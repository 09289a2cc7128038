"""Arrays for the trial of a user's method, which offer only what every library's arrays do.

NumPy's own would let ``.mT`` or ``.sum()`` pass the trial, to fail later on TensorFlow.
"""

import numbers
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul", "and", "or")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _not_everywhere(what: str) -> ValueError:
    return ValueError(
        f"A method cannot use {what}, which does not work on every library. Use operators, "
        "indexing, `.shape`, `.dtype` and the functions of `xp` that the manual lists."
    )


class TrialArray:
    """A NumPy array with only its operators, slicing, ``shape``, ``ndim`` and ``dtype``."""

    __array_ufunc__ = None  # So that a NumPy scalar leaves an operator to this class.

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise _not_everywhere(f"`.{name}`")

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise _not_everywhere("NumPy's functions")

    def __bool__(self) -> bool:
        raise _not_everywhere("a condition on values, other than `xp.where`")

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(x is None or x is ... or isinstance(x, numbers.Integral | slice) for x in parts):
            raise _not_everywhere("an array or a list as an index")
        if any(isinstance(x, slice) and (x.step or 1) < 0 for x in parts):
            raise _not_everywhere("a slice with a negative step")
        return TrialArray(self._array[key])

    def __pos__(self) -> Any:
        raise _not_everywhere("a unary `+`")

    def __setitem__(self, key: Any, value: Any) -> None:
        raise _not_everywhere("assignment to entries")


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> TrialArray:
        if any(isinstance(x, np.ndarray) for x in operands):
            raise _not_everywhere("a NumPy array of its own")
        if len({x.dtype for x in operands if isinstance(x, TrialArray)}) > 1:
            raise _not_everywhere("arithmetic on a comparison's result, in place of `xp.where`")
        return TrialArray(function(*map(_unwrapped, operands[:: -1 if reflected else 1])))

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS, "neg", "abs", "invert"):
    setattr(TrialArray, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC:
    setattr(
        TrialArray, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True)
    )


def on_trial_arrays(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's ``function(xp, *matrices)`` for NumPy arrays, which it sees as `TrialArray`."""
    return lambda xp, *matrices: _unwrapped(function(_wrapped(xp), *map(_wrapped, matrices)))


def _wrapped(value: Any) -> Any:
    """An array as a `TrialArray`, and a function or a namespace as one that works on those."""
    if isinstance(value, np.ndarray | np.generic):
        return TrialArray(value)
    if isinstance(value, tuple):
        return tuple(map(_wrapped, value))
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace(**{name: _wrapped(each) for name, each in vars(value).items()})
    return lambda *args, **kwargs: _wrapped(value(*map(_unwrapped, args), **kwargs))


def _unwrapped(value: Any) -> Any:
    return value._array if isinstance(value, TrialArray) else value

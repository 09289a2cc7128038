"""Users' arrays on their way into the core and back."""

import numbers
import sys
from typing import Any, NamedTuple

import array_api_compat
import numpy as np

from bwref._arrays.namespaces import Array, Namespace, is_tensorflow_tensor, namespace_of
from bwref._arrays.slices import slices


class Input(NamedTuple):
    """An argument in at least float32, and the dtype that results are returned in."""

    xp: Namespace
    array: Array
    dtype: Any

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the values as they were given."""
        if _is_numpy_bfloat16(self.dtype):
            return 2.0**-7
        return float(self.xp.finfo(self.dtype).eps)

    def result(self, y: Array) -> Array:
        return self.xp.cast(y, self.dtype)

    def adopt(self, name: str, value: Any) -> Array:
        """Another argument in this one's library, device and working dtype."""
        own, other, _ = read(name, value)
        if type(own) is not type(self.xp) and own.recorded_by(other) == "autograd":
            raise TypeError(
                f"`{name}` would lose its gradient, since the input is an array of another "
                "library. Convert the input."
            )
        if type(own) is not type(self.xp) or array_api_compat.is_numpy_array(other):
            other = self.xp.array_like(other, self.array)
        return self.xp.cast(other, self.array.dtype)

    def companion(self, name: str, value: Any, shape: tuple[int | None, ...]) -> Array:
        """`adopt` an argument that must have this shape. A graph may not know every length."""
        other = self.adopt(name, value)
        lengths = zip(other.shape, shape, strict=False)
        if len(other.shape) != len(shape) or any(None not in x and x[0] != x[1] for x in lengths):
            raise ValueError(
                f"`{name}` must have shape {shape} to fit the input. "
                f"Received: {name}.shape={tuple(other.shape)}"
            )
        return other


def refuse_unsupported(name: str, value: Any) -> None:
    """Refuse what NumPy would convert wrongly without a word."""
    if hasattr(type(value), "toarray"):
        raise TypeError(
            f"`{name}` is sparse, but centring makes it dense: pass it, or its slices, `.toarray()`"
        )
    if hasattr(type(value), "flat_values") or hasattr(type(value), "dense_shape"):
        raise TypeError(f"`{name}` must be a dense tensor. Received: {type(value).__name__}")
    if _has_masked_entries(value):
        raise ValueError(f"`{name}` has masked entries: fill them, or drop their samples")


def _has_masked_entries(value: Any) -> bool:
    if isinstance(value, list | tuple):
        # By type first, since a list may hold millions of numbers.
        kinds = set(map(type, value))
        nests = any(issubclass(kind, list | tuple | np.ma.MaskedArray) for kind in kinds)
        return nests and any(map(_has_masked_entries, value))
    return isinstance(value, np.ma.MaskedArray) and bool(np.ma.is_masked(value))


def is_foreign(value: Any) -> bool:
    """Whether this is an array of another library than NumPy."""
    is_array = array_api_compat.is_array_api_obj(value) or is_tensorflow_tensor(value)
    return is_array and not isinstance(value, np.ndarray)


def as_array(name: str, value: Any) -> Any:
    """An array as it is. Anything else, and NumPy's subclasses such as `matrix`, as NumPy's own."""
    refuse_unsupported(name, value)
    if is_tensorflow_tensor(value):
        return sys.modules["tensorflow"].convert_to_tensor(value)  # It may be a variable.
    if is_foreign(value):
        return value
    if isinstance(value, list | tuple) and value and is_tensorflow_tensor(value[0]):
        return sys.modules["tensorflow"].stack(value)
    array = np.asarray(value)
    # A DataFrame with columns of several types gives objects.
    if array.dtype == object and all(isinstance(x, numbers.Real | np.bool_) for x in array.flat):
        return array.astype(np.float64)
    return array


def read(name: str, value: Any) -> Input:
    """Lists become NumPy arrays, and integers their library's default floating point."""
    x = as_array(name, value)
    xp = namespace_of(x)
    if _is_numpy_bfloat16(x.dtype):
        return Input(xp, x.astype(np.float32), x.dtype)
    if xp.isdtype(x.dtype, ("integral", "bool")):
        x = xp.astype(x, xp.default_float())
    elif not xp.isdtype(x.dtype, "real floating"):
        raise ValueError(
            f"`{name}` must hold real numbers: floating point, integer or boolean. "
            f"Received: {name}.dtype={x.dtype}"
        )
    working = xp.float32 if xp.finfo(x.dtype).bits < 32 else x.dtype
    return Input(xp, xp.cast(x, working), x.dtype)


def _is_numpy_bfloat16(dtype: Any) -> bool:
    """What `predict` returns under mixed precision. NumPy's own functions do not know it."""
    return isinstance(dtype, np.dtype) and dtype.name == "bfloat16"


def with_exact_integers(x: Array) -> Array:
    """Long integers, such as timestamps, in float64 where float32 is a library's default."""
    xp = namespace_of(x)
    is_long = str(getattr(x.dtype, "name", x.dtype)).endswith(("int32", "int64"))
    return xp.widen(x) if is_long and not isinstance(x, np.ndarray) else x


def read_together(**values: Any) -> tuple[Namespace, list[Array]]:
    """Finite numbers, lists and arrays, all in the library and dtype of the first real array."""
    inputs = {name: read(name, value) for name, value in values.items()}

    def precedence(name: str) -> tuple[bool, bool]:
        is_plain = isinstance(values[name], numbers.Real | list | tuple)
        return array_api_compat.is_numpy_array(inputs[name].array), is_plain

    lead = inputs[min(values, key=precedence)]
    arrays = [lead.companion(name, x.array, tuple(x.array.shape)) for name, x in inputs.items()]
    for name, array in zip(values, arrays, strict=True):
        require_finite(name, array)
    return lead.xp, arrays


def require_finite(name: str, x: Array, first_row: int = 0) -> None:
    """Refuse NaN and infinity, wherever the values can be read.

    If ``x`` is a slice of the array called ``name``, ``first_row`` is where it starts.
    """
    xp = namespace_of(x)
    if not xp.is_concrete(x):
        return
    x = x if len(x.shape) else x[None]
    for index in slices(tuple(x.shape)):
        finite = xp.isfinite(read(name, x[index]).array)
        if not bool(xp.all(finite)):
            row = first_row + index[0].start + int(xp.nonzero(~finite)[0][0])
            where = f", first in {name}[{row}]" if x.shape[0] > 1 or first_row else ""
            raise ValueError(f"`{name}` must be finite, but holds NaN or infinity{where}")


def require_values(function: str, x: Array) -> None:
    """Refuse a traced array for a ``function`` that returns Python numbers."""
    if not namespace_of(x).is_concrete(x):
        raise TypeError(
            f"`{function}` returns Python numbers, so it cannot run under `jit` or `grad`, or in "
            "a `tf.function`"
        )


def refuse_unfittable(name: str, value: Any) -> None:
    """Refuse what NumPy would convert wrongly, or load whole without a word."""
    refuse_unsupported(name, value)
    if hasattr(type(value), "__dask_graph__") and not array_api_compat.is_dask_array(value):
        raise TypeError(
            f"Of Dask's collections, `{name}` must be an array, as from `.to_dask_array()`. "
            f"Received: {type(value).__name__}"
        )


def sliceable(name: str, value: Any) -> Any:
    """``value`` as an array, unless it can be read in slices, as HDF5 and Zarr arrays can."""
    refuse_unfittable(name, value)
    stored = all(hasattr(value, member) for member in ("shape", "dtype", "__getitem__"))
    return value if stored and not isinstance(value, np.ndarray) else as_array(name, value)

"""Users' arrays on their way into the kernels and back."""

from typing import Any, NamedTuple

import array_api_compat
import numpy as np

from bwref._namespaces import Array, Namespace, namespace_of


class Input(NamedTuple):
    """An argument in at least float32, and the dtype that results are returned in."""

    xp: Namespace
    array: Array
    dtype: Any

    def result(self, y: Array) -> Array:
        return self.xp.cast(y, self.dtype)

    def companion(self, name: str, value: Any, shape: tuple[int, ...]) -> Array:
        """Another argument, of a known shape, in this one's library, device and working dtype."""
        if type(namespace_of(other := read(name, value).array)) is not type(self.xp) or (
            array_api_compat.is_numpy_array(other)
        ):
            other = self.xp.scalar(other, self.array)
        if tuple(other.shape) != shape:
            raise ValueError(
                f"`{name}` must have shape {shape} to fit the input. "
                f"Received: {name}.shape={tuple(other.shape)}"
            )
        return self.xp.cast(other, self.array.dtype)


def read(name: str, value: Any) -> Input:
    """Lists become NumPy arrays, and integers their library's default floating point."""
    x = value if array_api_compat.is_array_api_obj(value) else np.asarray(value)
    xp = namespace_of(x)
    if xp.isdtype(x.dtype, ("integral", "bool")):
        x = xp.astype(x, xp.asarray(0.0).dtype)
    elif not xp.isdtype(x.dtype, "real floating"):
        raise ValueError(
            f"`{name}` must hold real numbers: floating point, integer or boolean. "
            f"Received: {name}.dtype={x.dtype}"
        )
    working = xp.float32 if xp.finfo(x.dtype).bits < 32 else x.dtype
    return Input(xp, xp.cast(x, working), x.dtype)

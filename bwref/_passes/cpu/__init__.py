"""The passes in C++, for a CPU: each centres a tile of samples in the cache, and uses it there.

``native`` holds the code, and there is a file for calling it from each array library.
"""

import importlib
from typing import Any

import array_api_compat

from bwref._arrays.namespaces import Array, Namespace, is_tensorflow_tensor
from bwref._passes.cpu import library
from bwref._passes.fused import Runner
from bwref._passes.protocol import Unavailable

_LIBRARIES = {
    "numpy": array_api_compat.is_numpy_array,
    "torch": array_api_compat.is_torch_array,
    "jax": array_api_compat.is_jax_array,
    "tensorflow": is_tensorflow_tensor,
}


def runner(
    xp: Namespace, x: Array, dtype: Any, width: int, wanted: str, *, forced: bool
) -> Runner | str:
    """The C++ kernels for arrays like ``x``, or the reason why they cannot or should not run.

    ``wanted`` names an instruction set, or is empty for the best one. ``forced`` takes the kernels
    even where the library's own products are as fast.
    """
    owner = next((name for name, owns in _LIBRARIES.items() if owns(x)), None)
    if owner is None:
        return "the fused passes take arrays of NumPy, TensorFlow, PyTorch and JAX"
    if dtype != xp.float32:
        return "the fused passes take float32"
    sets = library.instruction_sets()
    if isinstance(sets, Unavailable):
        return sets
    if wanted and wanted not in sets:
        return Unavailable(f"this machine has the instruction sets {', '.join(sets)}")
    glue, wanted = importlib.import_module(f"{__name__}.on_{owner}"), wanted or sets[0]
    obstacle: str | None = glue.obstacle(x, wanted)
    if not (obstacle or forced or 1 < width <= glue.MAX_BLOCK):
        return f"the library's own operations are as fast on matrices {width} wide"
    found: Runner | str = obstacle or glue.Runner(f"cpu-{wanted}", wanted)
    return found

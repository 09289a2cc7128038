"""An `.npz` file of inputs and labels."""

import tokenize
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from bwkeras._experiments import UserError
from bwkeras._experiments.datasets.dataset import Examples, RawData, check_bytes

# In order of preference. The first pair of each is for training.
_KEYS = (("x_train", "y_train", "x_test", "y_test"), ("x", "y"), ("x_train", "y_train"))


def read(path: Path) -> RawData:
    """Read `x_train`, `y_train`, `x_test` and `y_test`, or `x` and `y`, in any letter case."""
    try:
        # Not `np.load`, which takes a damaged archive for a pickle and says so.
        with path.open("rb") as file, NpzFile(file) as archive:
            sizes = {x.filename.removesuffix(".npy"): x.file_size for x in ZipFile(file).infolist()}
            names = _choose(sizes)
            check_bytes(sum(sizes[name] for name in names), "the arrays")
            arrays = [_read_array(archive, name) for name in names]
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"truncated, damaged or not written by numpy.savez ({error})") from error
    except RuntimeError as error:  # Deflate64, or a password
        raise UserError(f"cannot unpack it ({error}); save it again with numpy.savez") from error
    unused = ", ".join(name for name in sizes if name not in names)
    return RawData(
        Examples(*arrays[:2]),
        Examples(*arrays[2:]) if arrays[2:] else None,
        notes=(f"these arrays are not used: {unused}",) if unused else (),
    )


def _choose(names: Collection[str]) -> list[str]:
    """The names of the arrays to read."""
    found = {name.lower() for name in names}
    # Half a test set is a mistake, which a split of the training set would hide.
    for keys in _KEYS[:1] if "x_test" in found or "y_test" in found else _KEYS:
        if set(keys) <= set(found):
            return [_spelling(key, names) for key in keys]
    raise UserError(
        "expected the arrays x_train, y_train, x_test and y_test, or x and y; "
        f"found {', '.join(names) or 'none'}"
    )


def _spelling(key: str, names: Collection[str]) -> str:
    """The name that is `key` in some letter case. Of `Y` and `y`, it is the one in lower case."""
    matches = [key] if key in names else [name for name in names if name.lower() == key]
    if len(matches) > 1:
        raise UserError(f"{', '.join(matches)} could each be {key}: keep one")
    return matches[0]


def _read_array(archive: NpzFile, name: str) -> NDArray[Any]:
    try:
        return np.asarray(archive[name])
    except (ValueError, MemoryError, OverflowError, tokenize.TokenError) as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{name} holds Python objects, which are never unpickled; "
                "save it with .astype(float) or .astype(str)"
            ) from error
        raise UserError(f"cannot read the array {name}: {error}") from error

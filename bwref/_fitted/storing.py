"""The format version of stored transforms, and a transform's state as an ``.npz`` file."""

import io
import json
import os
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.checks import MAX_ENTRIES, check_count, check_number, refuse
from bwref._files import replacing
from bwref._fitted import maps
from bwref._fitted.axes import Layout
from bwref._fitted.options import Options

FORMAT = 2
"""The version of what is pickled or saved. Every release must read all earlier ones.

A pickle names no private module. Format 2 added the option ``center``.
"""

_MAX_TEXT = 2**16
"""Bytes for the header, or for what NumPy writes in front of an array."""

_MAX_ARRAY = 8 * MAX_ENTRIES + _MAX_TEXT
_MAX_AXES = 64  # as in NumPy
_KIND = "bwref.WhiteningTransform"


def check_format(kind: str, version: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"This {kind} is damaged: its format is {version!r}")
    if version > FORMAT:
        raise ValueError(
            f"This {kind} was stored in format {version}, but this release reads formats up to "
            f"{FORMAT}. Upgrade batch-whitening."
        )


def write(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """Save what `WhiteningTransform.__getstate__` gives. The file changes at once or not at all."""
    solution, (feature_shape, trailing_axes) = state["solution"], state["layout"]
    header = {
        "kind": _KIND,
        **{name: state[name] for name in ("format", "options", "count")},
        **{name: solution[name] for name in ("rank", "shrinkage")},
        "feature_shape": feature_shape,
        "trailing_axes": trailing_axes,
    }
    arrays = {name: solution[name] for name in ("mean", "variances")}
    for direction in ("whitening", "coloring"):
        parts = maps.from_arrays(solution[direction])._asdict()
        arrays |= {f"{direction}_{name}": part for name, part in parts.items()}
    if max(array.size for array in arrays.values()) > MAX_ENTRIES:
        raise ValueError(f"A file holds matrices of at most {MAX_ENTRIES:,} entries")

    if Path(path).exists() and not Path(path).is_file():
        raise refuse("path", path, "a new or an ordinary file")
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, header=json.dumps(header), **arrays)
        file.flush()
        os.fsync(file.fileno())


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The state that `write` saved, after checking all of it."""
    with Path(path).open("rb") as file:
        try:
            return _read_state(file)
        except ValueError as error:
            raise ValueError(f"Cannot load {path}: {error}") from error
        except Exception as error:  # The readers of zip, NumPy and JSON raise many kinds.
            raise ValueError(f"Cannot load {path}: it is damaged ({error!r})") from error


def _read_state(file: BinaryIO) -> dict[str, Any]:
    if not zipfile.is_zipfile(file):
        raise ValueError("it is no .npz file, or it was cut short")
    with zipfile.ZipFile(file) as archive:
        header = _read_header(archive)
        options, layout = Options(**header["options"]), _layout(header)
        features = layout.features
        mean = _read_numbers(archive, "mean", (features,))
        variances = _read_numbers(archive, "variances", (None,))
        outputs = len(variances) if options.rotates else features
        solution = {
            "mean": mean,
            "whitening": _read_map(archive, "whitening", features, outputs),
            "coloring": _read_map(archive, "coloring", outputs, features),
            "rank": check_count("rank", header["rank"], 0, (outputs, str(outputs))),
            "variances": variances,
            "shrinkage": check_number("shrinkage", header["shrinkage"], "from 0 to 1", 1),
        }
    return {
        "format": header["format"],
        "options": asdict(options),
        "layout": tuple(layout),
        "count": check_count("count", header["count"], 1),
        "solution": solution,
    }


def _read_header(archive: zipfile.ZipFile) -> dict[str, Any]:
    has_header = "header.npy" in archive.namelist()
    text = str(_read_array(archive, "header", _MAX_TEXT)) if has_header else ""
    if _KIND not in text:
        raise ValueError("it was not written by `WhiteningTransform.save`")
    header: dict[str, Any] = json.loads(text)
    check_format("WhiteningTransform", header["format"])
    return header


def _layout(header: dict[str, Any]) -> Layout:
    shape = tuple(check_count("feature_shape", n, 1) for n in header["feature_shape"])
    most = (_MAX_AXES, str(_MAX_AXES))
    return Layout(shape, check_count("trailing_axes", header["trailing_axes"], 0, most))


def _read_map(
    archive: zipfile.ZipFile, direction: str, inputs: int, outputs: int
) -> tuple[NDArray[Any], ...]:
    """The arrays of one of the `maps`. Their names tell which."""

    def part(name: str, *shape: int | None) -> NDArray[Any]:
        return _read_numbers(archive, f"{direction}_{name}", shape)

    if f"{direction}_first.npy" in archive.namelist():
        first = part("first", inputs, None)
        return first, part("second", outputs, first.shape[1])
    if f"{direction}_basis.npy" in archive.namelist() and inputs == outputs:
        basis = part("basis", inputs, None)
        excess = part("excess", basis.shape[1])
        return basis, excess, part("rest"), part("before", inputs), part("after", inputs)
    return (part("matrix", inputs, outputs),)


def _read_numbers(
    archive: zipfile.ZipFile, name: str, shape: tuple[int | None, ...]
) -> NDArray[Any]:
    """Finite float64 numbers of this shape, in which None stands for any length."""
    array = _read_array(archive, name, _MAX_ARRAY)
    fits = array.ndim == len(shape) and all(
        wanted in (None, length) for wanted, length in zip(shape, array.shape, strict=True)
    )
    if not (fits and array.dtype.name == "float64" and np.isfinite(array).all()):
        raise ValueError(
            f"it is damaged: `{name}` must hold finite float64 numbers in the shape {shape}. "
            f"Received: {array.dtype} in the shape {array.shape}"
        )
    return array.astype(np.float64, copy=False)  # in this machine's byte order


def _read_array(archive: zipfile.ZipFile, name: str, most_bytes: int) -> NDArray[Any]:
    """Unlike ``np.load``, this takes no more memory than the file has bytes, whatever it claims."""
    member = archive.getinfo(f"{name}.npy")
    if member.file_size > most_bytes:
        raise ValueError(f"`{name}` is too large, with {member.file_size:,} bytes")
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"`{name}` is compressed, which `WhiteningTransform.save` never does")
    content = archive.read(member)  # This tests the checksum.
    stream = io.BytesIO(content)
    np.lib.format.read_magic(stream)
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    entries = np.frombuffer(content, dtype, offset=stream.tell())
    return entries.reshape(shape, order="F" if is_fortran else "C")

"""A folder of IDX files, the format of MNIST."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bwkeras._experiments import UserError
from bwkeras._experiments.datasets import folders
from bwkeras._experiments.datasets.dataset import Examples, RawData, check_bytes

# train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte, emnist-digits-test-images-idx3-ubyte, ...
_FILE_NAME = r"(.*[-_.])?({part})[-_.]({content})([-_.]idx\d?)?([-_.]ubyte)?(\.gz)?"
_PARTS = {"train": "train", "test": "test|t10k"}
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find(folder: Path, part: str = "train|test|t10k", content: str = "images|labels") -> list[Path]:
    """The IDX files in `folder` whose names match these two patterns."""
    name = re.compile(_FILE_NAME.format(part=part, content=content), re.IGNORECASE)
    return [p for p in folders.visible(folder) if name.fullmatch(p.name) and p.is_file()]


def read(folder: Path) -> RawData:
    """Read the training images and labels, and the test pair if there is one."""

    def examples(part: str) -> Examples:
        return Examples(*(_read_array(_only(folder, part, x)) for x in ("images", "labels")))

    used = find(folder)
    unused = ", ".join(path.name for path in folders.visible(folder) if path not in used)
    return RawData(
        examples("train"),
        examples("test") if find(folder, _PARTS["test"]) else None,
        notes=(f"these are not used: {unused}",) if unused else (),
    )


def _only(folder: Path, part: str, content: str) -> Path:
    paths = find(folder, _PARTS[part], content)
    if not paths:
        example = f"{part}-{content}-idx{3 if content == 'images' else 1}-ubyte[.gz]"
        raise UserError(f"the IDX file of {part} {content} is missing, such as {example}")
    # Unpacking an archive leaves a twin beside it, sometimes with a dot for a dash.
    if len({re.sub(r"\.gz$|[-_.]", "", path.name.lower()) for path in paths}) > 1:
        names = ", ".join(path.name for path in paths)
        raise UserError(f"several files hold {part} {content} ({names}); keep one set in a folder")
    return paths[0]


def _read_array(path: Path) -> NDArray[Any]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero != 0 or code not in _DTYPES or rank == 0:
                raise UserError(f"{path.name} is not an IDX file (a gzipped one must end in .gz)")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            size = math.prod(shape) * np.dtype(_DTYPES[code]).itemsize
            check_bytes(size, f"{path.name}, of shape {shape},")
            # One byte more shows a file that is too long, and makes gzip verify its checksum.
            return np.frombuffer(file.read(size + 1), _DTYPES[code]).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path.name} is truncated, damaged or unreadable ({error})") from error

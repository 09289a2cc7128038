"""Wheels with and without a compiler, XLA's own header, and the sanitizers."""

import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import pytest

from bwref._passes.cpu import compiling, library

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]


def run(*command, cwd, **variables):
    environment = {**os.environ, "BWREF_KERNELS": "", "PYTHONPATH": "", **variables}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


# The installation has just compiled these sources, so a stand-in hands over its libraries.
COPY = f"""
import pathlib, shutil, sys
target = pathlib.Path(sys.argv[sys.argv.index("-o") + 1])
shutil.copy(pathlib.Path({str(compiling.BUILT)!r}, target.name), target)
"""


@pytest.mark.parametrize("has_compiler", [True, False])
def test_a_wheel(has_compiler, tmp_path):
    compiler = shlex.join([sys.executable, "-c", COPY]) if has_compiler else "no-such-compiler"
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("bwref", "bwkeras"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("built"))
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", cwd=tmp_path, CXX=compiler)
    [wheel] = (tmp_path / "dist").iterdir()
    zipfile.ZipFile(wheel).extractall(installed := tmp_path / "installed")
    program = (
        "import bwref, numpy as np; x = np.float32([[0, 1], [2, 1]])\n"
        "assert np.allclose(bwref.whiten(x, 'zca', epsilon=1e-9), [[-1, 0], [1, 0]], atol=1e-4)\n"
        "print(bwref.__file__, *bwref.kernels())"
    )
    place, name, reason = run(sys.executable, "-c", program, cwd=installed).split(maxsplit=2)
    assert Path(place).is_relative_to(installed)
    if has_compiler:
        assert name == f"cpu-{library.instruction_sets()[0]}"
        assert not wheel.name.endswith("-any.whl")
    else:
        assert (name, wheel.name.endswith("-any.whl")) == ("portable-cpu", True)
        assert "no-such-compiler" in reason


# Each of our structures, XLA's, and the fields that are read or written, as "ours:theirs".
LAYOUT = {
    ("Extension", "Extension_Base"): "kind:type",
    ("Version", "Api_Version"): "major:major_version minor:minor_version",
    ("Metadata", "Metadata"): "version:api_version traits:traits",
    ("MetadataExtension", "Metadata_Extension"): "metadata:metadata",
    ("Buffer", "Buffer"): "data:data lengths:dims",
    ("Buffers", "Args"): "count:size items:args",
    ("Buffers", "Rets"): "count:size items:rets",
    ("Array", "Array"): "data:data",
    ("Attributes", "Attrs"): "items:attrs",
    ("NewError", "Error_Create_Args"): "message:message code:errc",
    ("Error", "Error_Destroy_Args"): "error:error",
    ("Schedule", "ThreadPool_Schedule_Args"): "context:ctx task:task data:data",
    ("CountThreads", "ThreadPool_NumThreads_Args"): "context:ctx count:num_threads",
    ("Api", "Api"): (
        "new_error:XLA_FFI_Error_Create destroy_error:XLA_FFI_Error_Destroy "
        "schedule:XLA_FFI_ThreadPool_Schedule count_threads:XLA_FFI_ThreadPool_NumThreads"
    ),
    ("Frame", "CallFrame"): (
        "head.extension:extension_start api:api context:ctx "
        "arguments:args results:rets attributes:attrs"
    ),
}


def test_the_structures_are_xlas(tmp_path):
    claims = [
        f"offsetof(xla::{ours}, {a}) == offsetof(XLA_FFI_{theirs}, {b})"
        for (ours, theirs), fields in LAYOUT.items()
        for a, b in (pair.split(":") for pair in fields.split())
    ]
    claims += [
        "xla::MAJOR == XLA_FFI_API_MAJOR && xla::MINOR <= XLA_FFI_API_MINOR",
        "xla::METADATA == XLA_FFI_Extension_Metadata",
        "xla::RESOURCE_EXHAUSTED == XLA_FFI_Error_Code_RESOURCE_EXHAUSTED",
    ]
    lines = [
        '#include "xla.h"',
        '#include "xla/ffi/api/c_api.h"',
        *(f"static_assert({x});" for x in claims),
    ]
    if "Extension_Base" not in Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text():
        lines.insert(2, "using XLA_FFI_Extension_Base = XLA_FFI_InternalExtension;")  # its new name
    (tmp_path / "same.cc").write_text("\n".join(lines))
    folders = (f"-I{folder}" for folder in (compiling.SOURCES, jax.ffi.include_dir()))
    run("c++", "-std=c++17", "-fsyntax-only", *folders, "same.cc", cwd=tmp_path)


# Which memory the passes touch depends on shapes and threads, and not on the values or the method.
SANITIZED = "not degenerate and (itn-cor or not (test_hard_input or test_small_matrices))"


@pytest.mark.parametrize("lanes", compiling.LANES.values())
def test_under_the_sanitizers(lanes, tmp_path):
    """Without an instruction set's flags, so that any machine checks the code of every width."""
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -Wno-psabi"
    compiling.compile_library(tmp_path / compiling.path_of("plain").name, lanes, flags)
    names = ("libasan.so", "libstdc++.so")
    runtime = " ".join(run("c++", f"-print-file-name={x}", cwd=ROOT).strip() for x in names)
    program = (
        "import pathlib, sys, pytest; from bwref._passes.cpu import compiling\n"
        f"compiling.BUILT = pathlib.Path({str(tmp_path)!r})\n"
        f"sys.exit(pytest.main(['-qsx', 'tests/ref/fused/test_numpy.py', '-k', {SANITIZED!r}]))"
    )
    output = run(
        sys.executable, "-c", program, cwd=ROOT, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0"
    )
    assert " passed" in output

"""Running each framework's part in a process of its own, and joining what they found."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

FRAMEWORKS = ("tensorflow", "jax", "torch")
HEADERS = {
    "checks": ["layer", "precision", "error of values", "of gradients", "allowed", "result"],
    "times": ["case", "batch norm, ms", "whitening ÷ batch norm", "modelled", "result"],
}
# The checks run side by side, so no framework may take all of the GPU's memory for itself.
_ENVIRONMENT = {
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}
NO_GPU, TIME_LIMIT = "it finds no GPU", "it reached the time limit"


class Part(NamedTuple):
    framework: str
    kind: str  # a key of `HEADERS`
    device: str
    rows: list
    problem: str  # why it did not finish, or empty


def installed():
    return [name for name in FRAMEWORKS if find_spec(name)]


class _Worker:
    """It writes each row as it has it, so one that is stopped loses only its last."""

    def __init__(self, framework, kind, folder, on_cpu):
        self._names = framework, kind
        self._rows, self._log = (Path(folder, f"{framework}-{kind}.{x}") for x in ("jsonl", "log"))
        self._rows.touch()
        command = [sys.executable, "-m", "tests.gpu.worker", kind, self._rows, *["cpu"] * on_cpu]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=Path(__file__).parents[2],
                env={**os.environ, **_ENVIRONMENT, "KERAS_BACKEND": framework},
                stdout=log,
                stderr=log,
            )

    def finish(self, deadline):
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        status, problem = self._process.poll(), ""
        if status is None:
            self._process.kill()
            self._process.wait()
            problem = TIME_LIMIT
        elif status:
            lines = self._log.read_text("utf-8", "replace").splitlines()
            problem = (
                NO_GPU if NO_GPU in lines else f"it ended with {status}: {' '.join(lines[-3:])}"
            )
        device, *rows = [*map(json.loads, self._rows.read_text("utf-8").splitlines())] or [
            "no device"
        ]
        return Part(*self._names, device, rows, problem)


def run(frameworks, seconds, *, on_cpu):
    """The checks all at once, in at most half of the time. Then the timings, one after another."""
    end = time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as folder:
        workers = [_Worker(name, "checks", folder, on_cpu) for name in frameworks]
        parts = [worker.finish(end - seconds / 2) for worker in workers]
        usable = [part.framework for part in parts if part.problem != NO_GPU]
        for done, name in enumerate(usable):
            now = time.monotonic()
            deadline = now + (end - now) / (len(usable) - done)
            parts.append(_Worker(name, "times", folder, on_cpu).finish(deadline))
    return parts


def passed(parts):
    """Whether some framework had a GPU, and nothing failed there. Timings may run out of time."""
    ran = [part for part in parts if part.problem != NO_GPU]
    is_cut_short = any(x.problem and (x.kind, x.problem) != ("times", TIME_LIMIT) for x in ran)
    return bool(ran) and not is_cut_short and all(y[-1] == "passed" for x in ran for y in x.rows)


def markdown(parts):
    lines = ["# Batch whitening on a GPU", ""]
    lines.append("Every check passed." if passed(parts) else "**Not every check passed.**")
    for part in parts:
        lines += ["", f"## {part.kind.capitalize()} on {part.framework}: {part.device}", ""]
        header = HEADERS[part.kind]
        for row in [header, ["---"] * len(header), *part.rows] if part.rows else []:
            cells = (f"{x:.3g}" if isinstance(x, float) else x.replace("|", "\\|") for x in row)
            lines.append(f"| {' | '.join(cells)} |")
        if part.problem:
            lines += ["", f"This part is incomplete: {part.problem}."]
    return "\n".join(lines) + "\n"

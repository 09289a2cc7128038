"""`python -m tests` runs the whole suite, and `python -m tests --quick` its quick tier.

Other arguments are passed on to pytest. Keras has one backend per process, and the frameworks
never give memory back, so the suite is cut into jobs that each get a short-lived process.
"""

import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

import pytest

# The processes fill the cores, so more threads only wait for each other. And by default glibc hands
# every large tensor's pages back to the system, to fault them in again at the next step.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**26),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "MALLOC_ARENA_MAX": "1",
}
# Eagerly, JAX compiles thousands of single operations that each run once. Tests of Keras's
# plumbing skip the optimization of that machine code. Tests of the layer's numbers never do.
UNOPTIMIZED = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)


class Job(NamedTuple):
    """Paths for pytest, less those that start with a minus."""

    backend: str
    paths: str
    xla_flags: str = ""
    kernels: str = ""

    def __str__(self):
        return f"{self.backend}: {' '.join(p for p in self.paths.split() if p[0] != '-')}"

    def run(self, arguments):
        paths = [f"--ignore={p[1:]}" if p[0] == "-" else p for p in self.paths.split()]
        defaults = {**ENVIRONMENT, "XLA_FLAGS": self.xla_flags, "BWREF_KERNELS": self.kernels}
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *paths, *arguments],
            cwd=Path(__file__).parents[1],
            env={**defaults, **os.environ, "KERAS_BACKEND": self.backend},
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )


def cut(backend, whole, *parts, **options):
    """A job for each of ``parts``, and one for whatever else is in ``whole``."""
    others = " ".join(f"-{path}" for part in parts for path in part.split())
    return [Job(backend, paths, **options) for paths in (*parts, f"{whole} {others}")]


LAYERS, SURGERY, TRAINING = (f"tests/keras/{name}" for name in ("layers", "surgery", "experiments"))
VALUES, HARD_INPUTS = f"{LAYERS}/test_values.py", f"{LAYERS}/test_hard_inputs.py"
# On every backend: all of Keras's tests but the experiments', of which only the loop can differ.
MODELS = (
    f"tests/keras -{LAYERS} -{TRAINING} {TRAINING}/test_training.py tests/stored/test_models.py"
)
# These work in NumPy, and eager JAX takes ten times as long to run the models around them.
NEUTRAL = " ".join(f"-{SURGERY}/test_{name}.py" for name in ("freeze", "pointwise", "data_forms"))
FLAX, TORCH, FUSED, TRITON = (f"tests/ref/{name}" for name in ("flax", "torch", "fused", "triton"))
NUMBERS = f"{LAYERS}/test_masks.py {LAYERS}/test_second_derivatives.py"

# The long jobs come first, so that no core stands idle at the end.
WHOLE = [
    Job("tensorflow", "tests bwref bwkeras -tests/keras -tests/cli -tests/ref"),
    Job("tensorflow", "tests/cli"),
    *cut("tensorflow", LAYERS, f"{VALUES} {NUMBERS}", HARD_INPUTS),
    # As on a GPU. The other jobs have these backends on the fused passes.
    Job("tensorflow", f"{VALUES} {NUMBERS} {HARD_INPUTS}", kernels="portable"),
    Job("jax", f"{VALUES} {NUMBERS}", kernels="portable"),
    Job("jax", f"{HARD_INPUTS} {LAYERS}/test_on_jax.py", kernels="portable"),
    Job("torch", FUSED),
    Job("torch", TRITON),
    *cut("tensorflow", f"tests/keras -{LAYERS}", TRAINING),
    Job("jax", FLAX),
    Job("torch", TORCH),
    Job("tensorflow", f"tests/ref -{FLAX} -{TORCH} -{FUSED} -{TRITON}"),
    Job("jax", f"{MODELS} -{SURGERY}", UNOPTIMIZED),
    Job("torch", MODELS),
    Job(
        "jax",
        " -".join([LAYERS, VALUES, HARD_INPUTS, *NUMBERS.split(), f"{LAYERS}/test_on_jax.py"]),
        UNOPTIMIZED,
    ),
    Job("torch", LAYERS),
    Job("jax", f"{SURGERY} {NEUTRAL}", UNOPTIMIZED),
]
# Without the tests marked `slow`. PyTorch traces nothing, so it runs what all backends share.
QUICK = [
    Job("tensorflow", f"tests/ref -{FLAX} -{TORCH} -{FUSED} -{TRITON}"),
    Job("torch", f"{LAYERS} {SURGERY} tests/keras/models tests/keras/diagnosis"),
    Job("tensorflow", "bwref tests/stored"),
    Job("torch", f"{TORCH} {FUSED}"),
    Job("tensorflow", f"{VALUES} tests/cli {TRAINING}"),
    Job("jax", VALUES),
]


def main():
    arguments = [each for each in sys.argv[1:] if each != "--quick"]
    # A selection such as `-k` may leave a job empty.
    fine = [0, pytest.ExitCode.NO_TESTS_COLLECTED] if arguments else [0]
    jobs = WHOLE
    if "--quick" in sys.argv:
        jobs, arguments = QUICK, ["-m", "not slow", *arguments]
    failed, totals = [], Counter()
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        running = {pool.submit(job.run, arguments): job for job in jobs}
        try:
            for future in as_completed(running):
                job, result = running[future], future.result()
                print(f"On {job}\n{result.stdout}", flush=True)
                failed += [] if result.returncode in fine else [str(job)]
                summary = "".join(re.findall(r"^\d+ \w+.* in [\d.]+s", result.stdout, re.M)[-1:])
                totals.update({word: int(n) for n, word in re.findall(r"(\d+) (\w+)", summary)})
        finally:
            pool.shutdown(cancel_futures=True)  # Ctrl-C must not start the remaining jobs.
    errors = sum(totals[word] for word in ("failed", "error", "errors"))
    print(f"{totals['passed']} passed, {errors} failed")
    return f"Tests failed on {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())

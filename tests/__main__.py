"""`python -m tests` runs the whole suite, in several processes, since each has one Keras backend.

Arguments are passed on to pytest.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

# The processes fill the cores, so more threads only wait for each other. And by default glibc hands
# every large tensor's pages back to the system, to fault them in again at the next step.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**31),
    "MALLOC_TOP_PAD_": str(2**28),
    "MALLOC_ARENA_MAX": "1",
}
# Most programs run once, so fast machine code costs more than it saves.
QUICK_XLA = (
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
)
# These turn on single roundings, so they get the machine code that users get.
HARD_INPUTS = "tests/layers/test_hard_inputs.py"
KERAS_TESTS = [
    *("tests/layers", "tests/analysis", "tests/surgery", "tests/models/test_gan.py"),
    *("tests/models/test_scores.py", "tests/experiments/test_training.py", "bwkeras"),
]


class Run(NamedTuple):
    backend: str
    arguments: list[str]
    xla_flags: str = ""

    def __str__(self):
        return f"{self.backend}{', hard inputs' if HARD_INPUTS in self.arguments else ''}"

    def __call__(self, **streams):
        command = [sys.executable, "-m", "pytest", "-q", *self.arguments, *sys.argv[1:]]
        defaults = {**ENVIRONMENT, "XLA_FLAGS": self.xla_flags}
        environment = {**defaults, **os.environ, "KERAS_BACKEND": self.backend}
        return subprocess.run(command, env=environment, text=True, **streams)


LONGEST = Run("tensorflow", [f"--ignore={HARD_INPUTS}", "-n2", "--dist=worksteal"], QUICK_XLA)
OTHERS = [
    # Run eagerly, JAX compiles each operation of ResNet-50 on its own, which takes minutes.
    Run(
        "jax",
        [*KERAS_TESTS, f"--ignore={HARD_INPUTS}", "--ignore=tests/surgery/test_applications.py"],
        QUICK_XLA,
    ),
    Run("tensorflow", [HARD_INPUTS]),
    Run("jax", [HARD_INPUTS]),
    Run("torch", KERAS_TESTS),
]


def main():
    """The longest run reports as it goes. The others go on beside it, two at a time."""
    with ThreadPoolExecutor(2) as pool:
        others = pool.map(lambda run: run(stdout=subprocess.PIPE, stderr=subprocess.STDOUT), OTHERS)
        print(f"On {LONGEST}", flush=True)
        codes = {str(LONGEST): LONGEST().returncode}
        for run, result in zip(OTHERS, others, strict=True):
            print(f"On {run}\n{result.stdout}", flush=True)
            codes[str(run)] = result.returncode
    # A selection such as `-k` may leave a run empty.
    fine = [0, pytest.ExitCode.NO_TESTS_COLLECTED] if sys.argv[1:] else [0]
    failed = [name for name, code in codes.items() if code not in fine]
    return f"Tests failed on: {'; '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())

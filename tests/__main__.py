"""`python -m tests` runs the whole suite: Keras allows one backend per process, so three times.

Arguments are passed on to pytest.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

KERAS_TESTS = [
    *("tests/layers", "tests/analysis", "tests/surgery", "tests/models/test_gan.py"),
    *("tests/models/test_scores.py", "tests/experiments/test_training.py", "bwkeras"),
]
RUNS = {
    "tensorflow": [],
    # Run eagerly, JAX compiles each operation of ResNet-50 on its own, which takes minutes.
    "jax": [*KERAS_TESTS, "--ignore=tests/surgery/test_applications.py"],
    "torch": KERAS_TESTS,
}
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
# Most programs run once, so optimizing their machine code costs more than it saves.
QUICK_COMPILATION = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}


def pytest(backend, *options, **streams):
    defaults = ENVIRONMENT | (QUICK_COMPILATION if backend == "jax" else {})
    command = [sys.executable, "-m", "pytest", "-q", *options, *RUNS[backend], *sys.argv[1:]]
    environment = {**defaults, **os.environ, "KERAS_BACKEND": backend}
    return subprocess.run(command, env=environment, text=True, **streams)


def main():
    """TensorFlow has most of the tests, and reports as it goes. The others run beside it."""
    captured = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ThreadPoolExecutor() as pool:
        others = {backend: pool.submit(pytest, backend, **captured) for backend in ("jax", "torch")}
        print("KERAS_BACKEND=tensorflow", flush=True)
        results = {"tensorflow": pytest("tensorflow", "-n", "2", "--dist", "worksteal")}
        for backend, future in others.items():
            results[backend] = future.result()
            print(f"KERAS_BACKEND={backend}\n{results[backend].stdout}", flush=True)
    failed = [backend for backend, result in results.items() if result.returncode]
    return f"Tests failed on: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())

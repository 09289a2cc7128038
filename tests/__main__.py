"""`python -m tests` runs the whole suite: Keras allows one backend per process, so three times.

Arguments are passed on to pytest.
"""

import os
import subprocess
import sys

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

if __name__ == "__main__":
    failed = []
    for backend, paths in RUNS.items():
        print(f"KERAS_BACKEND={backend}", flush=True)
        command = [sys.executable, "-m", "pytest", "-q", "-n", "2", *paths, *sys.argv[1:]]
        if subprocess.run(command, env={**os.environ, "KERAS_BACKEND": backend}).returncode:
            failed.append(backend)
    sys.exit(f"Tests failed on: {', '.join(failed)}" if failed else 0)

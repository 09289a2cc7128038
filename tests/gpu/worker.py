"""`python -m tests.gpu.worker KIND FILE [cpu]` runs one part on the active Keras backend."""

import json
import sys
from importlib import import_module
from pathlib import Path

import keras

from tests.benchmarks.contenders import engine
from tests.gpu.report import NO_GPU


def main(kind, path, on_cpu=False):
    if not (engine.GPU or on_cpu):
        sys.exit(NO_GPU)
    device = f"{engine.GPU or 'a CPU'}, {engine.VERSION}, Keras {keras.__version__}"
    with Path(path).open("w", encoding="utf-8") as file:
        print(json.dumps(device), file=file, flush=True)
        for row in import_module(f"tests.gpu.{kind}").rows(tiny=bool(on_cpu)):
            print(json.dumps(row), file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

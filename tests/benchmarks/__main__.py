"""`python -m tests.benchmarks` compares the layer with BatchNormalization and plain autodiff.

Run it on an otherwise idle machine. It uses a GPU where the framework finds one.
"""

import argparse
import multiprocessing
import os
import sys
import warnings
from importlib import import_module

from tests.benchmarks.timing import processor

BACKENDS = {"graph": "tensorflow", "xla": "tensorflow", "jax": "jax", "torch": "torch"}
MODULES = {
    "steps": "whole_steps",
    "module-steps": "whole_steps",
    "compiled-steps": "whole_steps",
    "layer": "default_layer",
    "module": "default_layer",
    "images": "layer_time",
    "others": "layer_time",
    "held-out": "layer_time",
    "inference": "layer_time",
    "compile": "layer_time",
    "scaling": "layer_time",
    "profile": "layer_time",
    "modules": "modules",
    "fused": "fused",
    "fused-held-out": "fused",
    "fused-small": "fused",
    "fused-memory": "fused",
    "family": "family",
    "memory": "layer_memory",
    "resnet": "network_time",
    "all-norms": "network_time",
    "all-norms-memory": "network_time",
    "frozen": "network_time",
    "fitted": "fitted_cost",
    "snd": "snd_cost",
    **dict.fromkeys(["every-layer", "every-module", "every-function"], "survey"),
}
# These need JAX's CUDA plugin but no GPU, so they run only when named, and only under XLA.
MODELLED = dict.fromkeys(["gpu-model", "gpu-model-others", "gpu-model-resnet"], "gpu_model.suites")
ONLY_IN = {"compiled-steps": ["torch"], "every-module": ["torch"]} | {
    suite: ["jax", "torch"] for suite in MODULES if suite.startswith(("module", "fused"))
}
# By default glibc hands every large array's pages back to the system, and faults them in again at
# the next step. That can double batch norm's time, and it varies from run to run.
NO_PAGE_FAULTS = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def measure(mode, suite, arguments):
    """Runs in a process of its own: Keras has one backend per process, and the heap remembers."""
    os.environ.update(KERAS_BACKEND=BACKENDS[mode], TF_CPP_MIN_LOG_LEVEL="3")
    if suite in MODELLED:
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
        os.environ["BWREF_KERNELS"] = "portable-accelerator"
    warnings.filterwarnings("ignore", "A batch of .* cannot whiten")
    keras = import_module("keras")
    keras.config.set_dtype_policy(arguments.policy)
    engine = import_module("tests.benchmarks.contenders").engine
    versions = f"{engine.VERSION}, Keras {keras.__version__}"
    print(f"\n## {mode}: {versions}, {arguments.policy}, {engine.GPU or processor()}")
    import_module(f"tests.benchmarks.{(MODULES | MODELLED)[suite]}").SUITES[suite](
        mode, arguments.seconds
    )


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=MODULES | MODELLED, default=list(MODULES))
    parser.add_argument("--mode", nargs="+", choices=BACKENDS, default=list(BACKENDS))
    parser.add_argument("--policy", choices=["float32", "mixed_bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=5, help="the least to spend on a row")
    arguments = parser.parse_args()
    for mode in arguments.mode:
        for suite in arguments.suite:
            if suite in MODELLED and mode not in ("xla", "jax"):
                print(f"\n{suite} models XLA, so it has nothing to say of the mode {mode}.")
                continue
            if mode not in ONLY_IN.get(suite, BACKENDS):
                continue
            for name, value in NO_PAGE_FAULTS.items():
                # A heap that never shrinks would hide what a step needs.
                os.environ.pop(name, None) if "memory" in suite else os.environ.update(
                    {name: value}
                )
            # By module name, since a spawned process does not import `__main__` of a package.
            target = import_module("tests.benchmarks.__main__").measure
            process = multiprocessing.get_context("spawn").Process(
                target=target, args=(mode, suite, arguments)
            )
            process.start()
            process.join()
            if process.exitcode:
                sys.exit(f"The suite {suite} failed in mode {mode}")


if __name__ == "__main__":
    main()

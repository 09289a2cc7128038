"""`python -m tests.gpu` checks and times the layers on a GPU, and writes one report.

It needs Keras, SciPy and any of TensorFlow, JAX and PyTorch, and ends within 8 minutes.
"""

import argparse
import sys
from pathlib import Path

from tests.gpu import report


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default="gpu-report.md", help="where the report goes")
    parser.add_argument(
        "--frameworks", nargs="+", choices=report.FRAMEWORKS, default=report.installed()
    )
    parser.add_argument("--seconds", type=float, default=460, help="the time limit")
    parser.add_argument(
        "--cpu", action="store_true", help="try the command at a tiny size, with no GPU"
    )
    arguments = parser.parse_args()
    if not arguments.frameworks:
        parser.error("none of TensorFlow, JAX and PyTorch is installed")
    arguments.out.touch()  # A bad path must fail now, and not after the work.
    parts = report.run(arguments.frameworks, arguments.seconds, on_cpu=arguments.cpu)
    arguments.out.write_text(text := report.markdown(parts), "utf-8")
    print(text)
    return 0 if report.passed(parts) else f"Not every check passed. See {arguments.out}"


if __name__ == "__main__":
    sys.exit(main())

"""`python -m bwkeras`."""

import sys

from bwkeras.experiments.cli import main

if __name__ == "__main__":
    sys.exit(main())

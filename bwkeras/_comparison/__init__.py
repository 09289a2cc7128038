"""`compare` for Keras models: training the copies. The grid and the verdict are shared."""

import sys

from bwref.internal import comparison

Comparison = comparison.Comparison
Best = comparison.Best
Run = comparison.Run

# The pickles of version 0.1 look for those classes in these modules.
for _module in ("result", "runs"):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]

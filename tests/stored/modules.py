"""The stored states of the PyTorch and Flax modules, and the settings that they were made with."""

import numpy as np
import pytest

from tests.support.oracle import DATA, ESTIMATES

FOLDER = DATA / "modules"
EXPECTED = np.load(FOLDER / "expected.npz")
_SETTINGS = {
    f"{e}-{r}": {"method": "zca", "group_size": 4, "estimate": e, "recovery": r}
    for e in ESTIMATES
    for r in ("scale_shift", "coloring")
}
each_stored = pytest.mark.parametrize(("name", "settings"), _SETTINGS.items(), ids=list(_SETTINGS))

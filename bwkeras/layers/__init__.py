"""Keras layers."""

from bwkeras import _startup

_startup.import_keras()

from bwkeras.layers._batch_whitening import BatchWhitening  # noqa: E402
from bwkeras.layers._conditional_coloring import ConditionalColoring  # noqa: E402
from bwkeras.layers._patch_whitening import PatchWhitening  # noqa: E402
from bwkeras.layers._per_example import GroupWhitening, InstanceWhitening  # noqa: E402
from bwkeras.layers._switchable_whitening import SwitchableWhitening  # noqa: E402
from bwkeras.layers._uout import Uout  # noqa: E402
from bwkeras.layers._whitening import Whitening  # noqa: E402

__all__ = [
    "BatchWhitening",
    "ConditionalColoring",
    "GroupWhitening",
    "InstanceWhitening",
    "PatchWhitening",
    "SwitchableWhitening",
    "Uout",
    "Whitening",
]

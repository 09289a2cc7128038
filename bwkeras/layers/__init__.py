"""Keras layers."""

from bwkeras.layers._batch_whitening import BatchWhitening
from bwkeras.layers._conditional_coloring import ConditionalColoring
from bwkeras.layers._uout import Uout
from bwkeras.layers._whitening import Whitening

__all__ = ["BatchWhitening", "ConditionalColoring", "Uout", "Whitening"]

"""Keras layers."""

from bwkeras.layers._batch_whitening import BatchWhitening
from bwkeras.layers._uout import Uout

__all__ = ["BatchWhitening", "Uout"]

"""Keras layers."""

from bwkeras.layers._batch_whitening import BatchWhitening

__all__ = ["BatchWhitening"]

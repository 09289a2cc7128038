"""The paper's networks. Each takes its normalization as an argument."""

from bwkeras.models._mlp import mlp

__all__ = ["mlp"]

"""Single training runs, which are described by their settings and never done twice."""

from bwkeras.experiments.runs.adversarial import train_gan
from bwkeras.experiments.runs.classifier import train_classifier
from bwkeras.experiments.runs.workspace import Workspace

__all__ = ["Workspace", "train_classifier", "train_gan"]

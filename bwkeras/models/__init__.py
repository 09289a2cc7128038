"""The paper's networks. Each takes its normalization as an argument."""

from bwkeras.models._discriminators import discriminator
from bwkeras.models._gan import GAN
from bwkeras.models._generators import generator
from bwkeras.models._mlp import mlp
from bwkeras.models._resnet import resnet
from bwkeras.models._vgg import vgg

__all__ = ["GAN", "discriminator", "generator", "mlp", "resnet", "vgg"]

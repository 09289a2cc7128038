"""The paper's networks. Each takes its normalization as an argument."""

from bwkeras import _startup
from bwref.internal import publish_functions as _publish_functions

_startup.import_keras()

from bwkeras.models._discriminators import discriminator  # noqa: E402
from bwkeras.models._gan import GAN  # noqa: E402
from bwkeras.models._generators import generator  # noqa: E402
from bwkeras.models._mlp import mlp  # noqa: E402
from bwkeras.models._resnet import resnet  # noqa: E402
from bwkeras.models._vgg import vgg  # noqa: E402

__all__ = ["GAN", "discriminator", "generator", "mlp", "resnet", "vgg"]

_publish_functions(globals())

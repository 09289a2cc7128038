"""However a program imports bwkeras and Keras, Keras ends up knowing the layers."""

import subprocess
import sys

import pytest

from tests.support.harness import BACKEND

pytestmark = pytest.mark.slow

ORDERS = {
    "tensorflow": ["import bwkeras, keras", "import bwkeras, tensorflow"],
    "jax": ["import keras, bwkeras", "import bwkeras.models"],
    "torch": ["from bwkeras.layers import Uout", "from bwkeras import freeze"],
}


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


@pytest.mark.parametrize("imports", ORDERS[BACKEND])
def test_every_class_is_registered(imports):
    result = run(f"{imports}; import keras; print(*sorted(keras.saving.get_custom_objects()))")
    names = (
        "BatchWhitening ConditionalColoring GAN GroupWhitening InstanceWhitening PatchWhitening "
        "SpectralLinear SwitchableWhitening Uout Whitening"
    )
    assert result.stdout.split() == [f"bwkeras>{name}" for name in names.split()], result.stderr


ABSENT = """
import sys
class Absent:
    def find_spec(self, name, *_):
        if name == "keras":
            raise ModuleNotFoundError("No module named 'keras'")
sys.meta_path.insert(0, Absent())
"""


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.modules['keras'] = None; import bwkeras",
        f"{ABSENT}from bwkeras import convert",
        f"{ABSENT}from bwkeras.layers import Uout",
        f"{ABSENT}from bwkeras._cli.main import main; sys.exit(main(['train']))",
    ],
    ids=["package", "function", "layer", "command"],
)
def test_without_keras_the_error_says_what_to_install(code):
    result = run(code)
    assert result.returncode == 1
    assert 'pip install ".[tensorflow]"' in result.stderr.splitlines()[-1]
    assert ("Traceback" in result.stderr) != ("main" in code)

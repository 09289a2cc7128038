"""The results of a comparison, as JSON and as a table."""

import platform
from dataclasses import asdict, dataclass, field
from importlib import import_module
from importlib.metadata import version
from typing import Any

import keras

from bwkeras.experiments.datasets import Dataset
from bwkeras.experiments.fitting import Course
from bwkeras.experiments.networks import Network
from bwkeras.experiments.norms import MOMENTUM, Norm
from bwkeras.experiments.training import Settings

Json = dict[str, Any]

FORMAT_VERSION = 1
_SETTINGS = ("epochs", "batch_size", "learning_rate", "sgd_momentum", "seed")


def versions() -> dict[str, str]:
    """Return the versions of what a result depends on."""
    # By module, since a backend's distribution has many names (tensorflow-cpu, ...).
    modules = ("keras", keras.backend.backend(), "numpy")
    return {
        "python": platform.python_version(),
        "batch-whitening": version("batch-whitening"),
        **{name: import_module(name).__version__ for name in modules},
    }


def model_file(norm: Norm) -> str:
    """Return the name of the file that holds the model trained with `norm`."""
    return f"{norm.name}.keras"


@dataclass
class Comparison:
    """One model trained once per norm. `histories` fills up as the norms finish."""

    data: Dataset
    settings: Settings
    norms: list[Norm]
    network: Network
    histories: dict[Norm, Course] = field(default_factory=dict)

    def document(self) -> dict[str, Any]:
        """Return the contents of `results.json`."""
        return {
            "format_version": FORMAT_VERSION,
            "complete": len(self.histories) == len(self.norms),
            "settings": {
                **asdict(self.network),
                "norms": [norm.name for norm in self.norms],
                **{name: getattr(self.settings, name) for name in _SETTINGS},
                "momentum": MOMENTUM,
                "backend": keras.backend.backend(),
            },
            "data": {
                "source": self.data.source,
                "train_samples": len(self.data.train),
                "test_samples": len(self.data.test),
                "input_shape": self.data.input_shape,
                "classes": self.data.classes,
            },
            "versions": versions(),
            "runs": [_run(norm, history) for norm, history in self.histories.items()],
        }

    def to_table(self) -> str:
        """Return each norm's last epoch, one line a norm."""
        width = max(len("norm"), *(len(norm.name) for norm in self.norms))
        lines = [f"{'norm':{width}}  train loss  train error  test accuracy  seconds"]
        for norm, history in self.histories.items():
            if history.diverged_in_epoch is None:
                last = history.epochs[-1]
                cells = "{train_loss:10.4g}  {train_error:11.2%}  {test_accuracy:13.2%}".format(
                    **last
                )
            else:
                cells = f"diverged in epoch {history.diverged_in_epoch}"
            lines.append(f"{norm.name:{width}}  {cells:>38}  {history.seconds:7.1f}")
        return "\n".join(lines)


def _run(norm: Norm, history: Course) -> dict[str, Any]:
    finished = history.diverged_in_epoch is None
    return {
        "norm": norm.name,
        "method": norm.method,
        "group_size": norm.group_size,
        "epsilon": norm.epsilon,
        "status": "finished" if finished else "diverged",
        "model": model_file(norm) if finished else None,
        **asdict(history),
    }

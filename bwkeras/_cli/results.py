"""The results of `bwkeras train`, as JSON, as a table and as a figure."""

from dataclasses import asdict, dataclass, field
from typing import Any

import keras
from matplotlib.figure import Figure

from bwkeras._experiments.datasets import Dataset
from bwkeras._experiments.files import versions
from bwkeras._experiments.recipes.style import training_curves
from bwkeras._experiments.training.fitting import History
from bwkeras._experiments.training.networks import Network
from bwkeras._experiments.training.norms import MOMENTUM, NormSpec, title
from bwkeras._experiments.training.sgd import Regimen
from bwref.internal import tables

FORMAT_VERSION = 1
_SETTINGS = ("epochs", "batch_size", "learning_rate", "sgd_momentum", "seed")


def model_file(norm: NormSpec) -> str:
    """Return the name of the file that holds the model trained with `norm`."""
    return f"{norm.name}.keras"


@dataclass
class TrainingResults:
    """One model trained once per norm. `histories` fills up as the norms finish."""

    data: Dataset
    settings: Regimen
    norms: list[NormSpec]
    network: Network
    histories: dict[NormSpec, History] = field(default_factory=dict)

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
                "input_shift": None if self.data.shift is None else self.data.shift.tolist(),
            },
            "versions": versions(),
            "runs": [_run(norm, history) for norm, history in self.histories.items()],
        }

    def to_table(self) -> str:
        """Return each norm's last epoch, one line a norm."""
        rows = [["norm", "train loss", "train error", "test accuracy", "seconds"]]
        for norm, history in self.histories.items():
            if history.diverged_in_epoch is None:
                formats = ("{train_loss:.4g}", "{train_error:.2%}", "{test_accuracy:.2%}")
                cells = [each.format(**history.epochs[-1]) for each in formats]
            else:
                cells = ["", "", f"diverged in epoch {history.diverged_in_epoch}"]
            rows.append([norm.name, *cells, f"{history.seconds:.1f}"])
        return "\n".join(tables.plain(rows))

    def figure(self) -> Figure:
        """Draw training error and test accuracy by epoch, one line a norm."""
        runs = {title(norm.name): [vars(history)] for norm, history in self.histories.items()}
        figure, model = training_curves(runs), self.network.model.upper()
        figure.suptitle(
            f"{model.replace('RESNET', 'ResNet-')} on {self.data.name}: "
            f"SGD at rate {self.settings.learning_rate:g}, batch {self.settings.batch_size}",
            parse_math=False,
        )
        return figure


def _run(norm: NormSpec, history: History) -> dict[str, Any]:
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

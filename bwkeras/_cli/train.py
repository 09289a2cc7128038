"""`bwkeras train`, and its results as JSON, as a table and as a figure."""

import argparse
import textwrap
from dataclasses import asdict, dataclass, field
from pathlib import Path

import keras
from matplotlib.figure import Figure

from bwkeras._experiments import UserError, datasets, files
from bwkeras._experiments.catalog import DEFAULT_NORMS, WIDTHS
from bwkeras._experiments.datasets import feeds
from bwkeras._experiments.recipes.style import training_curves
from bwkeras._experiments.training import sgd
from bwkeras._experiments.training.fitting import History
from bwkeras._experiments.training.norms import MOMENTUM, NormSpec, title
from bwref.internal import tables

FORMAT_VERSION = 1
# The paper's batch size, learning rate and momentum.
_MLP_SGD, _CONVOLUTIONAL_SGD = (1024, 1.0, 0.0), (256, 0.1, 0.9)
_RESULTS = "results.json"
_CURVES = "curves.png"
_SETTINGS = ("epochs", "batch_size", "learning_rate", "sgd_momentum", "seed")


@dataclass
class TrainingResults:
    """One model trained once per norm. `histories` fills up as the norms finish."""

    data: datasets.Dataset
    settings: sgd.Regimen
    norms: list[NormSpec]
    network: sgd.Network
    histories: dict[NormSpec, History] = field(default_factory=dict)

    def document(self) -> files.Json:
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
            "versions": files.versions(),
            "runs": [_run_document(norm, history) for norm, history in self.histories.items()],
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


def run(arguments: argparse.Namespace) -> None:
    """Check everything that can be checked, then train, saving after each norm."""
    norms = list(dict.fromkeys(arguments.norm or map(NormSpec.parse, DEFAULT_NORMS)))
    name = arguments.model
    if arguments.placement and not name.startswith("resnet"):
        raise UserError("--placement applies only to --model resnet18 and resnet50")
    network = sgd.Network(name, arguments.width or WIDTHS[name], arguments.placement or "A")
    data = datasets.load(arguments.data, seed=arguments.seed, image_size=arguments.image_size)
    data = datasets.centered(data)
    if name != "mlp":
        feeds.require_images(data.input_shape, data.source)
    largest, rate, momentum = _MLP_SGD if name == "mlp" else _CONVOLUTIONAL_SGD
    batch_size = arguments.batch_size or sgd.default_batch_size(len(data.train), largest)
    if batch_size > len(data.train):
        raise UserError(
            f"--batch-size {batch_size} is more than the {len(data.train)} training samples"
        )
    epochs = arguments.epochs or sgd.default_epochs(len(data.train) // batch_size)
    rate = arguments.learning_rate or rate
    settings = sgd.Regimen(epochs, batch_size, rate, arguments.seed, momentum)
    folder = arguments.out or files.unused_folder(data.name)
    file_names = [_RESULTS, _CURVES, *map(_model_file, norms)]
    files.prepare(folder, file_names, overwrite=arguments.overwrite)

    results = TrainingResults(data, settings, norms, network)
    _introduce(results)
    try:
        for norm in norms:
            _train_and_save(norm, results, folder)
    finally:
        if results.histories:
            print(f"\n{results.to_table()}\n\nResults are in {folder}", flush=True)
    if all(history.diverged_in_epoch for history in results.histories.values()):
        raise UserError("every norm diverged: try a lower --learning-rate")
    if data.source == "digits":
        print(
            "These runs share one learning rate, and one test image is worth 0.3 points.\n"
            "For a comparison with a tuned batch norm, run:\n"
            "  bwkeras compare"
        )


def _introduce(results: TrainingResults) -> None:
    data, settings = results.data, results.settings
    classes = textwrap.shorten(", ".join(map(str, data.classes)), 80, placeholder=" ...")
    print(
        f"{data.name}: {len(data.train):,} training and {len(data.test):,} test samples of shape "
        f"{data.input_shape}\n{len(data.classes):,} classes: {classes}"
    )
    data.print_notes()
    width = results.network.width
    # Only the MLP can lack samples, since in a convolution every position is one.
    for norm in results.norms if results.network.model == "mlp" else ():
        group_size = min(norm.group_size or width, width)
        if norm.method != "bn" and settings.batch_size <= group_size:
            print(
                f"Note: {norm.name} whitens {group_size} features from {settings.batch_size} "
                "samples, a singular covariance; a larger batch or smaller group may train better."
            )
    print(
        f"Epochs {settings.epochs}, batch size {settings.batch_size}, "
        f"learning rate {settings.learning_rate:g}, seed {settings.seed}",
        flush=True,
    )


def _train_and_save(norm: NormSpec, results: TrainingResults, folder: Path) -> None:
    feed, settings = feeds.InMemory(results.data), results.settings
    model = results.network.build(feed.shape, feed.num_classes, norm, feed.scaling(), settings.seed)
    width = max(len(other.name) for other in results.norms)
    history = sgd.train(model, feed, settings, label=norm.name.rjust(width))
    if history.diverged_in_epoch is None:
        files.write(folder / _model_file(norm), model.save)
    else:
        # Under --overwrite, an earlier run's model would pass for this one's.
        (folder / _model_file(norm)).unlink(missing_ok=True)
    results.histories[norm] = history
    files.write_json(folder / _RESULTS, results.document())
    files.write(folder / _CURVES, results.figure().savefig)


def _model_file(norm: NormSpec) -> str:
    """Return the name of the file that holds the model trained with `norm`."""
    return f"{norm.name}.keras"


def _run_document(norm: NormSpec, history: History) -> files.Json:
    finished = history.diverged_in_epoch is None
    return {
        "norm": norm.name,
        "method": norm.method,
        "group_size": norm.group_size,
        "epsilon": norm.epsilon,
        "status": "finished" if finished else "diverged",
        "model": _model_file(norm) if finished else None,
        **asdict(history),
    }

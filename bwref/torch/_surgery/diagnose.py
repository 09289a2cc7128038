"""`diagnose` and `Report.apply` for PyTorch modules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from bwref._arrays.torch_private import BatchNorm
from bwref._tools import diagnosis
from bwref.torch._family import PerExampleWhitening
from bwref.torch._fitted import PatchWhitening, Whitening
from bwref.torch._surgery import norms, tree
from bwref.torch._surgery.adapter import TorchAdapter, left_unchanged, seeded
from bwref.torch._surgery.convert import convert
from bwref.torch._surgery.data import first_batches, joined
from bwref.torch._surgery.recalibrate import running_norms


def diagnose(
    module: nn.Module, data: Any, *, batch_size: int, num_batches: int = 16, rng: Any = 0
) -> diagnosis.Report:
    """Measure what each batch norm and `BatchWhitening` of a module sees.

    The module runs on random batches in ``eval()``, and once more in ``train()`` with the norms
    still on their running statistics, which shows what dropout does. The module and the global
    random state are left unchanged.

    It measures what `bwkeras.diagnose` does, and needs no Keras. A norm without running statistics,
    or with an unknown ``forward``, is left out with a note.

    Args:
        module: Any module with batch norms.
        data: Inputs, as for `recalibrate`, with the examples on the first axis. Only the start of
            a ``DataLoader`` is read, and at most 1 GiB, so shuffle it. Its batches may have any
            size.
        batch_size: The batch size that the module is, or will be, trained with, per process.
        num_batches: How many batches the SND is measured over.
        rng: A seed or generator for drawing the batches, as for ``numpy.random.default_rng``.

    Returns:
        A `bwref.Report`, which prints as a table, shows in a notebook, plots and saves.

    Example:
        >>> import torch
        >>> from torch import nn
        >>> model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm1d(8, momentum=1))
        >>> _ = model(x := torch.randn(2000, 8))
        >>> layer = diagnose(model, x, batch_size=256).layers[0]
        >>> layer.rank, round(layer.variance_shift), layer.shift_cause
        (8, 2, 'dropout')
    """
    wanted = diagnosis.examples_wanted(batch_size, num_batches)
    adapter, measured = TorchAdapter(module), _measurable(module)
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise ValueError(f"{adapter.label} has lazy parts with no size yet: call it once")
    with seeded(0):
        examples = joined(first_batches(module, data, wanted))
        in_training, like = _modes_with_dropout(module), tree.typical_tensor(module)

        def run(rows: NDArray[np.intp], with_dropout: bool) -> None:
            for each, mode in in_training.items():
                each.training = mode and with_dropout
            adapter.run(examples.take(rows).to(like))

        per_example = tree.find(module, PerExampleWhitening)
        report = diagnosis.diagnose(
            adapter,
            measured,
            run,
            name=type(module).__name__,
            total=examples.size,
            batch_size=batch_size,
            num_batches=num_batches,
            rng=rng,
            per_example=per_example,
        )
    left_out = [
        f"{path} is left out: it has no running statistics, or a `forward` of its own."
        for path in tree.find(module, BatchNorm)
        if path not in measured and path not in per_example
    ]
    return replace(report, notes=(*report.notes, *left_out))


def _measurable(module: nn.Module) -> dict[str, Any]:
    found = {
        path: norm
        for path, norm in running_norms(module).items()
        if not (isinstance(norm, PerExampleWhitening) or norms.has_own_forward(norm))
    }
    if not (found or tree.find(module, (Whitening, PatchWhitening))):
        raise ValueError(
            f"The {type(module).__name__} has no batch norm or BatchWhitening with running "
            "statistics and the usual `forward`"
        )
    return found


def _modes_with_dropout(module: nn.Module) -> dict[nn.Module, bool]:
    """Each part's ``training`` flag while the module trains, but False for the norms."""
    with left_unchanged(module):
        if not module.training:  # Otherwise a part that is in `eval()` is meant to stay so.
            module.train()
        return {x: x.training and not isinstance(x, BatchNorm) for x in module.modules()}


@diagnosis.follow.register(nn.Module)
def _follow(
    module: nn.Module, reports: Sequence[diagnosis.LayerReport], data: Any, **arguments: Any
) -> Any:
    changes = diagnosis.changes(reports, TorchAdapter(module), _measurable(module))
    if not changes:
        return tree.rebuilt(module, {})
    if len(changes) > 1 and isinstance(data, Iterator):
        data = first_batches(module, data, diagnosis.KEPT_EXAMPLES)
    for (method, size), paths in changes.items():
        module = convert(module, paths, data=data, method=method, group_size=size, **arguments)
    return module

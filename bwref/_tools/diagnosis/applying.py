"""Carrying out a diagnosis's suggestions."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import singledispatch
from typing import Any

from bwref._arrays.checks import listing
from bwref._tools.adapter import Adapter
from bwref._tools.diagnosis.findings import LayerReport

KEPT_EXAMPLES = 2**14
"""How many are kept of data that can be read only once, if it is needed more often."""


@singledispatch
def follow(model: Any, reports: Sequence[LayerReport], data: Any, **arguments: Any) -> Any:
    """A copy of ``model`` with the `changes`, for which `convert` also gets ``arguments``.

    Each framework registers how to make that.
    """
    raise TypeError(
        f"`model` must be the model that was diagnosed. Received: {type(model).__name__}"
    )


def changes(
    reports: Sequence[LayerReport], adapter: Adapter, norms: Mapping[str, Any]
) -> dict[tuple[str, int], list[str]]:
    """For each method and group size, the paths of the batch norms that should get them."""
    most_cautious = {}
    for report in sorted(reports, key=lambda each: -each.suggestion.group_size):
        path = report.name if report.name in norms else re.sub(r" \(call \d+\)$", "", report.name)
        if path not in norms or adapter.view(norms[path]).groups.features != report.features:
            raise ValueError(
                f"The report is of another model: this one has no norm layer {path!r} with "
                f"{report.features} features"
            )
        most_cautious[path] = report

    wanted: dict[tuple[str, int], list[str]] = defaultdict(list)
    unheeded: list[str] = []
    batch_norms = adapter.batch_norms()
    for path, report in most_cautious.items():
        setting = (report.suggestion.method, report.suggestion.group_size)
        if setting != (report.method, report.group_size) and not adapter.is_frozen(path):
            (wanted[setting] if path in batch_norms else unheeded).append(path)
    if unheeded:
        warnings.warn(
            f"{listing(unheeded)} already whiten, and keep their settings. To follow their "
            "suggestions, change them where the model is built.",
            stacklevel=5,
        )
    return wanted

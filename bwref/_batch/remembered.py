"""The G of a layer's last eager inference, so that the next call need not derive it again."""

from collections.abc import Callable
from typing import NamedTuple

from bwref._arrays.namespaces import Array, Namespace
from bwref._batch.running import State, estimated_whitening
from bwref._batch.settings import Settings


class _Entry(NamedTuple):
    settings: Settings
    is_source: Callable[[Array], bool]
    whitening: Array


class RememberedWhitening:
    """`estimated_whitening`, derived again only when the settings or the running matrices differ.

    It goes by their values, since a framework has ways to write a variable that leave no trace.
    Being neither a variable nor a container, it is not saved with the layer.
    """

    def __init__(self) -> None:
        self._entry: _Entry | None = None

    def __call__(self, xp: Namespace, settings: Settings, state: State) -> Array:
        if settings.estimate == "whitening" or not xp.is_plain(state.matrix):
            return estimated_whitening(xp, settings, state)
        entry = self._entry  # Another thread may replace it.
        if entry and entry.settings == settings and entry.is_source(state.matrix):
            return entry.whitening
        whitening = estimated_whitening(xp, settings, state)
        if xp.is_plain(whitening):
            self._entry = _Entry(settings, xp.recognizer(state.matrix), whitening)
        return whitening

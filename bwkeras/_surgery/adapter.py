"""A Keras model as the shared tools see it: finding its norms, and running it under watch."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras

from bwkeras._backends.streams import Stream
from bwkeras._inspect import data as model_data
from bwkeras._inspect.layers import find, left_unchanged, require_usable, wrapping
from bwkeras._inspect.norms import KerasNorm, white_rows
from bwkeras._surgery import graph
from bwkeras.layers import PatchWhitening
from bwkeras.layers._fitted import FittedLayer
from bwkeras.layers._inputs import ragged_values, require_whole_samples
from bwref.internal import adapter, namespace_of


class KerasAdapter:
    """The `bwref._tools.adapter.Adapter` of Keras."""

    layer_class: type = keras.Layer
    batch_norm, selector = "BatchNormalization layer", "layers"

    def __init__(self, model: keras.Model) -> None:
        require_usable(model)
        self._model, self.label = model, f"The model {model.name!r}"
        self._layers = find(model, keras.Layer)

    def batch_norms(self) -> dict[str, Any]:
        kind = keras.layers.BatchNormalization
        return {path: layer for path, layer in self._layers.items() if isinstance(layer, kind)}

    def named(self, name: str) -> list[Any]:
        return [layer for path, layer in self._layers.items() if name in (path, layer.name)]

    def is_frozen(self, path: str) -> bool:
        return not self._layers[path].trainable

    def obstacle(self, norm: Any) -> str | None:
        if type(norm).call is keras.layers.BatchNormalization.call:
            return None
        return "has a `call` of its own, which BatchWhitening would not repeat"

    def operations(self) -> list[adapter.Operation]:
        return graph.operations(self._model)

    def learns_from_pixels(self) -> bool:
        convolutions = [x for x in find(self._model, keras.layers.Conv2D).values() if x.built]
        channels = (x.kernel.shape[-2] * x.groups for x in convolutions)
        has_stem = find(self._model, PatchWhitening)
        return not has_stem and any(each <= adapter.COLOR_CHANNELS for each in channels)

    def view(self, norm: Any) -> KerasNorm:
        return KerasNorm(norm)

    @contextmanager
    def watching(self, norms: Mapping[str, Any], observe: adapter.Observe) -> Iterator[None]:
        paths = {layer: path for path, layer in norms.items()}

        def wrapper(
            layer: Any, call: Any, inputs: Any, training: Any = None, mask: Any = None
        ) -> Any:
            values = ragged_values(inputs)
            if not namespace_of(values).is_concrete(values):
                raise ValueError(
                    f"The input of {paths[layer]!r} cannot be read, since the layer is called "
                    "inside traced code, such as a tf.function or a recurrent cell under JAX"
                )
            require_whole_samples(layer, inputs, mask)
            observe(paths[layer], values, ragged_values(mask))
            return call(inputs, training=False, **({} if mask is None else {"mask": mask}))

        with wrapping(paths, wrapper), left_unchanged(self._model):
            yield

    def watching_fitted(self, observe: adapter.ObserveFitted) -> AbstractContextManager[None]:
        paths = {layer: path for path, layer in find(self._model, FittedLayer).items()}

        def wrapper(layer: Any, call: Any, inputs: Any) -> Any:
            y = ragged_values(outputs := call(inputs))
            if namespace_of(y).is_concrete(y):
                observe(paths[layer], *white_rows(layer, inputs, y))
            return outputs

        return wrapping(paths, wrapper)

    def examples(self, batch: Any) -> int:
        return model_data.examples_in(batch)

    def run(self, batch: Any) -> None:
        self._model(batch, training=False)


def with_progress(stream: Stream, verbose: bool) -> Iterator[Any]:
    """The stream's batches, with a progress bar if ``verbose``."""
    bar = keras.utils.Progbar(stream.length, verbose=int(verbose), unit_name="batch")
    number = 0
    for number, batch in enumerate(stream.batches, 1):
        yield batch
        bar.update(number)
    if number and number != stream.length:
        bar.update(number, finalize=True)

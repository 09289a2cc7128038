"""The smallest framework that the shared tools can work on: NumPy functions in a row."""

import copy
from contextlib import contextmanager, nullcontext

import numpy as np

import bwref
from bwref._arrays.namespaces import namespace_of
from bwref._batch import step
from bwref._batch.settings import Settings
from bwref._tools import checking
from bwref._tools.adapter import Operation
from bwref._tools.views import NormVariables, NormView


class Layer:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


class Dropout(Layer):
    def __init__(self):
        self.rng, self.training = np.random.default_rng(1), False

    def __call__(self, x):
        return 2 * x * self.rng.integers(2, size=x.shape) if self.training else x


class Norm(NormView, Layer):
    """Its own view. Without a method it is a batch norm."""

    frozen = False

    def __init__(self, features, method=None, *, weight=None, bias=None, **settings):
        settings = Settings(method=method or "bn", **settings)
        count, size, _ = settings.groups_of(features).shape
        spread = np.tile(np.eye(size), (count, 1, 1)) if method else np.ones(features)
        variables = NormVariables(weight, bias, np.zeros(features), spread)
        super().__init__(self, "whitening" if method else "standard", settings, variables)

    def __call__(self, x):
        weight, bias, mean, spread, _ = self.variables
        if self.kind == "whitening":
            state = bwref.RunningState(mean, spread)
            return step.infer(namespace_of(x), self.settings, x, weight, bias, state)
        y = (x - mean) / np.sqrt(spread + self.settings.epsilon)
        return y if weight is None else y * weight + bias

    def to_numpy(self, tensor):
        return np.asarray(tensor)

    def write(self, variable, values):
        variable[...] = values

    def on_device(self, values):
        return namespace_of(values), values

    def measure(self, inputs, mask):
        return step.measure(namespace_of(inputs), self.settings, inputs, mask)

    def stored_variables(self):
        return list(self.variables[2:4])


class Chain:
    """A model that is its own adapter."""

    layer_class, label, batch_norm, selector = Layer, "The chain", "batch norm", "layers"

    def __init__(self, **layers):
        self.layers = {k: x if isinstance(x, Layer) else Layer(x) for k, x in layers.items()}
        self.norms = {path: x for path, x in self.layers.items() if isinstance(x, Norm)}
        self._watched, self._observe = (), None

    def batch_norms(self):
        return {path: norm for path, norm in self.norms.items() if norm.kind == "standard"}

    def named(self, name):
        return [layer for path, layer in self.layers.items() if path == name]

    def is_frozen(self, path):
        return self.layers[path].frozen

    def obstacle(self, norm):
        return None if type(norm) is Norm else "is of a subclass"

    def learns_from_pixels(self):
        return False

    def operations(self):
        found = []
        for layer in self.layers.values():
            is_dropout, has_weights = isinstance(layer, Dropout), isinstance(layer, Norm)
            found.append(Operation(layer, found[-1:], is_dropout, has_weights))
        return found

    def view(self, norm):
        return norm

    def state(self):
        return copy.deepcopy([norm.stored_variables() for norm in self.norms.values()])

    @contextmanager
    def watching(self, norms, observe):
        self._watched, self._observe, before = norms, observe, self.state()
        try:
            yield
        finally:
            self._watched = ()
            for norm, (mean, spread) in zip(self.norms.values(), before, strict=True):
                norm.variables.mean[...], norm.variables.second_moments[...] = mean, spread

    def watching_fitted(self, observe):
        return nullcontext()

    def examples(self, x):
        return len(x)

    def run(self, x, training=False):
        for path, layer in self.layers.items():
            if path in self._watched:
                self._observe(path, x, None)
            layer.training = training
            x = layer(x)
        return x


class ChainReference(checking.Reference):
    def __init__(self, chain, x):
        self._x = x
        super().__init__(chain, {layer: path for path, layer in chain.layers.items()})

    def run(self, model, layers, after_call):
        def snapshot(values):
            return checking.Snapshot(values, checking.rounding(values.dtype))

        x = self._x
        for layer in model.layers.values():
            y = layer(x)
            wanted = after_call(layer, snapshot(x), [snapshot(y)]) if layer in layers else None
            x = y if wanted is None else wanted[0]
        after_call(model, None, [snapshot(x)])

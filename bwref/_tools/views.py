"""One view of every kind of norm layer, in any framework."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bwref._arrays.groups import Groups
from bwref._arrays.namespaces import Array, Namespace, namespace_of
from bwref._batch.running import RunningState, estimated_whitening, state_of
from bwref._batch.settings import Settings
from bwref._batch.shrinkage import shrunk
from bwref._batch.steering import Steering, at_rest, batch_weight
from bwref._matrices.moments import Moments

Values = NDArray[Any]
Kind = Literal["standard", "whitening", "switchable"]


class NormVariables(NamedTuple):
    """A norm's variables in its framework. It may lack the first two, and the last."""

    weight: Any
    bias: Any
    mean: Any
    second_moments: Any  # a standard norm's variances, or each group's Σ or G
    steering: Any = None


class NormView(ABC):
    """A built norm layer, as ``y = W G (x − mean) + β``. It speaks NumPy, in float64."""

    def __init__(
        self, layer: Any, kind: Kind, settings: Settings, variables: NormVariables
    ) -> None:
        self.layer, self.kind, self.settings, self.variables = layer, kind, settings, variables
        size = 1 if kind == "standard" else variables.second_moments.shape[-1]
        self.groups = Groups(int(variables.mean.shape[0]), int(size))

    # What each framework adds

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Values:
        """The values of a tensor or a variable."""

    @abstractmethod
    def write(self, variable: Any, values: Values) -> None: ...

    @abstractmethod
    def on_device(self, values: Values) -> tuple[Namespace, Array]:
        """A tensor with the device and dtype that the layer computes in, and its namespace."""

    @abstractmethod
    def measure(self, inputs: Any, mask: Any) -> Moments:
        """A batch's moments, measured on its device, so that only the small matrices leave it."""

    @abstractmethod
    def stored_variables(self) -> list[Any]:
        """All that `store` may write to."""

    # What follows from that

    def read(self, tensor: Any) -> Values:
        """A copy in float64."""
        return self.to_numpy(tensor).astype(np.float64)

    def mean(self) -> Values:
        return self.read(self.variables.mean)

    def second_moments(self) -> Values:
        return self.read(self.variables.second_moments)

    def recovery(self) -> tuple[Values, Values]:
        """W and β, which are ones and zeros for a layer that has none."""
        weight, bias, features = self.variables.weight, self.variables.bias, self.groups.features
        return (
            np.ones(features) if weight is None else self.read(weight),
            np.zeros(features) if bias is None else self.read(bias),
        )

    def variance(self) -> Values | None:
        """Each feature's running variance plus ε, or None if only G is averaged."""
        if self.kind == "standard":
            return self.second_moments() + self.settings.epsilon
        if self.settings.estimate == "whitening":
            return None
        return np.diagonal(self.second_moments(), axis1=1, axis2=2).ravel()[: self.groups.features]

    def covariance(self) -> Values:
        """Each group's running Σ. If only G is averaged, the Σ that G whitens exactly."""
        if self.settings.estimate == "covariance":
            return self.second_moments()
        inverse = np.linalg.inv(self.second_moments())
        return np.asarray(inverse @ inverse.swapaxes(1, 2))

    def whitening(self) -> Values:
        """Each group's G at inference, with the roundings that the layer itself makes."""
        if self.kind == "standard":
            return (self.second_moments()[:, None, None] + self.settings.epsilon) ** -0.5
        xp, matrix = self.on_device(self.second_moments())
        return self.read(estimated_whitening(xp, self.settings, RunningState(self.mean(), matrix)))

    def usual_samples(self) -> float:
        """How many samples the layer's training batches have, or 0 if it does not know."""
        if self.variables.steering is None:
            return 0.0
        samples = Steering(*self.read(self.variables.steering)).usual_samples.max()
        return min(float(samples), 2.0**32)  # It may have overflowed in half precision.

    def has_only_copied_weights(self) -> bool:
        """Whether it has trained weights, but never saw the batches that its shrinkage goes by."""
        if self.settings.shrinkage != "auto" or self.usual_samples() or self.mean().any():
            return False
        return bool(self.recovery()[1].any())

    def last_weights(self) -> Values:
        """The weight that each group's average gave its last batch; shape (groups, 1, 1)."""
        if not isinstance(momentum := self.settings.momentum, str):
            return np.full((self.groups.count, 1, 1), 1 - momentum)
        steering = Steering(*self.read(self.variables.steering))
        weights = np.asarray(batch_weight(namespace_of(steering.weight), steering))
        return weights[:: self.groups.size, None, None]

    def training_settings(self, samples: float) -> Settings:
        """The settings that training on batches of ``samples`` goes by.

        With 0, the layer has not trained with a shrinkage of "auto". Its weights may be from before
        there was any, so it gets none.
        """
        unknown = self.settings.shrinkage == "auto" and not samples
        return replace(self.settings, shrinkage=0) if unknown else self.settings

    def store(self, moments: Moments, batches: int = 0, samples: float | None = None) -> None:
        """Set the running statistics to those of so many batches, which have these moments.

        They are shrunk as in training, whose batches have ``samples``, or else the usual number.
        """
        samples = self.usual_samples() if samples is None else samples
        settings, (_, mean, second_moments) = self.training_settings(samples), moments
        if self.kind == "standard":
            second_moments = second_moments[:, 0, 0]
        else:
            # On the device, since the ridge depends on the precision there.
            xp, covariance = self.on_device(second_moments)
            count = xp.array_like(samples, covariance)
            if self.kind == "whitening":
                matrices = state_of(xp, settings, Moments(count, mean, covariance)).matrix
            else:
                matrices = shrunk(xp, settings.shrinkage, self.groups, count, covariance)
            second_moments = self.read(matrices)
        self.write(self.variables.mean, mean)
        self.write(self.variables.second_moments, second_moments)
        if self.variables.steering is not None:
            ridged = moments.covariance + settings.epsilon * np.eye(self.groups.size)
            steering = at_rest(namespace_of(mean), mean, ridged, samples)
            self.write(self.variables.steering, np.asarray(steering))

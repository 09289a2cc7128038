"""Norms by name, such as `zca-16`, with the settings of the paper's classifiers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bwref.internal import canonical_name

MOMENTUM = 0.9
ITERATIONS = 5


@dataclass(frozen=True)
class NormSpec:
    """A method and a group size. Two spellings of the same norm compare equal."""

    name: str = field(compare=False)
    method: str
    group_size: int | None

    @classmethod
    def parse(cls, text: str) -> "NormSpec":
        """Read `METHOD` or `METHOD-GROUPSIZE`, or raise `ValueError`.

        >>> NormSpec.parse("CD-16")
        NormSpec(name='cd-16', method='cholesky', group_size=16)
        >>> NormSpec.parse("itn-cor")
        NormSpec(name='itn-cor', method='itn-cor', group_size=None)
        """
        name = text.lower()
        spelling, *sizes = re.split(r"-(?=[^a-z]*$)", name, maxsplit=1)
        try:
            method = canonical_name(spelling)
        except ValueError as error:
            raise ValueError(
                f"{text!r} is not METHOD or METHOD-GROUPSIZE, as in zca-16. {error}"
            ) from error
        if not sizes:
            return cls(name, method, None)
        if method == "bn":
            raise ValueError(f"{text!r}: bn has no groups, so write just bn")
        if not (size := sizes[0]).isdecimal() or int(size) < 1:
            raise ValueError(f"{text!r}: the group size must be a positive integer, as in zca-16")
        return cls(name, method, int(size))

    @property
    def epsilon(self) -> float:
        """The authors' ridge: larger for the methods that decompose the covariance."""
        return 1e-5 if self.method in ("bn", "itn", "itn-cor") else 1e-3

    def layer(
        self,
        recovery: str | None = None,
        *,
        momentum: float = MOMENTUM,
        iterations: int = ITERATIONS,
        synchronized: bool = False,
        whitening: Callable[..., Any] | None = None,
    ) -> Any:
        """Return a new layer. The `bn` baseline is Keras's own, unless it has to color.

        `whitening` stands in for `BatchWhitening` in every method but `bn`.
        """
        # Not at the top: the command line reads a norm's name before it loads a framework.
        import keras

        from bwkeras.layers import BatchWhitening

        common: dict[str, Any] = {
            "momentum": momentum,
            "epsilon": self.epsilon,
            "synchronized": synchronized,
        }
        common |= dict.fromkeys(("center", "scale"), recovery is not None)
        if self.method == "bn" and recovery != "coloring":
            return keras.layers.BatchNormalization(**common)
        return (whitening if whitening and self.method != "bn" else BatchWhitening)(
            method=self.method,
            group_size=self.group_size,
            shrinkage=0,
            iterations=iterations,
            recovery=recovery or "scale_shift",
            **common,
        )


def title(name: str) -> str:
    """A norm's name as the paper writes it.

    >>> title("itn-64"), title("zca"), title("itn-cor-16")
    ('ItN-64', 'ZCA', 'ItN-cor-16')
    """
    return name.upper().replace("ITN", "ItN").replace("-COR", "-cor")

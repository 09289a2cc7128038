"""Iterative normalization (ItN): T Newton steps towards ZCA.

It is defined by ``N = Σ / tr Σ``, ``P₀ = I``, ``Pₖ = (3 Pₖ₋₁ − Pₖ₋₁³ N) / 2`` and
``G = P_T / √tr Σ``, a recurrence that amplifies rounding errors until it overflows. The form in
`newton_schulz` is the same function, and stable.
"""

from bwref._arrays.namespaces import Arithmetic, Array
from bwref._matrices.methods import newton_schulz
from bwref._matrices.methods.base import Method
from bwref._matrices.methods.newton_schulz import Iterated, Steps


def _amplifies_rounding(iterations: int) -> bool:
    # A step multiplies a small eigenvalue by 2.25, so eight leave float32's errors below 1e-3.
    return iterations > 8


def forward(xp: Arithmetic, covariance: Array, iterations: int) -> tuple[Array, Iterated]:
    widen = xp.widen if _amplifies_rounding(iterations) else xp.for_multi_dot
    saved = newton_schulz.forward(xp, widen(covariance), [1] * iterations)
    return saved.whitening, saved


def backward(xp: Arithmetic, d_whitening: Array, saved: Iterated) -> Array:
    return newton_schulz.backward(xp, d_whitening, saved, [1] * len(saved.steps.factors))


def forward_at_fixed_trace(
    xp: Arithmetic, covariance: Array, iterations: int
) -> tuple[Array, Steps]:
    whitening, saved = forward(xp, covariance, iterations)
    return whitening, saved.steps


def backward_at_fixed_trace(xp: Arithmetic, d_whitening: Array, saved: Steps) -> Array:
    return newton_schulz.backward_at_fixed_trace(xp, d_whitening, saved, [1] * len(saved.factors))


METHOD = Method(forward, backward, needs_definite=_amplifies_rounding)
AT_FIXED_TRACE = Method(
    forward_at_fixed_trace, backward_at_fixed_trace, needs_definite=_amplifies_rounding
)
"""A cheaper form for matrices whose trace cannot change, as a correlation matrix's."""

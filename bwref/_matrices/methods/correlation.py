"""Any method applied to the correlation matrix, so that no feature's unit matters.

With ``s = diag(Σ)^(-1/2)`` and the correlation matrix ``R = s Σ s``, the whitening matrix is
``G = method(R) s``: standardize each feature, as batch normalization does, and then whiten.

Only sums and entrywise operations are added to the method's own, so whatever runs as one fused
kernel without them still does.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods.base import Method


class _Saved(NamedTuple):
    scales: Array  # s on the diagonal of a matrix, since a fused kernel stores no single rows
    correlation: Array
    whitening: Array
    inner: Any  # what the method itself saved


def on_correlation(method: Method) -> Method:
    """``method``, run on standardized features."""
    forward, backward = partial(_forward, method), partial(_backward, method)
    return replace(method, forward=forward, backward=backward)


def _forward(
    method: Method, xp: Namespace, covariance: Array, iterations: int
) -> tuple[Array, _Saved]:
    identity = xp.identity(covariance.shape[-1], covariance)
    # Computed in float32, R would gather more rounding errors than its ridge covers.
    wide = xp.widen(covariance) if method.needs_definite(iterations) else covariance
    unit = xp.cast(identity, wide.dtype)
    variances = xp.sum(wide * unit, axis=-1, keepdims=True)
    # Only the padding of a smaller last group has no variance. It stays zero in R.
    real = xp.cast(variances > 0, wide.dtype)
    column = real / xp.sqrt(variances + (1 - real))
    row = xp.matrix_transpose(column)
    correlation = xp.where(identity > 0, real * unit, wide * (column * row))

    # The method judges ties by its input's precision, which must be the covariance's.
    inner_whitening, inner = method.forward(xp, xp.cast(correlation, covariance.dtype), iterations)
    whitening = xp.cast(inner_whitening, wide.dtype) * row
    return whitening, _Saved(column * unit, correlation, whitening, inner)


def _backward(method: Method, xp: Namespace, d_whitening: Array, saved: _Saved) -> Array:
    """``dΣ = s (dR − diag(d log s) / 2) s``, where s reaches the loss through both R and G."""
    scales, correlation, whitening, inner = saved
    column = xp.sum(scales, axis=-1, keepdims=True)
    row = xp.matrix_transpose(column)
    d_whitening = xp.cast(d_whitening, whitening.dtype)
    d_correlation = xp.cast(method.backward(xp, d_whitening * row, inner), whitening.dtype)

    through_correlation = (d_correlation + xp.matrix_transpose(d_correlation)) * correlation
    through_whitening = xp.matrix_transpose(d_whitening * whitening)
    d_log_scales = xp.sum(through_correlation + through_whitening, axis=-1, keepdims=True)
    identity = xp.identity(scales.shape[-1], scales)
    return (d_correlation - 0.5 * d_log_scales * identity) * column * row

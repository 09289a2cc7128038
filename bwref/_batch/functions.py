"""Whitening a batch by its own statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bwref._arrays.inputs import as_array, read
from bwref._arrays.namespaces import namespace_of
from bwref._batch import step
from bwref._batch.settings import DEFAULT_METHOD, Settings, warn_if_few_samples
from bwref._batch.step import Saved, plan_for
from bwref._matrices.methods import METHODS
from bwref._matrices.moments import Moments
from bwref._matrices.ridge import is_not_covariance
from bwref._matrices.solve import whitening_of_stack
from bwref._naming import published_as
from bwref._passes import choose


def whiten(
    x: Any,
    method: str,
    *,
    axis: int = -1,
    group_size: int | None = None,
    epsilon: float = 1e-3,
    iterations: int = 5,
    shrinkage: float | str | None = 0,
) -> Any:
    """Centre and whiten a batch by its own statistics, as the layer does in training.

    With samples as rows, each group gets ``xc = x − mean``, ``Σ = xcᵀ xc / m + ridge`` and
    ``y = xc Gᵀ``, where G is the `whitening_matrix` of Σ. In every framework, reverse-mode
    differentiation uses the pullback of `whiten_vjp`.

    Args:
        x: An array of rank 2 or more. Every position on the axes other than ``axis`` is a sample.
        method: ``"bn"``, ``"pca"``, ``"zca"``, ``"cholesky"`` (or ``"cd"``) or ``"itn"`` (or
            ``"iternorm"``), in any letter case. ``"pca-cor"``, ``"zca-cor"`` and ``"itn-cor"``
            standardize the features first, so that their units make no difference.
            `register_method` adds more.
        axis: The feature axis.
        group_size: Consecutive features whitened together; the last group may be smaller.
            None, or more than there are, means one group.
        epsilon: The ridge on the diagonal of Σ. It is raised where rounding errors would swamp it.
        iterations: ItN's number of Newton steps.
        shrinkage: A number s multiplies each correlation by ``1 − s``, before the ridge is added.
            ``"auto"`` multiplies it by ``m / (m + 4 g)`` in a group of g features, so that a small
            batch is hardly more than standardized. Below 8 samples, ``32 / m`` stands for the 4.
            None means what it does in the layers: ``"auto"`` for ``"itn-cor"``, and otherwise 0.

    Returns:
        An array of the shape, library, device and floating-point dtype of ``x``.

    Example:
        >>> import numpy as np
        >>> x = np.random.default_rng(0).normal(size=(500, 2)) @ [[2.0, 1.0], [0.0, 1.0]]
        >>> y = whiten(x, "zca", epsilon=0)
        >>> np.allclose(y.T @ y / 500, np.eye(2))
        True
    """
    given = read("x", x)
    settings = Settings(method, axis, group_size, epsilon, iterations, shrinkage)
    warn_if_few_samples(settings, given.array.shape)
    return given.result(step.whiten_batch(given.xp, settings, given.array)[0])


def whiten_vjp(
    x: Any,
    method: str,
    *,
    axis: int = -1,
    group_size: int | None = None,
    epsilon: float = 1e-3,
    iterations: int = 5,
    shrinkage: float | str | None = 0,
) -> tuple[Any, Callable[[Any], Any]]:
    """`whiten`, together with its backward pass.

    For each group, ``dx = (dy − mean dy) G + xc (dΣ + dΣᵀ) / m``, where the method gives dΣ from
    ``dG = dyᵀ xc``.

    Returns:
        ``y`` and ``pullback``. Given the gradient ``dy`` of a loss with respect to ``y``,
        ``pullback(dy)`` is its gradient with respect to ``x``. It may be called many times. All
        these arrays have the shape of ``x``.

    Example:
        >>> import numpy as np
        >>> y, pullback = whiten_vjp(np.random.default_rng(0).normal(size=(32, 4)), "zca")
        >>> np.allclose(pullback(np.ones_like(y)), 0)  # the sum of y is always zero
        True
    """
    given = read("x", x)
    settings = Settings(method, axis, group_size, epsilon, iterations, shrinkage)
    if METHODS[settings.method].needs_autodiff and not given.xp.differentiates:
        raise ValueError(
            f"The method {method!r} was registered without `backward`, and this array library "
            "cannot differentiate it. Register one, or pass a framework's tensor."
        )
    plan = plan_for(given.xp, settings, given.array)
    warn_if_few_samples(settings, given.array.shape)

    def forward(x: Any) -> tuple[Any, Saved]:
        saved, _ = plan.prepare(x)
        return plan.output(saved), saved

    def backward(dy: Any, saved: Saved) -> tuple[Any, None]:
        return plan.backward(dy, saved)[0], None

    # The passes may keep the batch itself, which the caller is free to overwrite.
    y, saved = given.xp.run_step(forward, given.array + 0)

    def pullback(dy: Any) -> Any:
        upstream = given.companion("dy", dy, tuple(given.array.shape))
        return given.result(given.xp.run_step(backward, upstream, saved)[0])

    return given.result(y), pullback


def whitening_matrix(covariance: Any, method: str, *, iterations: int = 5) -> Any:
    """The matrix G that whitens a centred column x of covariance Σ, as ``y = G x``.

    With ``Σ = D Λ Dᵀ = L Lᵀ``, G is ``diag(Σ)^(-1/2)`` for BN, ``Λ^(-1/2) Dᵀ`` for PCA,
    ``D Λ^(-1/2) Dᵀ`` for ZCA and ``L⁻¹`` for Cholesky. ItN takes ``iterations`` Newton steps
    towards ZCA's. A ``-cor`` method is its namesake's G of the correlation matrix, times BN's.
    PCA's eigenvalues descend, and each eigenvector's first entry of largest magnitude is positive.

    Args:
        covariance: Symmetric positive definite matrices, of shape (..., g, g). No ε is added, but
            one that is singular to working precision gets a small relative ridge.
        method: As for `whiten`.
        iterations: ItN's number of Newton steps.

    Returns:
        Shape (..., g, g). A matrix with a non-finite entry gives NaN.

    Raises:
        ValueError: If a matrix is not a covariance. JAX's values cannot be inspected under
            ``jit``, so there that matrix gives NaN instead.

    Example:
        >>> whitening_matrix([[4.0, 0.0], [0.0, 0.25]], "cholesky").tolist()
        [[0.5, 0.0], [0.0, 2.0]]
    """
    given = read("covariance", covariance)
    xp, shape = given.xp, tuple(given.array.shape)
    settings = Settings(method=method, iterations=iterations)
    if len(shape) < 2 or shape[-1] != shape[-2] or shape[-1] == 0:
        raise ValueError(
            f"`covariance` must have shape (..., g, g). Received: covariance.shape={shape}"
        )
    invalid = is_not_covariance(xp, given.array)
    if xp.is_concrete(invalid) and bool(xp.any(invalid)):
        raise ValueError(
            "`covariance` must be symmetric and positive semi-definite, with a positive diagonal. "
            "If a feature is constant, add a small multiple of the identity."
        )
    matrices = xp.where(invalid[..., None, None], float("nan"), given.array)
    return given.result(whitening_of_stack(xp, settings, matrices))


def moments(x: Any, *, axis: int = -1, group_size: int | None = None) -> Moments:
    """The number of samples, the mean and each group's covariance ``xcᵀ xc / m``.

    The batch is centred first, so a large mean costs no accuracy. ``x``, ``axis`` and
    ``group_size`` are as for `whiten`. The results are in float32 at least.

    Example:
        >>> count, mean, covariance = moments([[0.0, 1.0], [2.0, 5.0]])
        >>> mean.tolist(), covariance.tolist()
        ([1.0, 3.0], [[[1.0, 2.0], [2.0, 4.0]]])
    """
    given = read("x", x)
    settings = Settings(method="zca", axis=axis, group_size=group_size)
    return step.measure(given.xp, settings, given.array)


@published_as("bwref.functions")
class Kernels(NamedTuple):
    """What `kernels` found.

    Attributes:
        name: The implementation, as the environment variable ``BWREF_KERNELS`` takes it.
        reason: Why it is this one.

    Example:
        >>> import bwref
        >>> bwref.kernels(np.zeros((100, 4))).name
        'portable-cpu'
    """

    name: str
    reason: str


def kernels(x: Any = None, *, axis: int = -1, group_size: int | None = 64) -> Kernels:
    """Which code would whiten a batch like ``x``, and why. ``BWREF_KERNELS`` forces a choice.

    The fused kernels run on PyTorch's or XLA's own threads. Otherwise they start as many as
    TensorFlow gives one op, or as NumPy's BLAS has. Their results do not depend on the number. They
    keep the input and no copy, so PyTorch refuses a backward pass if it was changed in place, as it
    does for its own batch norm. The Triton kernels compile during the first step. With channels
    first, they take only maps whose positions are a multiple of 16, so not 14 × 14. A compiled step
    keeps the choice of its trace.

    Args:
        x: An array of any library, whose values are not read. By default, float32 images in NumPy.
        axis: The feature axis.
        group_size: As for `whiten`. For a layer with ``recovery="coloring"``, pass None.

    Example:
        >>> kernels(np.zeros((100, 4), "float64")).reason
        'the fused passes take float32'
    """
    x = np.broadcast_to(np.float32(0), (64, 32, 32, 64)) if x is None else as_array("x", x)
    groups = Settings(method=DEFAULT_METHOD, axis=axis, group_size=group_size).groups(x.shape)
    xp = namespace_of(x)
    choice = choose(
        xp, x, x.dtype, groups.size, axis=axis, needs_each_op=xp.recorded_by(x) == "tracer"
    )
    return Kernels(choice.name, choice.reason)

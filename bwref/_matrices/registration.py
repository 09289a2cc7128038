"""Adding a user's own method to the table, once it has passed a trial on NumPy."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from array_api_compat import numpy as compat_numpy
from numpy.typing import NDArray

from bwref._arrays.checks import refuse
from bwref._arrays.namespaces import Namespace
from bwref._matrices.methods import BUILT_IN, METHODS, Method, spelling
from bwref._matrices.methods.correlation import on_correlation
from bwref._matrices.methods.trial_arrays import on_trial_arrays
from bwref._matrices.methods.user import Function, from_functions

_xp = Namespace(compat_numpy, "cpu")


def register_method(name: str, whitening: Function, backward: Function | None = None) -> None:
    """Make a whitening method of your own available wherever a ``method`` is named.

    It gets the ridge, groups, masks, replicas and moving statistics of the built-in ones. The name
    with ``"-cor"`` appended runs it on standardized features. Saved models hold only the name, so
    register it again before loading one. :doc:`/reference/methods` lists what ``xp`` offers.

    ``xp.linalg.eigh`` raises eigenvalues within rounding of zero to a small positive number. Its
    backward pass moves tied ones slightly apart, which gives an approximate gradient in place of
    NaN. Second derivatives work with or without ``backward``. The functions are not fused: they
    run one operation at a time unless the framework compiles them.

    Args:
        name: Words of letters and digits, joined by ``-`` or ``_``. It can be registered again, as
            when a notebook's cell is rerun, only for a function that gives the same matrices.
        whitening: ``(xp, covariance) -> G``, for a stack (..., g, g) of any size g. The covariances
            hold the ridge, are positive definite, and are float64 where the device has it. G has
            their shape and dtype, and must depend on nothing else.
        backward: ``(xp, covariance, G, dG) -> dΣ``, where dX is a loss's gradient with respect to
            X. Only the symmetric part of dΣ counts. With None, the framework runs ``whitening``
            again to differentiate it, and `whiten_vjp` refuses NumPy arrays.

    Raises:
        ValueError: If the name is taken, or if a trial on small NumPy matrices finds a wrong shape,
            a result that is not finite, an operation that not every library has, or a ``backward``
            that finite differences contradict.

    Example:
        >>> import bwref
        >>> register_method("my-cd", lambda xp, cov: xp.linalg.inv(xp.linalg.cholesky(cov)))
        >>> x = np.random.default_rng(0).normal(size=(100, 4))
        >>> np.allclose(bwref.whiten(x, "my-cd"), bwref.whiten(x, "cholesky"))
        True
    """
    key = _checked_name(name)
    if not callable(whitening):
        raise refuse("whitening", whitening, "a function of (xp, covariance)")
    if not (backward is None or callable(backward)):
        raise refuse("backward", backward, "a function of (xp, covariance, G, dG), or None")

    method, rng = from_functions(whitening, backward), np.random.default_rng(0)
    on_trial = from_functions(on_trial_arrays(whitening), backward and on_trial_arrays(backward))
    # Each axis has a length of its own, so that a wrong broadcast fails.
    roots = rng.normal(size=(2, 3, 4, 6)) * np.geomspace(1e-3, 1, 6).reshape(2, 3, 1, 1)
    covariances = _gram(roots)
    matrices = _run(on_trial, covariances)
    if not np.isfinite(matrices).all():
        raise ValueError("`whitening` gave NaN or infinity for a positive definite covariance.")
    if not _agree(matrices, [[_run(method, each) for each in row] for row in covariances]):
        raise ValueError(
            "`whitening` gave another result for a covariance alone than in a stack. Sum over the "
            "last two axes only, and use no random numbers."
        )
    if backward is not None:
        _check_backward(on_trial, roots, rng)
    # Layers and traces that exist already would mix the two functions' results.
    if key in METHODS and not _are_the_same(method, METHODS[key], rng):
        raise ValueError(
            f"The name {name!r} is taken by a method that gives other matrices. Choose a new name, "
            "or restart Python."
        )
    METHODS.update({key: method, f"{key}-cor": on_correlation(method)})


def _checked_name(name: object) -> str:
    key = spelling(name)
    if key in BUILT_IN:
        raise ValueError(f"The name {name!r} is taken by a built-in method. Choose another.")
    # It becomes a part of the keys in stored states. In "zca-16", the number is a group size.
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", key) or re.search(r"-(\d+|cor)$", key):
        allowed = "words of letters and digits joined by '-', the last neither a number nor 'cor'"
        raise refuse("name", name, allowed)
    return key


def _check_backward(method: Method, roots: NDArray[Any], rng: np.random.Generator) -> None:
    """Compare the slope of ``sum(dG ∘ G)`` in a random direction with a central difference."""
    step = 1e-6 * np.abs(roots) * rng.normal(size=roots.shape)
    ahead, behind = _gram(roots + step), _gram(roots - step)
    matrices, saved = method.forward(_xp, _gram(roots), 0)
    # In units of G, so that every matrix of the stack counts alike.
    sizes = np.abs(np.asarray(matrices)).max(axis=(-2, -1), keepdims=True)
    d_whitening: Any = rng.normal(size=matrices.shape) / np.where(sizes > 0, sizes, 1)
    changes = d_whitening * (_run(method, ahead) - _run(method, behind))
    predicted = np.asarray(method.backward(_xp, d_whitening, saved)) * (ahead - behind)
    expected, found = changes.sum(axis=(-2, -1)), predicted.sum(axis=(-2, -1))
    error, size = np.linalg.norm(found - expected), np.linalg.norm(expected)
    if not error <= 1e-4 * size:
        raise ValueError(
            f"`backward` is not the gradient of `whitening`: it is off by {error:.1e} where finite "
            f"differences give a change of {size:.1e}. Leave it out to let the framework derive it."
        )


def _are_the_same(first: Method, second: Method, rng: np.random.Generator) -> bool:
    """Whether they agree on spectra so wide that any threshold of theirs lies within one."""
    for size in (2, 5, 64):
        axes = np.linalg.qr(rng.normal(size=(size, size)))[0]
        spectra = np.geomspace(1, [1e-1, 1e-3, 1e-6, 1e-12], size).T
        scales = np.geomspace(1e-12, 1e12, 9).reshape(-1, 1, 1)
        covariances = _gram(axes * np.sqrt(scales * spectra)[..., None, :])
        for covariance in covariances.reshape(-1, size, size):
            if not _agree(*(_result_or_zeros(each, covariance) for each in (first, second))):
                return False
    return True


def _result_or_zeros(method: Method, covariance: NDArray[Any]) -> NDArray[Any]:
    """A method may fail on a matrix that is all but singular."""
    with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
        return np.asarray(np.nan_to_num(_run(method, covariance), posinf=0, neginf=0))
    return np.zeros_like(covariance)


def _gram(roots: NDArray[Any]) -> Any:
    return roots @ roots.swapaxes(-1, -2)


def _run(method: Method, covariances: Any) -> NDArray[Any]:
    return np.asarray(method.forward(_xp, covariances, 0)[0])


def _agree(matrices: NDArray[Any], others: Any) -> bool:
    sizes = np.abs(matrices).max(axis=(-2, -1), keepdims=True)
    return bool(np.all(np.abs(matrices - others) <= 1e-9 * sizes))

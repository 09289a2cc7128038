"""A user's own functions as a `Method`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from bwref._arrays.namespaces import Array, Namespace
from bwref._matrices.methods.base import Method
from bwref._matrices.methods.user_namespace import user_namespace

Function = Callable[..., Any]


class _Saved(NamedTuple):
    covariance: Array
    whitening: Array


def from_functions(whitening: Function, backward: Function | None) -> Method:
    """The method for the arguments of `register_method`."""
    if backward is None:
        rule = partial(_by_autodiff, whitening)
    else:
        rule = partial(_by_given_backward, backward)
    return Method(partial(_forward, whitening, rule), rule, needs_autodiff=backward is None)


def _forward(
    whitening: Function, rule: Function, xp: Namespace, covariance: Array, iterations: int
) -> tuple[Array, _Saved]:
    covariance = xp.widen(covariance)
    # Where no rule can be attached, the framework differentiates this very call.
    matrices = _call("whitening", whitening, xp, covariance, separates_ties=not xp.custom_gradients)
    saved = _Saved(covariance, matrices)
    return _with_rule(rule, xp, saved), saved


def _with_rule(rule: Function, xp: Namespace, saved: _Saved) -> Array:
    """G as a function of Σ, whose derivative is ``rule``. Second derivatives come through here."""
    # `+ 0` makes a new array: frameworks differ on a custom gradient that returns its input.
    return xp.with_gradient(
        lambda saved: saved.whitening + 0,
        lambda d_whitening, saved: (rule(xp, d_whitening, saved),),
        (saved.covariance,),
        saved,
    )


# Each rule needs an operation that no fused kernel has before it calls the user's code. So the
# recorder of kernels gives up in time, and that code only ever sees real arrays.


def _by_given_backward(
    backward: Function, xp: Namespace, d_whitening: Array, saved: _Saved
) -> Array:
    whitening = _with_rule(partial(_by_given_backward, backward), xp, saved)
    d_whitening = xp.cast(d_whitening, whitening.dtype)
    return _call("backward", backward, xp, saved.covariance, whitening, d_whitening)


def _by_autodiff(whitening: Function, xp: Namespace, d_whitening: Array, saved: _Saved) -> Array:
    """Run the small function again under the framework's eye, so that the passes can stay fused."""
    d_whitening = xp.cast(d_whitening, saved.whitening.dtype)
    return xp.pull_back(partial(_call, "whitening", whitening, xp), saved.covariance, d_whitening)


def _call(
    name: str, function: Function, xp: Namespace, *matrices: Array, separates_ties: bool = True
) -> Array:
    """Run one of the user's functions on Σ and any further matrices, and check its result."""
    covariance = matrices[0]
    own_xp = user_namespace(xp, covariance, separates_ties=separates_ties)
    # Copies, since a line such as `covariance /= trace` would change the moving statistics.
    result: Array = function(own_xp, *(each + 0 for each in matrices))
    shape, dtype = getattr(result, "shape", None), getattr(result, "dtype", None)
    if shape is None or tuple(shape) != tuple(covariance.shape) or dtype != covariance.dtype:
        received = type(result).__name__ if shape is None else f"{tuple(shape)} and {dtype}"
        raise ValueError(
            f"`{name}` must return an array of the covariance's shape and dtype, here "
            f"{tuple(covariance.shape)} and {covariance.dtype}. Received: {received}"
        )
    return result

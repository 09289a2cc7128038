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
    own_xp = user_namespace(xp, covariance, separates_ties=not xp.custom_gradients)
    saved = _Saved(covariance, _checked("whitening", whitening(own_xp, covariance), covariance))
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


# Each rule starts with an operation that no fused kernel has, so the recorder of kernels gives up
# before it reaches the user's code. That therefore only ever sees real arrays.


def _by_given_backward(
    backward: Function, xp: Namespace, d_whitening: Array, saved: _Saved
) -> Array:
    whitening = _with_rule(partial(_by_given_backward, backward), xp, saved)
    covariance, d_whitening = saved.covariance, xp.cast(d_whitening, whitening.dtype)
    own_xp = user_namespace(xp, covariance, separates_ties=True)
    return _checked("backward", backward(own_xp, covariance, whitening, d_whitening), covariance)


def _by_autodiff(whitening: Function, xp: Namespace, d_whitening: Array, saved: _Saved) -> Array:
    """Run the small function again under the framework's eye, so that the passes can stay fused."""
    return xp.pull_back(
        lambda covariance: whitening(
            user_namespace(xp, covariance, separates_ties=True), covariance
        ),
        saved.covariance,
        xp.cast(d_whitening, saved.whitening.dtype),
    )


def _checked(function: str, result: Any, covariance: Array) -> Array:
    shape, dtype = getattr(result, "shape", None), getattr(result, "dtype", None)
    if shape is None or tuple(shape) != tuple(covariance.shape) or dtype != covariance.dtype:
        received = type(result).__name__ if shape is None else f"{tuple(shape)} and {dtype}"
        raise ValueError(
            f"`{function}` must return an array of the covariance's shape and dtype, here "
            f"{tuple(covariance.shape)} and {covariance.dtype}. Received: {received}"
        )
    matrices: Array = result
    return matrices

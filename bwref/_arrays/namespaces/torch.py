"""The namespace for PyTorch tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from array_api_compat import torch as compat
from torch.autograd.forward_ad import unpack_dual
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from bwref._arrays import torch_private
from bwref._arrays.namespaces.base import Namespace, Recorder, T, has_tf32, is_dtensor
from bwref._arrays.nests import Structure, flatten, unflatten

Array = Any  # In here an array is the framework's own, with whatever else that offers.


@dataclass(frozen=True)
class _Rule:
    """The arguments of `with_gradient`, with the saved nest taken apart."""

    forward: Callable[[Any], Array]
    backward: Callable[[Array, Any], tuple[Array, ...]]
    structure: Structure
    num_primals: int

    def output(self, saved: Any) -> Array:
        result = self.forward(saved)
        # Autograd forbids changing a view made in here in place, as `relu_` would.
        return result.detach() if torch_private.is_view(result) else result

    def keep(self, ctx: Any, tensors: Sequence[Array]) -> None:
        ctx.rule = self
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def gradients(self, upstream: Array | None, tensors: Sequence[Array]) -> tuple[Any, ...]:
        if upstream is None:
            return (None,) * self.num_primals
        return self.backward(upstream, unflatten(self.structure, tensors))


class _WithGradient(torch.autograd.Function):
    """For eager code. The saved tensors keep their history, which second derivatives need."""

    @staticmethod
    def forward(ctx: Any, rule: _Rule, saved: Any, tensors: list[Array], *primals: Array) -> Array:
        rule.keep(ctx, tensors)
        return rule.output(saved)

    @staticmethod
    def backward(ctx: Any, upstream: Array | None) -> tuple[Array | None, ...]:
        return (None, None, None, *ctx.rule.gradients(upstream, ctx.saved_tensors))


class _WithGradientTransformed(torch.autograd.Function):
    """The same in the slower form that ``torch.func`` needs, with every tensor as an input."""

    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Any, *tensors: Array) -> Array:
        return rule.output(unflatten(rule.structure, tensors[rule.num_primals :]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
        rule, *tensors = inputs
        rule.keep(ctx, tensors[rule.num_primals :])

    @staticmethod
    def backward(ctx: Any, upstream: Array | None) -> tuple[Array | None, ...]:
        saved = ctx.saved_tensors
        return (None, *ctx.rule.gradients(upstream, saved), *(None,) * len(saved))


class _AlwaysReached(torch.autograd.Function):
    """The identity. Autograd fills in a missing gradient for a function that does not opt out."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Array) -> Array:
        return x.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Array], output: Array) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, upstream: Array) -> Array:
        return upstream


class TorchNamespace(Namespace):
    half_types = (torch.float16, torch.bfloat16)
    differentiates = True

    def __init__(self, device: Any) -> None:
        super().__init__(compat, device)
        self.accelerated = device.type != "cpu"
        self.has_slow_eigh = device.type == "cuda"
        self.compiling = torch.compiler.is_compiling()
        self.tf32 = (
            device.type == "cuda"
            and torch.backends.cuda.matmul.fp32_precision == "tf32"
            and has_tf32(torch.cuda.get_device_capability(device))
        )
        # `set_float32_matmul_precision` reaches a CPU too, whose rounding the ridge does not cover.
        # The setting is global, so float64 is the one way round it. An export must not keep that.
        exported = torch.jit.is_tracing() or torch.compiler.is_exporting()
        self._widens = not (self.accelerated or exported) and torch_private.cpu_rounds_products()
        # TorchScript and an exported program cannot hold a Python function, and the rules are for
        # reverse mode only.
        self.custom_gradients = not (exported or torch_private.in_forward_mode())
        self.splits_long_sums = self.accelerated and self.custom_gradients

    def recorded_by(self, arrays: Any) -> Recorder:
        tensors = flatten(arrays)[0]
        if self.compiling:
            takes_kernels = torch_private.is_compiled_for_cpu(tensors)
        else:
            plain = not torch_private.is_transforming()
            takes_kernels = plain and torch_private.hold_their_values(tensors, self._device)
        if not (takes_kernels and self.custom_gradients):
            return "tracer"
        records = torch.is_grad_enabled() and True in [x.requires_grad for x in tensors]
        return "autograd" if records else "nothing"

    def run_step(
        self, function: Callable[..., tuple[Any, T]], x: Array, *others: Any
    ) -> tuple[Any, T]:
        if is_dtensor(x):
            from torch.distributed.tensor import Replicate

            # A DTensor cannot be cut into groups, or multiplied, unless it is sharded by example.
            kept = [each if each.is_shard(0) else Replicate() for each in x.placements]
            x = x.redistribute(placements=kept)
        return function(x, *others)

    def array_like(self, value: Any, like: Array) -> Array:
        if isinstance(value, int | float | torch.SymInt):
            # Filled on the device. A copy from the host would stall it.
            return torch.full((), value, dtype=like.dtype, device=self._device)
        return super().array_like(value, like)

    def identity(self, size: int, like: Array) -> Array:
        # array-api-compat's own writes in place, which cannot be exported.
        return torch.eye(size, dtype=like.dtype, device=self._device)

    def contiguous(self, x: Array) -> Array:
        return x.contiguous()

    def widen(self, x: Array) -> Array:
        return x if self._device.type == "mps" else x.double()

    def is_plain(self, x: Array) -> bool:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or get_proxy_mode():
            return False
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.is_meta or x.requires_grad:
            return False
        transformed = torch.func.debug_unwrap(x) is not x or unpack_dual(x).tangent is not None
        return not (transformed or (x.is_cuda and torch.cuda.is_current_stream_capturing()))

    def equality_test(self, x: Array) -> Callable[[Array], bool]:
        def kind(x: Array) -> tuple[Any, ...]:
            # What is computed in inference mode cannot be used by autograd afterwards.
            return x.dtype, x.device, torch.is_inference_mode_enabled()

        copy, was = x.clone(), kind(x)
        return lambda other: kind(other) == was and torch.equal(other, copy)

    def from_numpy(self, x: Array, like: Array) -> Array:
        # A copy, since tensors cannot be read-only; and one that autograd may use later.
        with torch.inference_mode(False):
            return torch.tensor(x, dtype=like.dtype, device=self._device)

    def to_numpy(self, x: Array) -> Array:
        return x.numpy(force=True)

    def split(self, x: Array, lengths: Sequence[int]) -> list[Array]:
        # Products read parts of rows where they lie, but each would copy parts of planes anew.
        return [part.contiguous() if x.ndim > 2 else part for part in x.split(lengths, dim=1)]

    # array-api-compat's own of these four fail under `vmap`, or on batched gradients.

    def concat(self, arrays: Sequence[Array], axis: int = 0) -> Array:
        return torch.cat(list(arrays), axis)

    def diagonal(self, matrices: Array) -> Array:
        return matrices.diagonal(0, -2, -1)

    def matrix_transpose(self, x: Array) -> Array:
        return x.transpose(-1, -2)

    def unstack(self, x: Array) -> tuple[Array, ...]:
        return tuple(torch.unbind(x))

    def _without_autocast(self) -> AbstractContextManager[Any]:
        """Autocast would multiply in half precision, which the ridge does not cover."""
        kind = self._device.type
        active = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        return torch.autocast(kind, enabled=False) if active else nullcontext()

    def matmul(self, a: Array, b: Array) -> Array:
        if self._widens and a.dtype == torch.float32:
            return (a.double() @ b.double()).float()
        with self._without_autocast():
            return a @ b

    def _gram_in_shares(self, a: Array, b: Array, shares: int) -> Array:
        def shared_out(x: Array) -> Array:
            # The stack is a view of whole rows. Taking every n-th of those needs no copy.
            return x.transpose(0, 1).reshape(x.shape[1] // shares, -1, x.shape[-1]).transpose(0, 1)

        partial_sums: Array = self._gram(shared_out(a), shared_out(b))
        return partial_sums.unflatten(0, (shares, -1)).sum(0)

    def affine(self, terms: Sequence[tuple[Array, Array]], bias: Array | None) -> Array:
        (a, b), *others = terms
        if is_dtensor(a):  # Its product may be a partial sum, which is read-only.
            return sum((self.matmul(*term) for term in terms), 0 if bias is None else bias)
        if a.ndim != b.ndim or a.ndim > 3 or self._widens:
            return super().affine(terms, bias)
        # Accumulating inside the products saves passes, and fresh pages for each term.
        add_product = torch.baddbmm if a.ndim == 3 else torch.addmm
        with self._without_autocast():
            total = a @ b if bias is None else add_product(bias, a, b)
            for term in others:
                (total.baddbmm_ if a.ndim == 3 else total.addmm_)(*term)
        return total

    def eigh(self, matrices: Array) -> tuple[Array, Array]:
        values, vectors = torch.linalg.eigh(self._where_eigh_runs(matrices))
        return values.to(matrices.device), vectors.to(matrices.device)

    def eigvalsh(self, matrices: Array) -> Array:
        return torch.linalg.eigvalsh(self._where_eigh_runs(matrices)).to(matrices.device)

    def _where_eigh_runs(self, matrices: Array) -> Array:
        return matrices.cpu() if self._device.type == "mps" else matrices

    def inverse_cholesky(self, matrices: Array) -> Array:
        factor = torch.linalg.cholesky_ex(matrices).L
        identity = self.identity(matrices.shape[-1], matrices)
        return torch.linalg.solve_triangular(factor, identity, upper=False)

    def is_definite(self, matrices: Array) -> Array:
        return torch.linalg.cholesky_ex(matrices).info == 0

    def pull_back(self, function: Callable[[Array], Array], x: Array, upstream: Array) -> Array:
        recorder = self.recorded_by((x, upstream))
        if self.compiling or recorder == "tracer":
            return torch.func.vjp(function, x)[1](upstream)[0]
        # In inference mode, or for a tensor made in it, the gradient would silently be zero.
        with torch.inference_mode(False):
            again = recorder == "autograd"
            return torch.autograd.functional.vjp(function, x.clone(), upstream, again)[1]

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def always_reached(self, x: Array) -> Array:
        return _AlwaysReached.apply(x) if self.custom_gradients and x.requires_grad else x

    def with_gradient(
        self,
        forward: Callable[[Any], Array],
        backward: Callable[[Array, Any], tuple[Array, ...]],
        primals: tuple[Array, ...],
        saved: Any,
    ) -> Array:
        if not self.custom_gradients:
            return forward(saved)
        tensors, structure = flatten(saved)
        rule = _Rule(forward, backward, structure, len(primals))
        if torch_private.is_transforming() or not torch_private.hold_their_values(
            primals, self._device
        ):
            result = _WithGradientTransformed.apply(rule, *primals, *tensors)
        else:
            result = _WithGradient.apply(rule, saved, tensors, *primals)
        # A subclass wraps each result in a view, which could then not be changed in place.
        return result if type(result) is torch.Tensor else result.clone()

"""The operators that the pass puts in a graph. Each names a group, as torch's all-reduce does.

Who makes the sum is settled when one runs, by eager mode's rule. So a rank that fused a sum, one
that did not and one that is not compiled at all meet on the same route.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.nn import functional

from fiar.backends.streams import is_capturing
from fiar.capacity.layouts import GEMM_MAX_TOKENS
from fiar.eager.redirection import Redirection, find_redirection
from fiar.fusion.nodes import SUM, WAIT
from fiar.gemm.linear import Gemm
from fiar.gemm.operands import quantise
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm
from fiar.quant import FP8PerToken, FP8Static, FP8Weight, Quantised
from fiar.runtime.lowering import lower_as_collectives
from fiar.runtime.ops import define


def registered_name(group: dist.ProcessGroup) -> str | None:
    """The name by which a graph reaches this very group, if there is one."""
    try:
        return group.group_name if _resolve_process_group(group.group_name) is group else None
    except RuntimeError:
        return None


def _find_taker(x: Tensor, group_name: Any) -> Redirection | None:
    redirection = find_redirection(_resolve_process_group(group_name))
    return redirection if redirection and not redirection.why_left(x) else None


def _sum(x: Tensor, group_name: str) -> Tensor:
    if redirection := _find_taker(x, group_name):
        return redirection.ar.all_reduce(x)
    return WAIT(SUM(x, "sum", group_name))


def _sum_rmsnorm(
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    eps: float,
    eps_tensor: Tensor | None,
    weight_bias: float,
    prefetch: Tensor | None,
    group_name: str,
) -> tuple[Tensor, Tensor]:
    # With dynamic=True, torch.compile passes a module's floats as CPU tensors.
    eps = eps if eps_tensor is None else float(eps_tensor)
    redirection = _find_taker(x, group_name)
    if redirection and _fuses(redirection, x, weight, eps):
        ar = redirection.ar
        return ar.all_reduce_rmsnorm(x, weight, residual, eps, weight_bias, prefetch=prefetch)
    added = _sum(x, group_name)
    if residual is not None:
        added += residual
    gain = weight.float() + weight_bias
    return functional.rms_norm(added.float(), gain.shape, gain, eps).to(x.dtype), added


class Layer(NamedTuple):
    """A linear layer's arguments: tensors here, and their nodes in the pass."""

    weight: Any = None  # [n, k]
    bias: Any = None
    x_scales: Any = None
    weight_scales: Any = None
    fast_accum: bool = False

    @property
    def quantiser(self) -> FP8Static | FP8PerToken | None:
        """Of the layer behind the norm, whose `x_scales` is given only if it is static."""
        if self.weight_scales is None:
            return None
        return FP8PerToken() if self.x_scales is None else FP8Static(self.x_scales.view(1))

    def fiar_weight(self, quantiser: Any = None) -> Tensor | FP8Weight:
        scales = self.weight_scales
        return self.weight if scales is None else FP8Weight(self.weight, scales.view(-1), quantiser)

    def in_torch(self, x: Tensor | Quantised, dtype: torch.dtype) -> Tensor:
        if not isinstance(x, Quantised):
            return functional.linear(x, self.weight, self.bias)
        scales = x.scales.view(-1, 1), self.weight_scales.view(1, -1)
        operands = x.values.view(-1, x.values.shape[-1]), self.weight.T, *scales, self.bias
        rows = torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=self.fast_accum)
        return rows.view(*x.values.shape[:-1], len(self.weight))


def _sum_rmsnorm_linear(x: Tensor, *others: Any) -> tuple[Tensor, Any]:
    """If the first layer has a weight, this rank's part of the sum is its result for `x`."""
    first, second, (dtype, group_name) = Layer(*others[:5]), Layer(*others[10:15]), others[15:]
    weight, residual, eps, eps_tensor, weight_bias = others[5:10]
    eps = eps if eps_tensor is None else float(eps_tensor)
    norm, quantiser = (residual, eps, weight_bias), second.quantiser
    like = x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    redirection = _find_taker(like, group_name)
    if redirection and not _fuses(redirection, like, weight, eps, quantiser):
        redirection = None
    given = x if first.weight_scales is None else Quantised(x, first.x_scales)
    if redirection and _runs_gemms(redirection, x, weight, *first[:4], *second[:4]):
        gemm = Gemm(given, first.fiar_weight(), first.bias, dtype=dtype)
        part = x if first.weight is None else gemm
        return redirection.ar.all_reduce_rmsnorm_linear(
            part, weight, second.fiar_weight(quantiser), *norm, bias=second.bias
        )
    if first.weight is not None:
        x = first.in_torch(given, dtype)
    if redirection and quantiser:
        quantised = redirection.ar.all_reduce_rmsnorm_quant(x, weight, quantiser, *norm)
        return second.in_torch(quantised, dtype), quantised.residual
    normed, added = _sum_rmsnorm(x, weight, residual, eps, None, weight_bias, None, group_name)
    return second.in_torch(quantise(normed, quantiser) if quantiser else normed, dtype), added


def _runs_gemms(redirection: Redirection, x: Tensor, *others: Tensor | None) -> bool:
    """In a CUDA graph, and once beforehand to time these shapes. Outside a graph the host sets the
    pace, and launches torch's GEMM sooner."""
    if redirection.ar._settings.batch_invariant:
        return True
    if not 0 < x.shape[:-1].numel() <= GEMM_MAX_TOKENS:
        return False
    shapes = x.dtype, x.shape, *(getattr(tensor, "shape", None) for tensor in others)
    is_new = shapes not in redirection.timed_shapes
    redirection.timed_shapes.add(shapes)
    return is_new or is_capturing()


def _fake_linear(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    (n, hidden), dtype = others[10].shape, others[15]
    product = x.new_empty((*x.shape[:-1], n), dtype=dtype)
    return product, product.new_empty((*x.shape[:-1], hidden))


def _fuses(
    redirection: Redirection, x: Tensor, weight: Tensor, eps: float, quantiser: Any = None
) -> bool:
    """The routing table may prefer one backend for a norm or a quantiser, and another for a sum."""
    runner = redirection.ar._runner
    key = x.shape, x.dtype, weight.dtype  # as all_reduce_rmsnorm keeps its call
    call = None if quantiser else runner.calls.get(key)
    route = (call or runner.look_up(Pattern.of(x, RmsNorm(weight), quantiser, not quantiser))).route
    return 0 <= eps < math.inf and route == redirection.route(x.shape, x.dtype)


GROUP_SUM = define(
    "group_all_reduce",
    "(Tensor x, str group_name) -> Tensor",
    _sum,
    lambda x, group_name: x.new_empty(x.shape),
)
GROUP_SUM_RMSNORM = define(
    "group_all_reduce_rmsnorm",
    "(Tensor x, Tensor weight, Tensor? residual, float eps, Tensor? eps_tensor, "
    "float weight_bias, Tensor? prefetch, str group_name) -> (Tensor, Tensor)",
    _sum_rmsnorm,
    lambda x, *others: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
GROUP_SUM_RMSNORM_LINEAR = define(
    "group_all_reduce_rmsnorm_linear",
    "(Tensor x, Tensor? first_weight, Tensor? first_bias, Tensor? first_x_scales, "
    "Tensor? first_weight_scales, bool first_fast_accum, "
    "Tensor weight, Tensor? residual, float eps, Tensor? eps_tensor, float weight_bias, "
    "Tensor linear_weight, Tensor? bias, Tensor? x_scales, Tensor? weight_scales, bool fast_accum, "
    "ScalarType dtype, str group_name) -> (Tensor, Tensor)",
    _sum_rmsnorm_linear,
    _fake_linear,
)
lower_as_collectives(GROUP_SUM, GROUP_SUM_RMSNORM, GROUP_SUM_RMSNORM_LINEAR)

"""The operators that the pass puts in a graph. Each names a group, as torch's all-reduce does.

Who makes the sum is settled when one runs, by eager mode's rule. So a rank that fused a sum, one
that did not and one that is not compiled at all meet on the same route.
"""

import math
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.nn import functional

from fiar.backends.streams import is_capturing
from fiar.capacity.layouts import GEMM_MAX_TOKENS
from fiar.eager.redirection import Redirection, find_redirection
from fiar.fusion.nodes import SUM, WAIT
from fiar.gemm.linear import Gemm
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm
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


def _sum_rmsnorm_linear(
    x: Tensor, first_weight: Tensor | None, first_bias: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor]:
    """With a `first_weight`, this rank's part of the sum is that linear layer's result for `x`."""
    *norm, linear_weight, bias, group_name = others
    weight, residual, eps, eps_tensor, weight_bias = norm
    eps = eps if eps_tensor is None else float(eps_tensor)
    like = x.new_empty((*x.shape[:-1], len(weight)))
    redirection = _find_taker(like, group_name)
    if (
        redirection
        and _fuses(redirection, like, weight, eps)
        and _runs_gemms(redirection, x, weight, first_bias, linear_weight, bias)
    ):
        part = x if first_weight is None else Gemm(x, first_weight, first_bias)
        return redirection.ar.all_reduce_rmsnorm_linear(
            part, weight, linear_weight, residual, eps, weight_bias, bias=bias
        )
    if first_weight is not None:
        x = functional.linear(x, first_weight, first_bias)
    normed, added = _sum_rmsnorm(x, weight, residual, eps, None, weight_bias, None, group_name)
    return functional.linear(normed, linear_weight, bias), added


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
    n, hidden = others[-3].shape
    return x.new_empty((*x.shape[:-1], n)), x.new_empty((*x.shape[:-1], hidden))


def _fuses(redirection: Redirection, x: Tensor, weight: Tensor, eps: float) -> bool:
    """The routing table may prefer one backend for a norm, and another for a plain sum."""
    runner = redirection.ar._runner
    call = runner.calls.get((x.shape, x.dtype, weight.dtype))  # as all_reduce_rmsnorm keeps it
    route = (call or runner.look_up(Pattern.of(x, RmsNorm(weight)))).route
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
    "(Tensor x, Tensor? first_weight, Tensor? first_bias, Tensor weight, Tensor? residual, "
    "float eps, Tensor? eps_tensor, float weight_bias, Tensor linear_weight, Tensor? bias, "
    "str group_name) -> (Tensor, Tensor)",
    _sum_rmsnorm_linear,
    _fake_linear,
)
lower_as_collectives(GROUP_SUM, GROUP_SUM_RMSNORM, GROUP_SUM_RMSNORM_LINEAR)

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

from fiar.eager.redirection import Redirection, find_redirection
from fiar.fusion.nodes import SUM, WAIT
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
    if redirection and 0 <= eps < math.inf and _has_the_sums_route(redirection, x, weight):
        ar = redirection.ar
        return ar.all_reduce_rmsnorm(x, weight, residual, eps, weight_bias, prefetch=prefetch)
    added = _sum(x, group_name)
    if residual is not None:
        added += residual
    gain = weight.float() + weight_bias
    return functional.rms_norm(added.float(), gain.shape, gain, eps).to(x.dtype), added


def _has_the_sums_route(redirection: Redirection, x: Tensor, weight: Tensor) -> bool:
    """The routing table may prefer one backend for a norm, and another for a plain sum."""
    runner = redirection.ar._runner
    call = runner.calls.get((x.shape, x.dtype, weight.dtype))  # as all_reduce_rmsnorm keeps it
    route = (call or runner.look_up(Pattern.of(x, RmsNorm(weight)))).route
    return route == redirection.route(x.shape, x.dtype)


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
lower_as_collectives(GROUP_SUM, GROUP_SUM_RMSNORM)

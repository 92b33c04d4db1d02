"""AllReduce's two calls, as torch.compile traces them. The operators check the rest when run."""

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.ops.library import ALL_REDUCE, FUSED


def all_reduce(name: str, x: Tensor, out: Tensor | None) -> Tensor:
    return _deliver("out", ALL_REDUCE(_prepare(x), name), out)


def all_reduce_rmsnorm(
    name: str,
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    eps: float,
    weight_bias: float,
    out: Tensor | None,
    residual_out: Tensor | None,
    fp8_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if out is not None and out is residual_out:
        raise UsageError("out and residual_out overlap")
    residual = None if residual is None else residual.detach()
    normed, added = FUSED(_prepare(x), weight.detach(), residual, eps, weight_bias, fp8_scale, name)
    return _deliver("out", normed, out), _deliver("residual_out", added, residual_out)


def _prepare(x: Tensor) -> Tensor:
    # Dynamo carries out an import as it traces, so only those who compile pay for Inductor's.
    import fiar.ops.lowering  # noqa: F401

    if x.requires_grad and torch.is_grad_enabled():
        raise UsageError("x requires grad, and fiar has no backward pass. Use torch.no_grad()")
    return x


def _deliver(name: str, result: Tensor, target: Tensor | None) -> Tensor:
    if target is None:
        return result
    if (target.shape, target.dtype, target.device) != (result.shape, result.dtype, result.device):
        raise UsageError(f"{name} must have the shape, dtype and device of the result")
    return target.copy_(result)

"""An engine's fused calls: on fiar's kernel where one takes them, else on the engine's own."""

import torch
from torch import Tensor

from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm
from fiar.patterns.step import Prologue
from fiar.quant import Quantised, Quantiser
from fiar.runtime.traffic import CallKind
from fiar.serving.workspace import WorkspaceProxy


def normalise(
    workspace: WorkspaceProxy,
    x: Tensor | Prologue,
    norm: RmsNorm,
    out: Tensor | None,
    residual_out: Tensor | None,
) -> Tensor:
    weight, residual, unfused = norm.weight, norm.residual, workspace.unfused
    if (
        unfused
        and isinstance(x, Tensor)
        and residual is not None
        and (norm.weight_bias, weight.dtype) == (0, x.dtype)
        and (route := workspace.route_of(x, "norm")).kind == "collective"
    ):
        workspace.traffic.add(CallKind.of(Pattern.of(x, norm), route), x.nbytes)
        added = torch.add(unfused.all_reduce(x), residual, out=residual_out)
        out = torch.empty_like(x) if out is None else out
        unfused.rms_norm(_rows(out), _rows(added), weight, norm.eps)
        return out
    return workspace.allreduce.all_reduce_rmsnorm(
        *(x, weight, residual, norm.eps, norm.weight_bias),
        out=out,
        residual_out=residual_out,
    )[0]


def quantise(
    workspace: WorkspaceProxy,
    x: Tensor | Prologue,
    norm: RmsNorm,
    quantiser: Quantiser,
    out: Quantised,
) -> tuple[Tensor, Tensor]:
    """The values and the scales. They are those of `out`, unless the engine makes its own."""
    pattern = Pattern.of(x, norm, quantiser, out.norm is not None)
    if workspace.unfused and not workspace.allreduce.fuses(pattern):
        normed = normalise(workspace, x, norm, out.norm, out.residual)
        return workspace.unfused.quantise(quantiser, _rows(normed), _rows(out.values), out.scales)
    return workspace.allreduce.all_reduce_rmsnorm_quant(
        *(x, norm.weight, quantiser, norm.residual, norm.eps, norm.weight_bias),
        out=out,
    )[:2]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.view(-1, tensor.shape[-1])

"""FlashInfer's `allreduce_fusion`, through fiar's routes."""

import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor

from fiar import quant
from fiar.backends.flashinfer import import_flashinfer
from fiar.errors import UsageError
from fiar.patterns.moe_finalize import MoEFinalize
from fiar.patterns.operand import Operand
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm
from fiar.patterns.step import Prologue
from fiar.runtime.traffic import CallKind
from fiar.serving.norms import normalise, quantise
from fiar.serving.workspace import WorkspaceProxy

Arguments = dict[str, Any]

# The patterns that fiar carries out on every backend, by FlashInfer's names.
KNOWN_PATTERNS = {
    "kAllReduce": "sum",
    "kARResidualRMSNorm": "norm",
    "kARResidualRMSNormFP8Quant": "fp8",
    "kARResidualRMSNormOutFP8Quant": "norm+fp8",
    "kARResidualRMSNormFP4Quant": "nvfp4",
    "kARResidualRMSNormOutFP4Quant": "norm+nvfp4",
    "kARResidualRMSNormPerTokenGroupFP8PackedQuant": "fp8-group",
    "kARResidualRMSNormOutPerTokenGroupFP8PackedQuant": "norm+fp8-group",
    "kARResidualRMSNormDynamicFP8Quant": "fp8-token",
    "kARResidualRMSNormOutDynamicFP8Quant": "norm+fp8-token",
    "kARResidualRMSNormMXFP8Quant": "mxfp8",
    "kARResidualRMSNormOutMXFP8Quant": "norm+mxfp8",
    "kMoEFinalizeARResidualRMSNorm": "moe+norm",
    "kMoEFinalizeARResidualRMSNormFP8Quant": "moe+fp8",
}
_QUANTISED = ("quant_out", "residual_in", "residual_out")
_NEEDED = {
    "moe": ("expanded_idx_to_permuted_idx", "expert_scale_factor", "residual_in"),
    "fp8": (*_QUANTISED, "scale_factor"),
    "nvfp4": (*_QUANTISED, "scale_out", "scale_factor"),
    "fp8-group": (*_QUANTISED, "scale_out", "block_quant_group_size"),
    "fp8-token": (*_QUANTISED, "scale_out"),
    "mxfp8": (*_QUANTISED, "scale_out"),
}
_LAYOUTS = {None: "swizzled", 0: "swizzled", 2: "linear"}  # by FlashInfer's QuantizationSFLayout
_KNOWN_ARGUMENTS = frozenset(
    (
        *("input", "workspace", "pattern", "output", "norm_out", "shared_expert_output"),
        *("rms_gamma", "rms_eps", "weight_bias", "layout_code"),
        *(name for names in _NEEDED.values() for name in names),
        # fiar makes these choices itself.
        *("launch_with_pdl", "trigger_completion_at_end", "use_oneshot", "fp32_acc"),
        "moe_finalize_backend",
    )
)


def allreduce_fusion(original: Any, *args: Any, **call: Any) -> Any:
    if args:
        call = dict(inspect.signature(original).bind(*args, **call).arguments)
    workspace = call.get("workspace")
    if type(workspace) is not WorkspaceProxy:
        return original(**call)
    code = call["pattern"]
    name = _pattern_names().get(code, f"pattern {code}")
    pattern = KNOWN_PATTERNS.get(name)
    if pattern is None or not _is_understood(pattern, call):
        return _pass_through(original, workspace, name, call)
    if pattern == "sum":
        return workspace.allreduce.all_reduce(call["input"], out=call.get("output"))
    x, residual = _prologue(pattern, call), call.get("residual_in")
    norm = RmsNorm(
        call["rms_gamma"], residual, call.get("rms_eps", 1e-6), call.get("weight_bias", 0.0)
    )
    if _is_flashinfers(workspace, x, norm, pattern, call):
        return _pass_through(original, workspace, name, call)
    if pattern.endswith("norm"):
        return normalise(workspace, x, norm, call.get("norm_out"), call.get("residual_out"))
    _quantise(workspace, x, norm, pattern, call)
    return call["quant_out"]


@functools.cache
def _pattern_names() -> dict[int, str]:
    patterns = vars(import_flashinfer("comm").AllReduceFusionPattern)
    return {code: name for name, code in patterns.items() if name.startswith("k")}


def _is_understood(pattern: str, call: Arguments) -> bool:
    """A later release may add to a known pattern. What it adds must not be dropped."""
    if any(call[name] is not None for name in call.keys() - _KNOWN_ARGUMENTS):
        return False
    steps, layout = pattern.split("+"), _LAYOUTS.get(call.get("layout_code"))
    if ("nvfp4" in steps and layout != "swizzled") or ("mxfp8" in steps and not layout):
        return False
    if pattern == "moe+norm" and call.get("quant_out") is not None:  # which asks for NVFP4
        return False
    return all(call.get(name) is not None for step in steps for name in _NEEDED.get(step, ()))


def _is_flashinfers(
    workspace: WorkspaceProxy, x: Tensor | Prologue, norm: RmsNorm, pattern: str, call: Arguments
) -> bool:
    """Whether FlashInfer's kernel fuses the call, and no route of fiar's does."""
    last = pattern.rpartition("+")[2]
    if workspace.flashinfer is None:
        return False
    if pattern == "moe+norm" and workspace.flashinfer.name == "trtllm":
        steps = Pattern.of(x, norm)
    elif last in ("fp8-group", "fp8-token", "mxfp8"):
        steps = Pattern.of(x, norm, _quantiser(last, call), pattern.startswith("norm"))
    else:
        return False
    shape = steps.shape
    return not workspace.allreduce.fuses(steps) and workspace.is_buffer_size_sufficient(
        workspace.world_size, shape.tokens, shape.hidden, shape.dtype
    )


def _pass_through(original: Any, workspace: WorkspaceProxy, name: str, call: Arguments) -> Any:
    if workspace.flashinfer is None:
        raise UsageError(
            f"a caller needs FlashInfer for {name}, and fiar's backend is "
            f"{workspace.allreduce.backend}",
            remedy="Set FIAR_BACKEND to mnnvl or trtllm",
        )
    changes = {"workspace": workspace.native}
    if workspace.flashinfer.name == "trtllm":
        # With PDL its kernels read the residual too early before 0.7.6, and the caller, which takes
        # the workspace for MNNVL's, does not guard against an early release.
        changes |= {"launch_with_pdl": False, "trigger_completion_at_end": True}
    workspace.flashinfer.before_launch()
    result = original(**call | changes)
    if streams := workspace.flashinfer.context.streams:
        streams.leave(workspace.flashinfer)
    x = call["input"]
    kind = CallKind(x.shape[-1], name, workspace.flashinfer.name, "flashinfer")
    workspace.traffic.add(kind, x.nbytes)
    return result


def _prologue(pattern: str, call: Arguments) -> Tensor | Prologue:
    if not pattern.startswith("moe"):
        return call["input"]
    return MoEFinalize(
        call["input"],
        call["expanded_idx_to_permuted_idx"],
        call["expert_scale_factor"],
        call.get("shared_expert_output"),
    )


def _quantiser(name: str, call: Arguments) -> quant.Quantiser:
    if name == "fp8-group":
        return quant.FP8Group(call["block_quant_group_size"], power_of_two=True, layout="packed")
    if name == "fp8-token":
        return quant.FP8PerToken()
    if name == "mxfp8":
        return quant.MXFP8(_LAYOUTS[call.get("layout_code")])
    scale = call["scale_factor"]
    if not isinstance(scale, Tensor):
        scale = call["input"].new_full((1,), scale, dtype=torch.float32)
    scale = scale.float().reshape(-1)[:1]
    return quant.NVFP4(scale) if name == "nvfp4" else quant.FP8Static(scale)


def _quantise(
    workspace: WorkspaceProxy, x: Tensor | Prologue, norm: RmsNorm, pattern: str, call: Arguments
) -> None:
    quantiser = _quantiser(pattern.rpartition("+")[2], call)
    outputs = (
        operand for operand in quantiser.operands(Pattern.of(x, norm).shape) if operand.is_output
    )
    targets = [*map(_view_as, outputs, (call["quant_out"], call.get("scale_out")))]
    scales = quantiser.scale if isinstance(quantiser, quant.FP8Static) else targets[1]
    normed = call.get("norm_out") if pattern.startswith("norm") else None
    out = quant.Quantised(targets[0], scales, call["residual_out"], normed)
    for target, result in zip(targets, quantise(workspace, x, norm, quantiser, out), strict=False):
        if result.data_ptr() != target.data_ptr():
            target.copy_(result.view(target.shape))


def _view_as(operand: Operand, buffer: Any) -> Tensor:
    """FlashInfer takes a contiguous output in any shape and dtype, and with room to spare."""
    if operand.strides or not operand.size:
        return buffer
    return buffer.view(-1).view(operand.dtype)[: math.prod(operand.size)].view(operand.size)

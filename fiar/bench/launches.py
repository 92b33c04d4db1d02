"""Calls of a pattern straight on a kernel, for ranks that have no AllReduce."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fiar.backends.base import Kernel
from fiar.backends.cuda_launcher import CudaLauncher
from fiar.backends.flashinfer import import_flashinfer
from fiar.capacity import Launch, Strategy
from fiar.patterns.pattern import Pattern
from fiar.runtime.signature import Signature

# (pattern, outputs), and for fiar's kernel any tensor to prefetch.
PatternCall = Callable[..., object]

# What FlashInfer's MNNVL kernel fuses of the examples of fiar's patterns.
FLASHINFER_PATTERNS = {
    "sum": "kAllReduce",
    "norm": "kARResidualRMSNorm",
    "fp8": "kARResidualRMSNormFP8Quant",
    "fp8-token": "kARResidualRMSNormDynamicFP8Quant",
    "mxfp8": "kARResidualRMSNormMXFP8Quant",
    "nvfp4": "kARResidualRMSNormFP4Quant",
}


def bind_call(launcher: CudaLauncher, pattern: Pattern, strategy: Strategy) -> PatternCall:
    """Binds `pattern` now, and any other at its first call."""
    bound: dict[Hashable, tuple[Kernel, Signature]] = {}

    def bind(pattern: Pattern) -> tuple[Kernel, Signature]:
        if pattern.variant not in bound:
            kernel = launcher.bind(pattern, Launch(slice(0, pattern.shape.tokens), strategy))
            bound[pattern.variant] = kernel, Signature(pattern, launcher.device)
        return bound[pattern.variant]

    bind(pattern)

    def call(pattern: Pattern, outputs: Sequence[Any], prefetch: Any = None) -> None:
        kernel, signature = bind(pattern)
        if not kernel.launch(*signature.inputs_of(pattern), *outputs, prefetch):
            raise ValueError("the kernel takes only dense tensors of the shapes it was bound to")

    return call


def flashinfer_arguments(pattern: Pattern, outputs: Sequence[Any]) -> dict[str, Any]:
    """Those of `allreduce_fusion`, for one of FLASHINFER_PATTERNS."""
    codes = import_flashinfer("comm").AllReduceFusionPattern
    arguments = {
        "input": pattern.prologue.reference(),
        "pattern": getattr(codes, FLASHINFER_PATTERNS[pattern.name]),
    }
    if pattern.name == "sum":
        return arguments | {"output": outputs[0]}
    norm, held = vars(pattern.epilogue), vars(pattern.quantiser) if pattern.quantiser else {}
    return arguments | {
        **dict(zip(("norm_out", "residual_out", "quant_out", "scale_out"), outputs, strict=False)),
        "residual_in": norm["residual"],
        "rms_gamma": norm["weight"],
        "rms_eps": norm["eps"],
        "scale_factor": held.get("scale", held.get("global_scale")),
    }

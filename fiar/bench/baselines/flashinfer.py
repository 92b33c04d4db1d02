"""FlashInfer on real ranks, by its own entry point and with its own choice of strategy."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.backends.flashinfer import FlashInferBackend, import_flashinfer
from fiar.bench.cases import PatternCase
from fiar.bench.harness import Bound
from fiar.errors import SetupError
from fiar.patterns.pattern import Pattern

UNTIMED = {
    "flashinfer-cutedsl": "it needs Blackwell GPUs with multicast, and is not set up by fiar bench"
}
# What FlashInfer's MNNVL kernel fuses of the examples of fiar's patterns.
FLASHINFER_PATTERNS = {
    "sum": "kAllReduce",
    "norm": "kARResidualRMSNorm",
    "fp8": "kARResidualRMSNormFP8Quant",
    "fp8-token": "kARResidualRMSNormDynamicFP8Quant",
    "mxfp8": "kARResidualRMSNormMXFP8Quant",
    "nvfp4": "kARResidualRMSNormFP4Quant",
}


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


def bind(name: str, ar: AllReduce, pdl: bool, case: PatternCase) -> Bound:
    backend, pattern, outputs = ar.implementation, case.pattern, case.new_outputs()
    assert isinstance(backend, FlashInferBackend)
    shape = pattern.shape
    route = ar.route(shape.tokens, shape.hidden, shape.dtype, pattern.name)
    workspace, size = backend.workspace(shape.dtype), (shape.tokens, shape.hidden, shape.dtype)
    fits = route.reason == "fits" and workspace.is_buffer_size_sufficient(ar.world_size, *size)
    if not (fits and backend.fuses(pattern)):
        raise SetupError(f"it cannot take {shape.tokens} x {shape.hidden} in one kernel")
    launch = partial(
        import_flashinfer("comm.allreduce").allreduce_fusion,
        workspace=workspace,
        launch_with_pdl=pdl,
        trigger_completion_at_end=not pdl,
        **flashinfer_arguments(pattern, outputs),
    )

    def call() -> list[Tensor]:
        launch()
        return outputs

    return Bound(name, case, call)

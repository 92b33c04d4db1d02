"""A pattern that FlashInfer does not fuse, as its kernel with compiled torch before and after."""

import functools
from typing import Any

import torch

from fiar.bench.launches import FLASHINFER_PATTERNS, PatternCall
from fiar.patterns.pattern import STEPS, Pattern
from fiar.patterns.plain import Input, Sum
from fiar.patterns.rmsnorm import RmsNorm


def flashinfer_fuses(pattern: Pattern) -> bool:
    if pattern.name == "nvfp4":
        return torch.cuda.get_device_capability()[0] >= 10
    return pattern.name in FLASHINFER_PATTERNS


def run_in_sequence(launch: PatternCall, pattern: Pattern, outputs: list[Any]) -> None:
    """As few kernels as it takes. Steps that run apart put tensors of their own in `outputs`."""
    if not isinstance(pattern.prologue, Input):
        pattern = pattern._replace(
            prologue=Input(compiled_reference(pattern.prologue.name)(pattern.prologue))
        )
    prologue, epilogue, quantiser, *_ = pattern
    if flashinfer_fuses(pattern):
        launch(pattern, outputs)
        return
    result = torch.empty_like(prologue.reference())
    if quantiser and isinstance(epilogue, RmsNorm):
        launch(Pattern(prologue, epilogue), [result, outputs[1]])
        outputs[2:] = compiled_reference(quantiser.name)(quantiser, result)
    else:
        launch(Pattern(prologue, Sum()), [result])
        outputs[:] = compiled_reference(epilogue.name)(epilogue, result, False)


@functools.cache
def compiled_reference(name: str) -> Any:
    """Compiled anew for each size, which gives the fastest kernels."""
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(vars(STEPS[name])["reference"], dynamic=False, fullgraph=True)

"""A pattern: the steps of one call."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.patterns.halves import Joined, Shard, Shares
from fiar.patterns.hyper_connection import HyperConnection
from fiar.patterns.moe_finalize import MoEFinalize
from fiar.patterns.operand import Operand, Shape
from fiar.patterns.plain import Input, Sum
from fiar.patterns.rmsnorm import RmsNorm
from fiar.patterns.step import Epilogue, Prologue, Quantiser, Step
from fiar.quant import MXFP8, NVFP4, FP8Group, FP8PerToken, FP8Static

_PROLOGUES = (MoEFinalize,)  # besides a plain tensor
_EPILOGUES = (HyperConnection, Sum, RmsNorm)
_QUANTISERS = (FP8Group, FP8PerToken, FP8Static, MXFP8, NVFP4)
STEPS: dict[str, Any] = {
    step.name: step
    for step in (Input, Shares, Shard, Joined, *_PROLOGUES, *_EPILOGUES, *_QUANTISERS)
}


class Pattern(NamedTuple):
    prologue: Prologue
    epilogue: Epilogue
    quantiser: Quantiser | None = None
    keeps_norm: bool = True  # False leaves out the epilogue's first output, once it is quantised
    feeds_gemm: bool = False  # fiar's GEMM comes next, and may start early

    @classmethod
    def of(cls, x: Any, *others: Any) -> "Pattern":
        return cls(x if isinstance(x, Prologue) else Input(x), *others)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self[:3] if self.quantiser else self[:2]  # type: ignore[return-value]

    @property
    def shape(self) -> Shape:
        return self.prologue.shape

    @property
    def collective(self) -> str:
        return self.prologue.collective

    @property
    def plain(self) -> "Pattern":
        """Without all that follows the sum."""
        return self if self.collective == "all_gather" else Pattern(self.prologue, Sum())

    @property
    def name(self) -> str:
        """One of `pattern_names()` or `half_names()`."""
        last = (self.quantiser or self.epilogue).name
        return last if isinstance(self.prologue, Input) else f"{self.prologue.name}+{last}"

    @property
    def variant(self) -> Hashable:
        """Equal for two patterns that one bound kernel can serve."""
        return self.shape, self.keeps_norm, self.feeds_gemm, *(step.variant for step in self.steps)

    def operands(self) -> list[tuple[Operand, ...]]:
        """Step by step."""
        shape = self.shape
        by_step = [step.operands(shape) for step in self.steps]
        if not self.keeps_norm:
            norm = next(operand for operand in by_step[1] if operand.is_output)
            by_step[1] = tuple(
                replace(operand, is_optional=True) if operand is norm else operand
                for operand in by_step[1]
            )
        return by_step

    def outputs(self) -> list[Operand]:
        return [operand for step in self.operands() for operand in step if operand.is_output]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> "Pattern":
        def changed(step: Any) -> Any:
            held = {name: value for name, value in vars(step).items() if isinstance(value, Tensor)}
            return replace(step, **{name: change(value) for name, value in held.items()})

        quantiser = self.quantiser and changed(self.quantiser)
        return Pattern(changed(self.prologue), changed(self.epilogue), quantiser, *self[3:])


def pattern_names() -> list[str]:
    """An epilogue, or a quantiser with the norm before it; each alone and after each prologue."""
    lasts = [step.name for step in (*_EPILOGUES, *_QUANTISERS)]
    return [*lasts, *(f"{first.name}+{last}" for first in _PROLOGUES for last in lasts)]


def half_names() -> list[str]:
    """The patterns of reduce-scatter and of all-gather."""
    return [*(f"scatter+{last.name}" for last in (Sum, RmsNorm, *_QUANTISERS)), "shard+gather"]


def require_pattern_name(name: str) -> None:
    if name not in pattern_names():
        raise UsageError(f"pattern must be one of {', '.join(pattern_names())}, not {name!r:.60}")


def example_pattern(name: str, shape: Shape, device: torch.device, seed: int = 0) -> Pattern:
    """`seed` picks this rank's part of the sum. What follows the sum is the same for any seed."""
    if name not in half_names():
        require_pattern_name(name)

    def example(step_name: str, seed: int) -> Any:
        generator = torch.Generator(device).manual_seed(seed)
        return STEPS[step_name].example(
            shape, lambda *size: torch.randn(size, generator=generator, device=device)
        )

    first, _, last = name.rpartition("+")
    prologue, final = example(first or Input.name, seed + 1), example(last, 0)
    if isinstance(final, Quantiser):
        return Pattern(prologue, example(RmsNorm.name, 0), final, keeps_norm=False)
    return Pattern(prologue, final)

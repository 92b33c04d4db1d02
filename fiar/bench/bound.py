"""An implementation at one size, on real ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fiar.bench.pattern_cases import PatternCase
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Sum
from fiar.runtime.signature import Signature


@dataclass(frozen=True)
class Bound:
    name: str
    case: PatternCase  # what `call` computes
    call: Callable[[], Sequence[Tensor]]  # returns the pattern's outputs
    strategy: str | None = None
    exact: bool = False
    capturable: bool = True
    overwrites_input: bool = False


# Raises where it cannot take the case. It makes no call.
Implementation = Callable[[PatternCase], Bound]


def bare(case: PatternCase) -> PatternCase:
    """The plain sum of the same inputs."""
    return PatternCase(Pattern(case.pattern.prologue, Sum()), case.sums)


def new_outputs(case: PatternCase) -> list[Any]:
    return Signature(case.pattern, case.sums.inputs.device).complete()

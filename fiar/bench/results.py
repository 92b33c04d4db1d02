"""What a benchmark is asked for, and the rows that it gives."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from fiar.capacity import element_bytes

DEFAULT_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

Row = dict[str, Any]
OnProgress = Callable[[int, int], None]  # (sizes done, sizes in all)


@dataclass(frozen=True)
class Sweep:
    tokens: tuple[int, ...]
    hidden: tuple[int, ...]
    dtype: str
    modes: tuple[str, ...] = ("eager", "graph")
    backend: str = "auto"
    pdl: bool = False  # on for every implementation, with early release
    gemm: bool = False  # a GEMM before and after each call
    repeats: int = 21
    timeout_s: float = 600
    pattern: str = "norm"
    models: tuple[str, ...] = ()  # for the layer method, as are the simulated wire and the weights
    wire_us: float = 0
    weights: str = "same"

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(tokens, hidden) for hidden in self.hidden for tokens in self.tokens]

    @property
    def largest_input_bytes(self) -> int:
        return max(self.tokens) * max(self.hidden) * element_bytes(self.dtype)


class Candidate(Protocol):
    """One implementation, ready to be timed at one size."""

    name: str
    strategy: str | None

    def time_us(self) -> float:
        """The time of one call, averaged over a batch of them."""

    def wrong(self) -> int:
        """The wrong elements in what the last timed call wrote."""


def interleave(candidates: Sequence[Candidate], repeats: int) -> list[list[float]]:
    """Each contender's times. They take turns, so that drift in the machine hits all alike."""
    for candidate in candidates:
        candidate.time_us()
    rounds = [[candidate.time_us() for candidate in candidates] for _ in range(repeats)]
    return [list(times) for times in zip(*rounds, strict=True)]


def spread(times_us: Sequence[float]) -> float:
    """The range of the middle half."""
    low, _, high = statistics.quantiles(times_us) if len(times_us) > 1 else (0, 0, 0)
    return round(high - low, 3)


def make_row(
    candidate: Candidate,
    mode: str,
    shape: tuple[int, int],
    sweep: Sweep,
    world_size: int,
    time_us: float,
    wrong: int,
) -> Row:
    """Bandwidths are defined as in nccl-tests."""
    size_bytes = shape[0] * shape[1] * element_bytes(sweep.dtype)
    algbw_gb_s = size_bytes / time_us / 1e3
    return {
        "tokens": shape[0],
        "hidden": shape[1],
        "dtype": sweep.dtype,
        "size_bytes": size_bytes,
        "mode": mode,
        "implementation": candidate.name,
        "strategy": candidate.strategy,
        "time_us": round(time_us, 3),
        "algbw_gb_s": round(algbw_gb_s, 3),
        "busbw_gb_s": round(algbw_gb_s * 2 * (world_size - 1) / world_size, 3),
        "wrong": wrong,
    }

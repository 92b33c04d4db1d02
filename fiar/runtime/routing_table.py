"""The routing table: by pattern and size, which backends to prefer. It is the same on all ranks."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from fiar.capacity import format_bytes
from fiar.capacity.backend_order import FUSION_PAYS_BYTES, LARGEST_TIMED_BYTES
from fiar.capacity.route import COLLECTIVE
from fiar.patterns.pattern import pattern_names
from fiar.runtime.halves import HALVES

# The patterns that are timed. Any other goes by the norm's ranking, less the fallback, whose
# steps for it run in torch and are slow, unless the caller has kernels of its own for them.
TIMED_PATTERNS = ("norm", "sum")
# A candidate goes before one that is earlier in the order only if it is this many times faster.
MARGIN = 1.1

# Seconds per call, by pattern and size. A gather's size is its output's, and any other its input's.
Times = Mapping[tuple[str, int], float]


class Band(NamedTuple):
    up_to_bytes: int
    ranking: tuple[str, ...]  # best first, with the fallback among them


@dataclass(frozen=True)
class RoutingTable:
    source: str  # 'choice', 'profile', 'timing' or 'order'
    bands: Mapping[str, Sequence[Band]]  # of each timed pattern, smallest first
    patterns: Mapping[str, Collection[str]]  # of each backend that is still a candidate
    own_patterns: Collection[str] = ()

    def choose(
        self,
        pattern: str,
        size_bytes: int,
        unfit: Collection[str] = (),
        fuses: Callable[[str], bool] = lambda _: True,
    ) -> str:
        """The best backend that fuses the call, else the best for its sum, else the fallback.

        The workspaces of `unfit` cannot take it. `fuses` knows more of it than its pattern's name.
        """
        is_own = pattern in self.own_patterns
        # Past the timed sizes the sum decides for all, so only one backend has a large workspace.
        bands = self._bands("sum" if is_own and size_bytes > LARGEST_TIMED_BYTES else pattern)
        ranking = next((band.ranking for band in bands if size_bytes <= band.up_to_bytes), ())
        able = [name for name in ranking if name in self.patterns and name not in unfit]
        ahead = [name for name in able if ranking.index(name) < ranking.index(COLLECTIVE)]
        fastest = ahead[0] if ahead else COLLECTIVE
        eligible = ahead if is_own or pattern in self.bands else able
        is_past_fusion = is_own and pattern not in TIMED_PATTERNS and size_bytes > FUSION_PAYS_BYTES
        if eligible == [fastest] or is_past_fusion:
            return fastest
        return next((n for n in eligible if pattern in self.patterns[n] and fuses(n)), fastest)

    def why_collective(self, pattern: str, size_bytes: int) -> str:
        steps = self._routes_of(pattern)
        if steps and size_bytes > steps[-1][0]:
            return f"past the cutoff of {format_bytes(steps[-1][0])}"
        return f"the {self.source} found the collective faster at this size"  # a metric's label

    def routes(self) -> dict[str, list[tuple[int, str]]]:
        """For each pattern, (up to so many bytes of input, the backend), smallest first."""
        names = dict.fromkeys([*self.bands, *pattern_names()])
        return {pattern: self._routes_of(pattern) for pattern in names}

    def winners(self, *patterns: str) -> list[str]:
        """Those that serve any of `patterns`, or any at all. The smallest norm's is first."""
        routes = self.routes()
        names = (name for pattern in patterns or routes for _, name in routes[pattern])
        return [name for name in dict.fromkeys(names) if name != COLLECTIVE]

    def largest_input_bytes(self, name: str) -> int:
        """The all-reduce that this backend's workspace is sized for.

        Gathers and reduce-scatters go in chunks, so they make no workspace larger.
        """
        routes = (route for pattern, route in self.routes().items() if pattern not in HALVES)
        sizes = (size for route in routes for size, backend in route if backend == name)
        return max(sizes, default=FUSION_PAYS_BYTES)

    def among(self, names: Collection[str]) -> "RoutingTable":
        return replace(self, patterns={n: own for n, own in self.patterns.items() if n in names})

    def __str__(self) -> str:
        alike: dict[str, list[str]] = defaultdict(list)
        for pattern, steps in self.routes().items():
            text = ", ".join(f"{name} to {format_bytes(size)}" for size, name in steps)
            alike[text or COLLECTIVE].append(pattern)
        usual = max(alike, key=lambda text: len(alike[text]))
        parts = [f"{' and '.join(alike[text])} on {text}" for text in alike if text != usual]
        parts.append(f"{'the rest' if parts else 'all'} on {usual}")
        return f"routes by {self.source}: {'; '.join(parts)}"

    def _routes_of(self, pattern: str) -> list[tuple[int, str]]:
        steps: list[tuple[int, str]] = []
        edges = {band.up_to_bytes for bands in self.bands.values() for band in bands}
        edges |= {min(size, max(edges)) for size in (FUSION_PAYS_BYTES, LARGEST_TIMED_BYTES)}
        for up_to_bytes in sorted(edges):
            name = self.choose(pattern, up_to_bytes)
            if steps and steps[-1][1] == name:
                steps.pop()
            steps.append((up_to_bytes, name))
        return steps[:-1] if steps[-1][1] == COLLECTIVE else steps

    def _bands(self, pattern: str) -> Sequence[Band]:
        return self.bands.get(pattern, self.bands["norm"])


def bands_by_cutoff(cutoffs_bytes: Mapping[str, int]) -> dict[str, list[Band]]:
    """The candidates in their order, each until its own cutoff."""
    bands = []
    for edge in sorted(set(cutoffs_bytes.values())):
        serving = [name for name, cutoff in cutoffs_bytes.items() if cutoff >= edge]
        bands.append(Band(edge, tuple(dict.fromkeys([*serving, COLLECTIVE, *cutoffs_bytes]))))
    return dict.fromkeys(TIMED_PATTERNS, bands)


def bands_by_time(
    times: Mapping[str, Times], cutoff_bytes: int, patterns: Sequence[str] = TIMED_PATTERNS
) -> dict[str, list[Band]]:
    """From the candidates' times, in their order. A band ends midway to the next size."""
    sizes = sorted({size for own in times.values() for _, size in own})
    edges = [*(math.isqrt(low * high) for low, high in pairwise(sizes)), cutoff_bytes]
    return {
        pattern: [
            Band(edge, _rank({n: own.get((pattern, size), math.inf) for n, own in times.items()}))
            for size, edge in zip(sizes or [0], edges, strict=True)
        ]
        for pattern in patterns
    }


def _rank(times_s: Mapping[str, float]) -> tuple[str, ...]:
    left, ranking = dict(times_s), []
    while left:
        ranking.append(next(n for n in left if left[n] <= MARGIN * min(left.values())))
        del left[ranking[-1]]
    return tuple(ranking)

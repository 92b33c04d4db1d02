"""Capacity: the token counts that one buffer takes. It is a set, and can have holes."""

from collections.abc import Iterable
from dataclasses import dataclass

from fiar.capacity.layouts import Layout, Strategy

STRATEGIES: tuple[Strategy, Strategy] = ("oneshot", "twoshot")


@dataclass(frozen=True)
class Capacity:
    """A buffer of a known size. `oneshot_limit_bytes` overrides the layout's crossover."""

    layout: Layout
    buffer_bytes: int
    oneshot_limit_bytes: int | None = None

    def tokens(self, strategy: Strategy, hidden: int, dtype: object) -> range:
        """The token counts that fit when `strategy` is forced."""
        if not self.layout.takes(dtype):
            return range(0)
        row_bytes = self.layout.row_bytes(hidden, dtype)
        return self.layout.fitting_tokens(strategy, self.buffer_bytes, row_bytes)

    def crossover_tokens(self, hidden: int, dtype: object) -> int:
        """The last token count at which one-shot is preferred."""
        limit_bytes = self.oneshot_limit_bytes
        if limit_bytes is None:
            limit_bytes = self.layout.oneshot_limit_bytes
        return limit_bytes // (self.layout.row_bytes(hidden, dtype) * self.layout.world_size)

    def preferred(self, tokens: int, hidden: int, dtype: object) -> Strategy:
        return "oneshot" if tokens <= self.crossover_tokens(hidden, dtype) else "twoshot"

    def strategy(self, tokens: int, hidden: int, dtype: object) -> Strategy | None:
        """The preferred strategy if it fits, else the other if that fits, else None."""
        order = STRATEGIES[:: 1 if self.preferred(tokens, hidden, dtype) == "oneshot" else -1]
        return next(
            (strategy for strategy in order if tokens in self.tokens(strategy, hidden, dtype)), None
        )

    def auto_tokens(self, hidden: int, dtype: object) -> list[range]:
        """The token counts whose preferred strategy fits: on mnnvl, all that AUTO survives."""
        oneshot, twoshot = (self.tokens(strategy, hidden, dtype) for strategy in STRATEGIES)
        switch = self.crossover_tokens(hidden, dtype) + 1
        return merge_ranges(
            [range(1, min(oneshot.stop, switch)), range(max(twoshot.start, switch), twoshot.stop)]
        )

    def usable_tokens(self, hidden: int, dtype: object) -> int:
        """The largest n such that 1 to n tokens each fit in one launch."""
        fitting = merge_ranges(self.tokens(strategy, hidden, dtype) for strategy in STRATEGIES)
        return fitting[0][-1] if fitting and fitting[0].start == 1 else 0


def merge_ranges(ranges: Iterable[range]) -> list[range]:
    """The same numbers as sorted ranges that neither touch nor are empty."""
    merged: list[range] = []
    for span in sorted(filter(None, ranges), key=lambda span: span.start):
        if merged and span.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged

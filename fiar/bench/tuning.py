"""From a benchmark's rows to the tunings of a profile."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fiar.bench.harness import Row
from fiar.capacity.profile import Tuning

Times = Mapping[int, float]  # microseconds, by bytes of input


def derive_tunings(rows: Sequence[Row], world_size: int) -> tuple[Tuning, ...]:
    """Fastest first, by the geometric mean over all sizes with each backend's best routes."""
    times = _times_by_size(rows)
    collective = times["fiar-collective"]
    sizes = sorted(collective)
    scored = [(_log_sum(collective, sizes), Tuning("collective"))]
    for backend in [name.split("-")[1] for name in times if name.endswith("-oneshot")]:
        oneshot, twoshot = times[f"fiar-{backend}-oneshot"], times[f"fiar-{backend}-twoshot"]
        crossover = _last_size_for(oneshot, twoshot, sizes)
        best = {size: (oneshot if size <= crossover else twoshot)[size] for size in sizes}
        cutoff = _last_size_for(best, collective, sizes)
        routed = {size: (best if size <= cutoff else collective)[size] for size in sizes}
        cutoff_bytes = None if cutoff == sizes[-1] else max(cutoff, 1)
        scored.append(
            (_log_sum(routed, sizes), Tuning(backend, crossover * world_size, cutoff_bytes))
        )
    return tuple(tuning for _, tuning in sorted(scored, key=lambda pair: pair[0]))


def _times_by_size(rows: Sequence[Row]) -> dict[str, Times]:
    """Of each implementation. Shapes of equal size share the geometric mean of their times.

    Graph times count where there are any, since decoding replays graphs.
    """
    by_size: dict[str, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        by_size[row["implementation"]][row["size_bytes"]].append(row)

    def mean_us(alike: list[Row]) -> float:
        replayed = [row for row in alike if row["mode"] == "graph"]
        return statistics.geometric_mean(row["time_us"] for row in replayed or alike)

    return {
        name: {size: mean_us(alike) for size, alike in sizes.items()}
        for name, sizes in by_size.items()
    }


def _last_size_for(small: Times, large: Times, sizes: Sequence[int]) -> int:
    """The switch from `small` to `large` that costs least over all sizes, so that one noisy size
    does not decide it. 0 if `large` should take them all."""
    count = min(
        range(len(sizes) + 1),
        key=lambda count: _log_sum(small, sizes[:count]) + _log_sum(large, sizes[count:]),
    )
    return sizes[count - 1] if count else 0


def _log_sum(times: Times, sizes: Sequence[int]) -> float:
    return sum(math.log(times[size]) for size in sizes)

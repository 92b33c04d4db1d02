"""The rivals that can run as one rank whose peers' data is already there."""

import statistics
from collections.abc import Callable, Iterator

from fiar.bench.baselines import flashinfer, sglang, symmetric_memory
from fiar.bench.baselines.mnnvl import FlashInferSolo
from fiar.bench.baselines.trtllm import TrtllmSolo
from fiar.bench.pattern_cases import PatternCase
from fiar.bench.results import interleave
from fiar.bench.solo_candidates import SoloCandidate, Surroundings
from fiar.bench.solo_workspaces import SoloWorkspaces
from fiar.capacity import Strategy
from fiar.errors import FiarError

NOT_SOLO = flashinfer.UNTIMED | dict.fromkeys(
    [symmetric_memory.NAME, "nccl", "nccl+norm"], "it needs real ranks"
)
_TRIAL_REPEATS = 5


def solo_baselines(
    case: PatternCase,
    strategy: Strategy,
    count_calls: Callable[[Strategy], int],
    pdl: bool,
    surroundings: Surroundings | None,
    skipped: dict[str, str],
) -> Iterator[SoloCandidate]:
    """Each with its fastest settings. One that cannot run leaves its reason in `skipped`."""
    sums, pattern, calls = case.sums, case.pattern, count_calls(strategy)
    # SGLang is last: importing it moves the cache of a FlashInfer that is imported after it.
    settings: dict[str, Callable[[], list[SoloWorkspaces]]] = {
        FlashInferSolo.name: lambda: [FlashInferSolo(sums, strategy, calls, pdl)],
        TrtllmSolo.name: lambda: [TrtllmSolo(sums, pattern, count_calls("oneshot"), pdl)],
        sglang.NAME: lambda: [
            sglang.SglangSolo(sums, pattern, strategy, calls, cluster)
            for cluster in sglang.cluster_sizes(pattern)
        ],
    }
    for name, set_up in settings.items():
        try:
            trials = [SoloCandidate(each, case, surroundings) for each in set_up()]
        except FiarError as error:
            skipped[name] = str(error)
        except Exception as error:  # its import, its compiler or its checks: anything
            skipped[name] = f"{type(error).__name__}: {error}"
        else:
            times_us = [statistics.median(each) for each in interleave(trials, _TRIAL_REPEATS)]
            yield trials[times_us.index(min(times_us))]

"""Calls of mixed sizes and patterns, with ranks out of step: what shows a race on a real wire."""

import random
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.distributed as dist

from fiar.allreduce import AllReduce
from fiar.backends.cuda_variants import build_ahead
from fiar.backends.streams import capture
from fiar.bench.cases import PatternCase, is_exact, without_warnings
from fiar.capacity import Demand
from fiar.capacity.layouts import DEFAULT_ONESHOT_LIMIT_BYTES
from fiar.distributed.store import StoreGroup
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import pattern_names
from fiar.tools.check.trial import HalvesTrial, Trial

_NORM_TOKENS = (1, 1, 2, 3, 4, 7, 9, 16, 56, 57, 256)
_PATTERN_TOKENS = (2, 70)
_HALVES_TOKENS = (1, 3, 20)  # per rank
_NARROW = 512  # a drafter's hidden size
_WIDEST_BLOCK = 128  # of any quantiser
_LONGEST_DELAY_S = 2e-4
_GPU_CYCLES_PER_S = 2e9
_own_random = random.SystemRandom()  # ranks may be forks of one process


def run_soak(
    group: dist.ProcessGroup,
    device: torch.device,
    *,
    backend: str,
    hidden: int,
    duration_s: float,
    timeout_s: float,
    max_workspace_bytes: int | None = None,
) -> dict[str, Any]:
    """Each call has other inputs than the last few, so data left in a buffer gives a wrong sum."""
    store_group = StoreGroup.of(group, timeout_s)
    cases = _make_cases(store_group, hidden, device)
    open_allreduce = partial(
        AllReduce,
        group,
        [
            Demand(hidden_size, max(_NORM_TOKENS), torch.bfloat16)
            for hidden_size in (hidden, _NARROW)
        ],
        device=device,
        backend=backend,
        max_workspace_bytes=max_workspace_bytes,
        timeout_s=timeout_s,
        oneshot_limit_bytes=DEFAULT_ONESHOT_LIMIT_BYTES,
    )
    with (
        without_warnings(),
        open_allreduce(pdl=True, release_early=True) as first,
        open_allreduce() as second,
    ):
        lanes = _Lane(first, cases), _Lane(second, cases)
        _add_halves(lanes, hidden)
        served_by = lanes[0].backends | lanes[1].backends
        if "cuda" in served_by:
            with store_group.propagating_errors("the build of every pattern"):
                capability = torch.cuda.get_device_capability(device)
                build_ahead(store_group.size, capability, ["all"], ["bfloat16"])
        if served_by != {"cuda"}:  # other kernels do not promise to leave each other room
            lanes[1].stream = lanes[0].stream
        can_capture = device.type == "cuda" and "collective" not in served_by
        order, shared_random = list(range(len(lanes[0].trials))), random.Random(0)
        _run_round(lanes, order)
        if can_capture:
            for lane in lanes:
                lane.capture(shared_random.sample(order, len(order)))
        rounds, replayed_rounds, end_s = 1, 0, time.monotonic() + duration_s
        while rounds == 1 or all(store_group.all_gather(time.monotonic() < end_s, "the soak")):
            shared_random.shuffle(order)
            is_replay = can_capture and rounds % 2 == 1
            _run_round(lanes, None if is_replay else order)
            rounds, replayed_rounds = rounds + 1, replayed_rounds + is_replay
    wrong = sum(store_group.all_gather(lanes[0].wrong + lanes[1].wrong, "the soak"), Counter[str]())
    calls_a_round = sum(trial.CALLS for lane in lanes for trial in lane.trials)
    return {
        "calls": rounds * calls_a_round,
        "replayed": replayed_rounds * calls_a_round,
        "streams": len({lane.stream for lane in lanes} - {None}),
        "wrong": wrong.total(),
        "wrong_by_case": dict(wrong),
    }


def _make_cases(store_group: StoreGroup, hidden: int, device: torch.device) -> list[PatternCase]:
    hidden_size = _NARROW if hidden % _WIDEST_BLOCK else hidden
    plans = [("norm", shape) for shape in product(_NORM_TOKENS, (hidden, _NARROW))]
    plans += [
        (name, (tokens, hidden_size)) for name in pattern_names() for tokens in _PATTERN_TOKENS
    ]
    return [
        PatternCase.random(
            name, store_group.size, store_group.rank, Shape(size, torch.bfloat16), device, seed
        )
        for seed, (name, size) in enumerate(plans)
    ]


class _Lane:
    """One AllReduce, with its stream, its outputs and its graph."""

    def __init__(self, ar: AllReduce, cases: Sequence[PatternCase]) -> None:
        self.ar, self.backends = ar, set[str]()
        self.trials: list[Trial | HalvesTrial] = []
        for case in cases:
            shape = case.pattern.shape
            route, sum_route = (
                ar.route(shape.tokens, shape.hidden, shape.dtype, name)
                for name in (case.pattern.name, "sum")
            )
            self.backends |= {route.backend, sum_route.backend}
            self.trials.append(Trial(ar, case, is_exact(ar, route)))
        self.stream = torch.cuda.Stream(ar.device) if ar.device.type == "cuda" else None
        self.wrong: Counter[str] = Counter()

    def on_stream(self) -> Any:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def capture(self, order: Sequence[int]) -> None:
        torch.cuda.synchronize()  # a replay cannot wait for the calls made so far
        self.graph = capture(lambda: [self.trials[index].run() for index in order], self.stream)


def _add_halves(lanes: Sequence[_Lane], hidden: int) -> None:
    """Those that fiar's kernels take. The others would only try NCCL."""
    for seed, size in enumerate(product(_HALVES_TOKENS, (hidden, _NARROW))):
        trials = [HalvesTrial(lane.ar, *size, torch.bfloat16, seed) for lane in lanes]
        if all(trial.is_on_kernels for trial in trials):
            for lane, trial in zip(lanes, trials, strict=True):
                lane.trials.append(trial)
                lane.backends.add(lane.ar.route(*size, torch.bfloat16, "all_gather").backend)


def _run_round(lanes: Sequence[_Lane], order: Sequence[int] | None) -> None:
    """Each lane makes all its calls in this `order`, or else replays its graph."""
    for lane in lanes:
        for trial in lane.trials:
            trial.spoil_outputs()
        if lane.stream:
            lane.stream.wait_stream(torch.cuda.current_stream(lane.ar.device))
    for index in [None] if order is None else order:
        for lane in lanes:
            with lane.on_stream():
                if index is None or _own_random.random() < 0.1:
                    _delay(lane.ar.device, _own_random.uniform(0, _LONGEST_DELAY_S))
                (lane.graph.replay if index is None else lane.trials[index].run)()
    for lane in lanes:
        lane.ar.check()
        if lane.stream:
            lane.stream.synchronize()  # check() does not wait for the NCCL fallback
    for lane in lanes:
        for trial in lane.trials:
            lane.wrong[trial.name] += trial.count_wrong()


def _delay(device: torch.device, delay_s: float) -> None:
    if device.type == "cuda":
        torch.cuda._sleep(int(delay_s * _GPU_CYCLES_PER_S))
    else:
        time.sleep(delay_s)

"""Chooses between fiar's GEMM and the vendor's, by checking and timing each shape on this GPU."""

import itertools
import logging
import statistics
import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from fiar.backends.streams import capture, is_capturing
from fiar.distributed.store import StoreGroup
from fiar.errors import SetupError
from fiar.gemm import kernel
from fiar.gemm.operands import Operands
from fiar.gemm.tiling import Tiling, padded_tokens, tilings
from fiar.gemm.vendor import vendor_gemm

logger = logging.getLogger("fiar")

Vendor = Callable[[Operands], Tensor]
_CALL_NS = 4000  # a short all-reduce, wire included
_LAUNCHES, _ROUNDS = 8, 5
_MARGIN_US = 0.2  # a tie goes to the vendor


class Chain(NamedTuple):
    """Where a GEMM stands, which decides what it is timed in."""

    loads_early: bool = False  # nothing that may still be running writes its weight
    follows_call: bool = False  # an all-reduce comes before it, and lets it start early
    vendor: Vendor = vendor_gemm
    precedes_call: bool = False  # it makes an all-reduce's input, and may send it


class Timing(NamedTuple):
    tiling: Tiling  # fiar's fastest
    gain_us: float  # over the vendor's GEMM

    @property
    def winner(self) -> Tiling | None:
        return self.tiling if self.gain_us > _MARGIN_US else None


_timings: dict[Hashable, Timing | None] = {}
_lock = threading.RLock()


def choose(operands: Operands, chain: Chain) -> Tiling | None:
    """The fastest tiling, or None for the vendor's GEMM."""
    timing = measure(operands, chain)
    return timing.winner if timing else None


class GroupChoices:
    """The first rank to time a shape chooses for all that have its model of GPU.

    Tilings round differently. With a replicated weight, such as a router's or an LM head's, ranks
    that chose apart would go on to pick different experts or tokens.
    """

    def __init__(self, store_group: StoreGroup, gpu_name: str | None) -> None:
        self._store_group, self._gpu_name = store_group, gpu_name
        self._chosen: dict[Hashable, Tiling | None] = {}

    def choose(
        self, operands: Operands, chain: Chain, *, is_forced: bool = False, may_time: bool = True
    ) -> Tiling | None:
        """As the function. With `is_forced`, fiar's GEMM need not be the faster."""
        if not (timing := measure(operands, chain, may_time=may_time)):
            return None
        key = self._gpu_name, _problem(operands), chain.follows_call, chain.precedes_call
        if key not in self._chosen:
            own = timing.tiling if is_forced else timing.winner
            self._chosen[key] = self._store_group.first_offer(f"gemm/{key}", own)
        return self._chosen[key]


def measure(operands: Operands, chain: Chain, *, may_time: bool = True) -> Timing | None:
    """None where fiar's GEMM cannot run. It never reads `x`.

    The first call at a shape times it, and waits for the GPU. In a capture or without
    `may_time`, a new shape gets None.
    """
    if not kernel.takes(operands):
        return None
    x, weight, *_ = operands
    key = weight.device, _problem(operands), chain
    if key not in _timings and may_time and not is_capturing():
        with _lock, torch.cuda.device(x.device), torch.inference_mode():
            try:
                _timings[key] = _fastest(_with_random_x(operands), chain)
            except (SetupError, RuntimeError) as error:  # no compiler, memory or room for a cluster
                _timings[key] = None
                logger.warning("fiar: a %dx%d weight keeps its GEMM: %s", *weight.shape, error)
    return _timings.get(key)


def _problem(operands: Operands) -> Hashable:
    """What operands with one timing have in common."""
    _, weight, bias, _, weight_scales, dtype = operands
    return (
        *(weight.shape, weight.dtype, dtype, padded_tokens(operands.tokens)),
        *(bias is None, operands.has_group_scales, getattr(weight_scales, "shape", None)),
    )


def candidates(operands: Operands) -> list[Tiling]:
    weight, gpu = operands.weight, torch.cuda.get_device_properties(operands.weight.device)
    problem = operands.tokens, len(weight), weight.shape[1] * weight.itemsize
    found = tilings(*problem, operands.scales_chunks, gpu.multi_processor_count, gpu.major == 9)
    return list(dict.fromkeys(found))


def _fastest(operands: Operands, chain: Chain) -> Timing | None:
    expected = chain.vendor(operands)
    # Wide enough for the vendor's own rounding, and far below what a wrong index would give.
    tolerance = expected.float().abs().amax() / 32
    runs: dict[Tiling, Callable[[], object]] = {}
    out = torch.empty_like(expected)
    for tiling in candidates(operands):
        run = partial(kernel.launch, operands, tiling, chain.loads_early, out.fill_(torch.nan))
        run()
        if (out.float() - expected).abs().amax() <= tolerance:
            runs[tiling] = run
        elif tolerance.isfinite():
            raise SetupError(f"fiar's disagrees with it, with {tiling}")
    if not runs:
        return None
    vendor_us, *own_us = time_us(operands, chain, [partial(chain.vendor, operands), *runs.values()])
    best_us, best = min(zip(own_us, runs, strict=True))
    return Timing(best, vendor_us - best_us)


def time_us(operands: Operands, chain: Chain, runs: list[Callable[[], object]]) -> list[float]:
    """Each in a graph, in turns, with a weight that is not in the L2 cache."""
    cache_bytes = torch.cuda.get_device_properties(operands.x.device).L2_cache_size
    filler = operands.x.new_zeros((4096, cache_bytes // 8192), dtype=torch.float32)

    def in_chain(run: Callable[[], object]) -> None:
        for _ in range(_LAUNCHES):
            filler.amax(1)
            if chain.follows_call:
                kernel.pause(operands, _CALL_NS)
            run()
            if chain.precedes_call:
                kernel.pause(operands, 0)

    stream = _timing_stream(operands.x.device)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        in_chain(runs[0])  # cuBLAS sets a stream up at its first use
        graphs = [capture(partial(in_chain, run), stream) for run in runs]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS * len(runs) + 1)]
        in_chain(runs[0])  # so that the host is ahead
        for event, graph in zip(events, graphs * _ROUNDS, strict=False):
            event.record()
            graph.replay()
        events[-1].record()
    stream.synchronize()
    times_us = [1e3 * a.elapsed_time(b) / _LAUNCHES for a, b in itertools.pairwise(events)]
    return [statistics.median(times_us[index :: len(runs)]) for index in range(len(runs))]


@cache
def _timing_stream(device: torch.device) -> torch.cuda.Stream:
    """Just one, since torch keeps a cuBLAS workspace for each stream."""
    return torch.cuda.Stream(device)


def _with_random_x(operands: Operands) -> Operands:
    x, x_scales = operands.x, operands.x_scales
    generator = torch.Generator(x.device).manual_seed(0)
    x = torch.randn(x.shape, generator=generator, device=x.device).to(x.dtype)
    if x_scales is not None:
        # With the same strides, which may pad rows for the vendor's GEMM, or repeat one scale.
        stored = x_scales.new_empty(x_scales.untyped_storage().nbytes() // x_scales.itemsize)
        stored.uniform_(0.01, 0.02, generator=generator)
        x_scales = stored.as_strided(x_scales.shape, x_scales.stride())
    return operands._replace(x=x, x_scales=x_scales)

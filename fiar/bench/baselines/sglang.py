"""SGLang's push kernels: its fused all-reduce + residual + RMSNorm, and its plain sum.

A rank has two phases of a slot for each sender, and a word of zero bits means "not here yet".
The kernels wait for such a word without limit, and always launch with PDL.
"""

import importlib
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fiar.backends.base import BackendContext
from fiar.bench.baselines.symmetric_memory import share_zeros
from fiar.bench.bound import Bound, Implementation, new_outputs
from fiar.bench.cases import Case
from fiar.bench.launches import PatternCall
from fiar.bench.pattern_cases import PatternCase
from fiar.bench.results import Sweep
from fiar.bench.solo_workspaces import SoloWorkspaces
from fiar.capacity import Strategy, format_bytes
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.capacity.units import MIB, round_up
from fiar.errors import SetupError
from fiar.patterns.pattern import Pattern

NAME = "sglang-push"
_RELEASE = "1.0."  # with another layout, a kernel could wait for ever
_MOST_BYTES = 16 * MIB  # SGLang's own limit for an input
_SLOT_ALIGNMENT_BYTES = 1024
_MINUS_ZERO = {2: 0x8000, 4: -(1 << 31)}  # what a sender makes of a zero word, by element bytes
_WARP, _MOST_THREADS, _LARGEST_CLUSTER = 32, 1024, 8


def _import(module: str) -> ModuleType:
    try:
        version = importlib.import_module("sglang").__version__
    except ModuleNotFoundError as error:
        raise SetupError(f"{error.name} is not installed") from error
    if not version.startswith(_RELEASE):
        raise SetupError(f"it needs SGLang {_RELEASE}x, not {version}")
    return importlib.import_module(f"sglang.{module}")


def _slot_bytes(input_bytes: int) -> int:
    """With room for two-shot's two chunks, each of which is rounded up."""
    return round_up(input_bytes + VECTOR_BYTES, _SLOT_ALIGNMENT_BYTES)


def cluster_sizes(pattern: Pattern) -> list[int]:
    """The numbers of blocks that a row can be split over. Raises if no kernel takes `pattern`."""
    shape = pattern.shape
    if pattern.name not in ("sum", "norm"):
        raise SetupError("it is set up for the patterns sum and norm only")
    if pattern.prologue.reference().nbytes > _MOST_BYTES:
        raise SetupError(f"SGLang pushes inputs of up to {format_bytes(_MOST_BYTES)}")
    if pattern.name == "sum":
        return [1]
    threads = shape.hidden * shape.dtype.itemsize / VECTOR_BYTES
    sizes = [
        size
        for size in range(1, _LARGEST_CLUSTER + 1)
        if threads % (size * _WARP) == 0 and threads <= size * _MOST_THREADS
    ]
    if shape.dtype != torch.bfloat16 or not sizes:
        raise SetupError("its norm takes bfloat16 rows that split into whole warps")
    return sizes


def _communicator(rank: int, slots: list[Tensor], counter: Tensor) -> Any:
    """`slots` are every rank's. They and `counter` must outlive the result."""
    api = _import("kernels.ops.communication.all_reduce")
    sms = torch.cuda.get_device_properties(counter.device).multi_processor_count
    plane = api.PushPlane(rank, len(slots), workspaces=slots, counter=counter, default_blocks=sms)
    return api.Communicator(push=plane)


def _bind(communicator: Any, pattern: Pattern, strategy: Strategy, cluster: int) -> PatternCall:
    """Compiles. SGLang's wrappers are passed over, as they would compile in the first call."""
    shape, ranks, is_twoshot = pattern.shape, communicator.world_size, strategy == "twoshot"
    if pattern.name == "sum":
        api = _import("kernels.ops.communication.all_reduce")
        api.get_all_reduce_module(shape.dtype, ranks)
        algorithm = api.AllReduceAlgo["TWO_SHOT_PUSH" if is_twoshot else "ONE_SHOT_PUSH"]

        def add(pattern: Pattern, outputs: list[Any]) -> None:
            outputs[0] = api.custom_all_reduce(
                communicator, pattern.prologue.reference(), algorithm
            )

        return add
    kernel = _import("kernels.ops.communication.fused_all_reduce.push")._module(
        "residual_rms_norm", "all_reduce_residual_norm", ranks, shape.hidden, cluster, is_twoshot
    )

    def add_and_norm(pattern: Pattern, outputs: list[Any]) -> None:
        x, norm, (out, added) = pattern.prologue.reference(), vars(pattern.epilogue), outputs
        kernel.run(communicator, out, x, norm["residual"], added, norm["weight"], norm["eps"])

    return add_and_norm


class SglangSolo(SoloWorkspaces):
    name = NAME

    def __init__(
        self, case: Case, pattern: Pattern, strategy: Strategy, calls: int, cluster: int
    ) -> None:
        ranks, device = len(case.inputs), case.inputs.device
        arrived = arrivals(case, pattern.name, strategy).view(-1, VECTOR_BYTES // 4)
        # Most of a two-shot's slots stay empty. Writing them would push the rest out of the cache.
        [self._places] = arrived.any(1).nonzero(as_tuple=True)
        self._arrived = arrived[self._places]
        self._memory = arrived.new_zeros((calls + 1, 2 * len(arrived), arrived.shape[1]))
        self._counters = torch.zeros((calls, 16), dtype=torch.int64, device=device)
        *spaces, scratch = self._memory.view(torch.uint8).view(calls + 1, 2 * ranks, -1)
        self.strategy, self.buffers_bytes = strategy, scratch.nbytes
        self.launches = [
            _bind(
                _communicator(0, [own] + [scratch] * (ranks - 1), counter[:1]),
                pattern,
                strategy,
                cluster,
            )
            for own, counter in zip(spaces, self._counters, strict=True)
        ]

    def refill(self) -> None:
        self._counters.zero_()  # back to the first phase. A call empties all that it read.
        self._memory[:-1, self._places] = self._arrived


def arrivals(case: Case, pattern_name: str, strategy: Strategy) -> Tensor:
    """Rank 0's slots, as [sender, word], once every peer has sent. Its own slot is empty."""

    def sent(values: Tensor) -> Tensor:
        words = values.contiguous().view(torch.int32)
        return words.where(words != 0, _MINUS_ZERO[values.itemsize])

    inputs, total = sent(case.inputs), sent(case.total())
    ranks, words = len(inputs), total.numel()
    slots = inputs.new_zeros((ranks, _slot_bytes(total.nbytes) // 4))
    chunk = round_up(words, ranks * VECTOR_BYTES // 4) // ranks
    for peer in range(1, ranks):
        rows = slots[peer, :words].view(total.shape)
        if strategy == "oneshot":
            rows[:] = inputs[peer]
        elif pattern_name == "norm":  # a rank owns every `ranks`th row
            rows[::ranks], rows[peer::ranks] = inputs[peer, ::ranks], total[peer::ranks]
        else:  # a rank owns a chunk: first the peer's part of ours, then the sum of its own
            summed = total.view(-1)[peer * chunk :][:chunk]
            slots[peer, : chunk + len(summed)] = torch.cat([inputs[peer].view(-1)[:chunk], summed])
    return slots


def on_ranks(context: BackendContext, sweep: Sweep) -> dict[str, Implementation]:
    ranks = context.store_group.size
    choices = _import("srt.layers.communication.ar_fusion")
    shape = 2 * ranks, _slot_bytes(min(sweep.largest_input_bytes, _MOST_BYTES))
    memory, handle = share_zeros(context, shape[0] * shape[1])
    slots = [handle.get_buffer(rank, shape, torch.uint8) for rank in range(ranks)]
    counter = torch.zeros(1, dtype=torch.int64, device=context.device)
    communicator = _communicator(context.store_group.rank, slots, counter)

    def bind(strategy: Strategy, keep_alive: object, case: PatternCase) -> Bound:
        pattern, outputs = case.pattern, new_outputs(case)
        sizes = cluster_sizes(pattern)
        cluster = choices.get_cluster_size(pattern.shape.hidden) if len(sizes) > 1 else sizes[0]
        launch = _bind(communicator, pattern, strategy, cluster)

        def call() -> list[Tensor]:
            launch(pattern, outputs)
            return outputs[:]

        return Bound(f"{NAME}-{strategy}", case, call, strategy)

    strategies: tuple[Strategy, ...] = ("oneshot", "twoshot")
    return {f"{NAME}-{each}": partial(bind, each, (memory, handle, counter)) for each in strategies}

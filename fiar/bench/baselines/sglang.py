"""SGLang's push kernels: all-reduce, alone and with the norm, reduce-scatter and all-gather.

A rank has two phases of a slot for each sender, and a word of zero bits means "not here yet".
The kernels wait for such a word without limit, and always launch with PDL. They store once for
each peer, but for the all-gather, which from 8 ranks makes one multicast store. One GPU gives them
fiar's strategy and their fastest tuning. Real ranks time both strategies, at SGLang's cluster size.
"""

import importlib
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fiar.backends.base import BackendContext
from fiar.bench.baselines.collective import compiled_reference
from fiar.bench.baselines.symmetric_memory import share_zeros
from fiar.bench.cases import Case, PatternCase
from fiar.bench.harness import Bound, Implementation
from fiar.bench.sweep import Sweep
from fiar.bench.workspaces import PatternCall, SoloWorkspaces
from fiar.capacity import Strategy, format_bytes
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.capacity.units import MIB, round_up
from fiar.errors import SetupError
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm

NAME = "sglang-push"
_RELEASE = "1.0."  # with another layout, a kernel could wait for ever
_MOST_BYTES = 16 * MIB  # SGLang's own limit for an input
_SLOT_ALIGNMENT_BYTES = 1024
_MINUS_ZERO = {2: 0x8000, 4: -(1 << 31)}  # what a sender makes of a zero word, by element bytes
_WARP, _MOST_THREADS, _LARGEST_CLUSTER = 32, 1024, 8
_SCATTER_THREADS = [128, 256, 512]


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


def tunings(pattern: Pattern) -> list[int]:
    """The norm's blocks per row, or reduce-scatter's threads per block. Raises if it has none."""
    shape = pattern.shape
    if pattern.name not in ("sum", "norm") and pattern.collective == "all_reduce":
        raise SetupError("its all-reduce is set up for the patterns sum and norm only")
    if shape.tokens * shape.hidden * shape.dtype.itemsize > _MOST_BYTES:
        raise SetupError(f"SGLang pushes inputs of up to {format_bytes(_MOST_BYTES)}")
    if pattern.collective == "reduce_scatter":
        if shape.dtype != torch.bfloat16:
            raise SetupError("its reduce-scatter takes bfloat16 only")
        return _SCATTER_THREADS
    if pattern.name != "norm":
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


def _communicator(rank: int, slots: list[Tensor], counter: Tensor, multicast: int = 0) -> Any:
    """`slots` are every rank's. They and `counter` must outlive the result."""
    api = _import("kernels.ops.communication.all_reduce")
    sms = torch.cuda.get_device_properties(counter.device).multi_processor_count
    plane = api.PushPlane(
        rank,
        len(slots),
        workspaces=slots,
        counter=counter,
        default_blocks=sms,
        mc_workspace=multicast,
    )
    return api.Communicator(push=plane)


def _bind(communicator: Any, pattern: Pattern, strategy: Strategy, tuning: int) -> PatternCall:
    """Compiles. SGLang's wrappers are skipped, as they would compile in the first call."""
    shape, ranks, is_twoshot = pattern.shape, communicator.world_size, strategy == "twoshot"
    if pattern.collective == "all_gather":
        module = _import("kernels.ops.communication.nvlink_comm")._jit_push_module
        return partial(_all_gather, module(shape.dtype, ranks), communicator)
    if pattern.collective == "reduce_scatter":
        module = _import("kernels.ops.communication.sp_collective")._jit_module
        grid = communicator.push.default_blocks, tuning
        return partial(_reduce_scatter, module(ranks), communicator, grid)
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
        "residual_rms_norm", "all_reduce_residual_norm", ranks, shape.hidden, tuning, is_twoshot
    )

    def add_and_norm(pattern: Pattern, outputs: list[Any]) -> None:
        x, norm, (out, added) = pattern.prologue.reference(), vars(pattern.epilogue), outputs
        kernel.run(communicator, out, x, norm["residual"], added, norm["weight"], norm["eps"])

    return add_and_norm


def _all_gather(module: Any, communicator: Any, pattern: Pattern, outputs: list[Any]) -> None:
    """As SGLang gathers logits: the shards come stacked, and past one row are then transposed."""
    x, [out] = pattern.prologue.reference(), outputs
    rows, columns = x.shape
    stacked = out if rows == 1 else torch.empty_like(out)
    module.all_gather(communicator, x, stacked.view(-1, columns), None)
    if rows > 1:
        out.view(rows, -1, columns).copy_(stacked.view(-1, rows, columns).transpose(0, 1))


def _reduce_scatter(
    module: Any, communicator: Any, grid: tuple[int, int], pattern: Pattern, outputs: list[Any]
) -> None:
    """Its kernel adds the residual, but has no norm, which follows as a compiled kernel."""
    x, norm, total = pattern.prologue.reference(), vars(pattern.epilogue), outputs[-1]
    residual = norm["residual"].view(-1) if norm else None
    module.reduce_scatter_res(communicator, x.view(-1), total.view(-1), residual, True, *grid)
    if norm:
        alone = RmsNorm(norm["weight"], None, norm["eps"])
        outputs[0] = compiled_reference(alone.name)(alone, total, False)[0]


class SglangSolo(SoloWorkspaces):
    name = NAME

    def __init__(
        self, case: Case, pattern: Pattern, strategy: Strategy, calls: int, tuning: int
    ) -> None:
        ranks, device = len(case.inputs), case.inputs.device
        arrived = arrivals(case, pattern.name, strategy).view(-1, VECTOR_BYTES // 4)
        # Most of a two-shot's slots stay empty. Writing them would push the rest out of the cache.
        [self._indices] = arrived.any(1).nonzero(as_tuple=True)
        self._arrived = arrived[self._indices]
        self._memory = arrived.new_zeros((calls + 1, 2 * len(arrived), arrived.shape[1]))
        self._counters = torch.zeros((calls, 16), dtype=torch.int64, device=device)
        *spaces, scratch = self._memory.view(torch.uint8).view(calls + 1, 2 * ranks, -1)
        self.strategy, self.buffers_bytes = strategy, scratch.nbytes
        self.name += "+torch" if pattern.name == "scatter+norm" else ""
        self.launches = []
        for own, counter in zip(spaces, self._counters, strict=True):
            multicast = own.data_ptr() if pattern.collective == "all_gather" else 0
            communicator = _communicator(0, [own] + [scratch] * (ranks - 1), counter[:1], multicast)
            self.launches.append(_bind(communicator, pattern, strategy, tuning))

    def refill(self) -> None:
        self._counters.zero_()  # back to the first phase. A call empties all that it read.
        self._memory[:-1, self._indices] = self._arrived


def arrivals(case: Case, pattern_name: str, strategy: Strategy) -> Tensor:
    """Rank 0's slots, as [sender, word], once every peer has sent. Its own part is missing."""

    def sent(values: Tensor) -> Tensor:
        words = values.contiguous().view(torch.int32)
        return words.where(words != 0, _MINUS_ZERO[values.itemsize])

    inputs, total = sent(case.inputs), sent(case.total())
    ranks, words = len(inputs), total.numel()
    slots = inputs.new_zeros((ranks, _slot_bytes(total.nbytes) // 4))
    if pattern_name == "shard+gather":  # the shards are packed, with no regard to slots
        slots.view(-1)[words : ranks * words] = inputs[1:].flatten()
        return slots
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
        pattern, outputs = case.pattern, case.new_outputs()
        sizes = tunings(pattern)
        cluster = choices.get_cluster_size(pattern.shape.hidden) if len(sizes) > 1 else sizes[0]
        launch = _bind(communicator, pattern, strategy, cluster)

        def call() -> list[Tensor]:
            launch(pattern, outputs)
            return outputs[:]

        return Bound(f"{NAME}-{strategy}", case, call, strategy)

    strategies: tuple[Strategy, ...] = ("oneshot", "twoshot")
    return {f"{NAME}-{name}": partial(bind, name, (memory, handle, counter)) for name in strategies}

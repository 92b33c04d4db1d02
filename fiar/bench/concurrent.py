"""The concurrent method: all ranks on one GPU at once, a stream each. It leaves out the wire.

Grids that wait for each other must all be resident together. fiar's take a share of the GPU each.
FlashInfer's wait without limit, so they run only at sizes that surely fit.
"""

import os
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fiar.backends.cuda_launcher import CudaLauncher, Mapping, initialise, workspace_bytes
from fiar.backends.streams import capture
from fiar.bench.baselines import trtllm
from fiar.bench.baselines.solo import NOT_SOLO
from fiar.bench.cases import Case
from fiar.bench.graphs import replay_us
from fiar.bench.launches import PatternCall, bind_call
from fiar.bench.results import Candidate, OnProgress, Sweep, interleave, make_row, spread
from fiar.capacity import CudaLayout, Demand, plan_workspace
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.capacity.units import round_up
from fiar.errors import FiarError

_CALLS = 100
_TRTLLM_THREADS_PER_SM = 512  # at up to 128 registers a thread
_ONLY_SOLO = dict.fromkeys(
    ["flashinfer-mnnvl", "sglang-push"], "on one GPU it is set up only by --method solo and layer"
)


def give_each_stream_a_queue() -> None:
    """Must precede CUDA's start. Ranks whose streams share a queue would wait for ever."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"


class LocalRanks:
    """fiar's GPU workspaces for several ranks of this process, each with a stream of its own.

    The GPU is divided into `shares_a_rank` parts a rank, and a grid takes one. Grids of different
    shapes do not pack tightly, and those that start early under PDL hold their SMs too.
    """

    def __init__(
        self,
        streams: Sequence[torch.cuda.Stream],
        buffer_bytes: int,
        *,
        timeout_s: float,
        multicast: Sequence[int] | None = None,
        pdl: bool = False,
        shares_a_rank: int = 1,
        earlier_claims: int = 0,
    ) -> None:
        device, size = streams[0].device, len(streams)
        stride = round_up(workspace_bytes(buffer_bytes), 512)
        self.memory = torch.empty((size, stride), dtype=torch.uint8, device=device)
        initialise(self.memory, buffer_bytes)
        torch.cuda.synchronize(device)
        peers = [row.data_ptr() for row in self.memory]
        self.launchers = []
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                self.launchers.append(
                    CudaLauncher(
                        device,
                        Mapping(rank, peers, multicast[rank] if multicast else 0, buffer_bytes),
                        timeout_s=timeout_s,
                        pdl=pdl,
                        release_early=pdl,
                        gpu_share=size * shares_a_rank,
                        earlier_claims=earlier_claims,
                    )
                )


class _Ranks:
    def __init__(
        self,
        name: str,
        strategy: str,
        case: Case,
        launches: Sequence[PatternCall],
        streams: Sequence[torch.cuda.Stream],
        keep_alive: object,
    ) -> None:
        self.name, self._case, self._streams, self._keep_alive = name, case, streams, keep_alive
        self.strategy: str | None = strategy
        self._inputs = case.inputs.contiguous()
        self._outs, self._residuals = torch.full((2, *self._inputs.shape), torch.nan).to(
            self._inputs
        )
        torch.cuda.synchronize()

        def calls(rank: int) -> None:
            pattern = case.norm_pattern(self._inputs[rank])
            for _ in range(_CALLS):
                launches[rank](pattern, (self._outs[rank], self._residuals[rank]))

        self._graphs = [capture(partial(calls, r), stream) for r, stream in enumerate(streams)]

    def time_us(self) -> float:
        return replay_us(self._graphs, self._streams) / _CALLS

    def wrong(self) -> int:
        results = zip(self._outs, self._residuals, strict=True)
        return sum(self._case.wrong(*each, exact=self.name == "fiar-cuda") for each in results)


def _fiar(case: Case, streams: Sequence[torch.cuda.Stream]) -> _Ranks:
    (ranks, tokens, hidden), dtype = case.inputs.shape, case.inputs.dtype
    plan = plan_workspace(CudaLayout(ranks), [Demand(hidden, tokens, dtype)], cutoff_bytes=None)
    local = LocalRanks(streams, plan.buffer_bytes, timeout_s=5)
    strategy = plan.capacity.preferred(tokens, hidden, dtype)
    launches = [
        bind_call(each, case.norm_pattern(case.inputs[0]), strategy) for each in local.launchers
    ]
    return _Ranks("fiar-cuda", strategy, case, launches, streams, local)


def _trtllm(case: Case, streams: Sequence[torch.cuda.Stream]) -> _Ranks:
    """One-shot, which is FlashInfer's choice at every size that fits, with its default options."""
    ranks = len(case.inputs)
    buffers, flags = trtllm.allocate(case, ranks)
    launches = [
        trtllm.bind_oneshot(buffers.unbind(), flags[rank], rank, pdl=False) for rank in range(ranks)
    ]
    return _Ranks("flashinfer-trtllm", "oneshot", case, launches, streams, (buffers, flags))


def run_concurrent(
    sweep: Sweep, ranks: int, device: torch.device, progress: OnProgress
) -> dict[str, Any]:
    streams = [torch.cuda.Stream(device) for _ in range(ranks)]
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    rows, skipped = [], NOT_SOLO | _ONLY_SOLO
    for seed, (tokens, hidden) in enumerate(sweep.shapes):
        case = Case.random(ranks, tokens, hidden, getattr(torch, sweep.dtype), device, seed)
        own = _fiar(case, streams)
        own.time_us()
        candidates: list[Candidate] = [own]
        threads = case.inputs.numel() * case.inputs.itemsize // VECTOR_BYTES
        if own.wrong():
            skipped["flashinfer-trtllm"] = "the ranks' streams do not run at the same time"
        elif threads > sms * _TRTLLM_THREADS_PER_SM:
            skipped["flashinfer-trtllm"] = (
                "at larger sizes its grids may not fit on one GPU together"
            )
        else:
            try:
                candidates.append(_trtllm(case, streams))
            except (FiarError, RuntimeError) as error:
                skipped["flashinfer-trtllm"] = str(error)
        for candidate, times in zip(candidates, interleave(candidates, sweep.repeats), strict=True):
            time_us, wrong = statistics.median(times), candidate.wrong()
            row = make_row(candidate, "graph", (tokens, hidden), sweep, ranks, time_us, wrong)
            rows.append(row | {"spread_us": spread(times)})
        progress(seed + 1, len(sweep.shapes))
    return {"rows": rows, "skipped": skipped}

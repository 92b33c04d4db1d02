"""The concurrent method: all ranks on one GPU at once, a stream each. It leaves out the wire.

Grids that wait for each other must all be resident together. fiar's take a share of the GPU each.
FlashInfer's wait without limit, so they run only at sizes that surely fit.
"""

import os
from collections.abc import Sequence
from functools import partial

import torch

from fiar.backends.streams import capture
from fiar.bench.baselines import trtllm
from fiar.bench.cases import Case
from fiar.bench.harness import Candidate, Row, Run, measure, replay_us
from fiar.bench.solo import NOT_SOLO
from fiar.bench.workspaces import LocalRanks, PatternCall, bind_call
from fiar.capacity import CudaLayout, Demand, plan_workspace
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.errors import FiarError
from fiar.patterns.operand import Shape

_CALLS = 100
_TRTLLM_THREADS_PER_SM = 512  # at up to 128 registers a thread
_ONLY_SOLO = dict.fromkeys(
    ["flashinfer-mnnvl", "sglang-push"], "on one GPU it is set up only by --method solo and layer"
)


def give_each_stream_a_queue() -> None:
    """Must precede CUDA's start. Ranks whose streams share a queue would wait for ever."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"


class _Ranks(Candidate):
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
        self.strategy = strategy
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
        return sum(self._case.wrong(*pair, exact=self.name == "fiar-cuda") for pair in results)


def _fiar(case: Case, streams: Sequence[torch.cuda.Stream]) -> _Ranks:
    (ranks, tokens, hidden), dtype = case.inputs.shape, case.inputs.dtype
    plan = plan_workspace(CudaLayout(ranks), [Demand(hidden, tokens, dtype)], cutoff_bytes=None)
    local = LocalRanks(streams, plan.buffer_bytes, timeout_s=5)
    strategy = plan.capacity.preferred(tokens, hidden, dtype)
    pattern = case.norm_pattern(case.inputs[0])
    launches = [bind_call(launcher, pattern, strategy) for launcher in local.launchers]
    return _Ranks("fiar-cuda", strategy, case, launches, streams, local)


def _trtllm(case: Case, streams: Sequence[torch.cuda.Stream]) -> _Ranks:
    """One-shot, which is FlashInfer's choice at every size that fits, with its default options."""
    ranks = len(case.inputs)
    buffers, flags = trtllm.allocate(case, ranks)
    launches = [
        trtllm.bind_oneshot(buffers.unbind(), flags[rank], rank, pdl=False) for rank in range(ranks)
    ]
    return _Ranks("flashinfer-trtllm", "oneshot", case, launches, streams, (buffers, flags))


def run_concurrent(run: Run) -> list[Row]:
    streams = [torch.cuda.Stream(run.device) for _ in range(run.ranks)]
    sms = torch.cuda.get_device_properties(run.device).multi_processor_count
    run.skipped |= NOT_SOLO | _ONLY_SOLO

    def candidates_at(shape: Shape, seed: int, mode: str) -> list[Candidate]:
        case = Case.random(run.ranks, shape.tokens, shape.hidden, shape.dtype, run.device, seed)
        own = _fiar(case, streams)
        own.time_us()
        if own.wrong():
            reason = "the ranks' streams do not run at the same time"
        elif case.inputs.nbytes // VECTOR_BYTES > sms * _TRTLLM_THREADS_PER_SM:
            reason = "at larger sizes its grids may not fit on one GPU together"
        else:
            try:
                return [own, _trtllm(case, streams)]
            except (FiarError, RuntimeError) as error:
                reason = str(error)
        run.skipped["flashinfer-trtllm"] = reason
        return [own]

    return measure(run, candidates_at)

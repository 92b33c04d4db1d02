"""The host's time for one eager fused call, in fiar and in FlashInfer's `allreduce_fusion`.

    python -m benchmarks.host_time

It runs on one GPU: 8 ranks set up as threads over plain device memory, and then rank 0 alone
makes real launches, on a workspace that is refilled before each so that no kernel waits.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from flashinfer import comm
from flashinfer.comm import trtllm_mnnvl_ar

import fiar
from fiar.backends import symmetric
from fiar.distributed import topology
from fiar.runtime import startup as steps
from tests.gpu.mnnvl_relay import Wire, gpu_with_multicast
from tests.support.ranks import run_threads

RANKS, TOKENS, HIDDEN, CALLS = 8, 4, 7168, 3000


def set_up(backend: str, stack: ExitStack) -> tuple[fiar.AllReduce, torch.Tensor]:
    """Rank 0's AllReduce and its workspace. Every address of a peer is that workspace too."""
    memories, wire = {}, Wire(RANKS, None)

    def allocate(**request: Any) -> SimpleNamespace:
        handle = wire.allocate(**request)
        own = memories[request["group_rank"]] = wire.memory[request["group_rank"]]
        handle.table = torch.tensor([own.data_ptr()] * RANKS, device="cuda")
        handle.get_buffer_ptrs_dev = handle.table.data_ptr
        return handle

    def rendezvous(memory: torch.Tensor, group: Any) -> SimpleNamespace:
        memories[group.rank()] = memory[: memory.numel() // 8192 * 8192]  # not the control block
        return SimpleNamespace(buffer_ptrs=[memory.data_ptr()] * RANKS, multicast_ptr=0)

    allocator = SimpleNamespace(
        empty_strided_p2p=lambda size, _, dtype, device: torch.empty(size, dtype=dtype).to(device)
    )
    plain_memory = SimpleNamespace(
        _SymmetricMemory=allocator, rendezvous=rendezvous, get_backend=lambda _: "CUDA"
    )

    def rank(group: Any) -> fiar.AllReduce:
        return fiar.AllReduce(group, [fiar.Demand(HIDDEN, TOKENS)], backend=backend)

    with (
        mock.patch.object(trtllm_mnnvl_ar, "McastGPUBuffer", allocate),
        mock.patch.object(symmetric, "symmetric_memory", plain_memory),
        mock.patch.object(topology, "find_gpu", gpu_with_multicast),
        mock.patch.object(steps, "self_test"),
    ):
        ranks = run_threads(RANKS, rank)
    for allreduce in ranks:
        stack.enter_context(allreduce)
    return ranks[0], memories[0]


def main() -> None:
    x, residual, out, added = torch.randn(4, TOKENS, HIDDEN, device="cuda").bfloat16()
    weight = x[0].clone()
    with ExitStack() as stack:
        own, own_memory = set_up("cuda", stack)
        mnnvl, mnnvl_memory = set_up("mnnvl", stack)
        workspace = mnnvl.implementation.workspace(x.dtype)
        pattern = comm.AllReduceFusionPattern.kARResidualRMSNorm

        def through(ar: fiar.AllReduce) -> Callable[[], object]:
            return lambda: ar.all_reduce_rmsnorm(x, weight, residual, out=out, residual_out=added)

        def direct() -> None:
            comm.allreduce_fusion(
                *(x, workspace, pattern),
                residual_in=residual,
                rms_gamma=weight,
                norm_out=out,
                residual_out=added,
            )

        candidates = {
            "allreduce_fusion on mnnvl": (direct, mnnvl_memory),
            "fiar on mnnvl": (through(mnnvl), mnnvl_memory),
            "fiar on cuda": (through(own), own_memory),
        }
        times_ns: dict[str, list[int]] = {name: [] for name in candidates}
        for _ in range(CALLS // 100):
            for name, (call, memory) in candidates.items():
                for _ in range(100):
                    memory.zero_()
                    start_ns = time.perf_counter_ns()
                    call()
                    times_ns[name].append(time.perf_counter_ns() - start_ns)
                torch.cuda.synchronize()
        own.check()
    medians_us = {name: statistics.median(samples) / 1e3 for name, samples in times_ns.items()}
    for name, time_us in medians_us.items():
        print(f"{name:26} {time_us:6.2f} us {next(iter(medians_us.values())) / time_us:5.2f}x")


if __name__ == "__main__":
    main()

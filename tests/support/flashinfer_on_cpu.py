"""FlashInfer's MNNVL all-reduce on a machine with no GPU.

Real: all of FlashInfer's Python, with its sizing, strategy choice and capacity errors.
Replaced: the device allocation, the kernel launch, and the GPU that fiar's topology finds.
"""

import os
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch

from fiar.cluster import topology

SIGNAL_PAD_BYTES = 2048


@dataclass
class Device:
    """What the stand-in has seen, and the memory behind each multicast address."""

    granularity_bytes: int
    launches: list = field(default_factory=list)  # rank 0's (tokens, hidden, strategy, fused)
    allocations: list = field(default_factory=list)  # rank 0's, in bytes
    buffers: dict = field(default_factory=dict)


class TorchWithoutCuda:
    """torch as FlashInfer's workspace sees it: every device is the CPU."""

    cuda = SimpleNamespace(current_device=int, synchronize=lambda: None, device_count=lambda: 4)

    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def multicast_buffer_class(device):
    class MulticastBuffer:
        def __init__(self, buf_size, group_size, group_rank, comm_backend_for_handle_transfer, **_):
            pages = -(-(buf_size + SIGNAL_PAD_BYTES) // device.granularity_bytes)
            self.allocation_bytes = pages * device.granularity_bytes
            self.buf_size = self.allocation_bytes - SIGNAL_PAD_BYTES
            self.mcast_device_memory = self
            self.comm = comm_backend_for_handle_transfer
            self.comm.allgather(b"handle")  # the real one swaps handles here
            device.buffers[id(self)] = self
            if group_rank == 0:
                device.allocations.append(self.allocation_bytes)

        def get_multicast_ptr(self, *_):
            return id(self)

        get_unicast_ptr = get_buffer_ptrs_dev = get_multicast_ptr

        def get_buffer_ptrs_host(self):
            return []

        def lamport_initialize(self, *_):
            pass

    return MulticastBuffer


def require_valid_launch(x, flags, ranks, oneshot, *others):
    """What the real kernels take for granted, and would fault on or misread."""
    tokens, row_bytes = x.shape[0], x.shape[1] * x.itemsize
    buffer_bytes = int(flags[2])
    assert tokens > 0
    assert row_bytes % 16 == 0
    for tensor in x, *(each for each in others if each is not None):
        assert tensor.is_contiguous()
        assert tensor.data_ptr() % 16 == 0
        assert tensor.dtype == x.dtype
    if oneshot:
        assert tokens * row_bytes * ranks <= buffer_bytes
    else:
        assert buffer_bytes // 2 % 16 == 0, "the second stage is misaligned"
        assert -(-tokens // ranks) * ranks * row_bytes <= buffer_bytes // 2


def torch_kernel(device, all_gather):
    def launch(x, multicast, _table, _local, flags, ranks, rank, fused, _pdl, oneshot, *rest):
        out, residual_out, residual, weight, eps, weight_bias, quant_type = (*rest, None, None)[:7]
        assert not quant_type, "quantised outputs have no stand-in"
        require_valid_launch(x, flags, ranks, oneshot, out, residual_out, residual, weight)
        if rank == 0:
            device.launches.append((*x.shape, "oneshot" if oneshot else "twoshot", fused))
        first, *others = all_gather(x, rank, device.buffers[multicast].comm)
        total = sum(others, first.float()).to(x.dtype)
        if not fused:
            out.copy_(total)
            return
        values = (total + residual).float()
        residual_out.copy_(values)
        factor = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
        out.copy_(values * factor * (weight.float() + (weight_bias or 0.0)))

    return launch


def gather_by_comm_backend(x, rank, comm):
    return comm.allgather(x.clone())


def gather_between_threads(world_size):
    slots, barrier = [None] * world_size, threading.Barrier(world_size, timeout=120)

    def all_gather(x, rank, comm):
        slots[rank] = x.clone()
        barrier.wait()
        parts = list(slots)
        barrier.wait()
        return parts

    return all_gather


def gb200(_device):
    uuid = f"GPU-{os.getpid()}-{threading.current_thread().name}"
    return topology.Gpu(uuid, "GB200 stand-in", (10, 0), multicast=True)


@contextmanager
def mnnvl_on_cpu(all_gather=gather_by_comm_backend, granularity_bytes=2 << 20):
    """`all_gather(x, rank, comm_backend)` gives every rank's input, in rank order."""
    from flashinfer.comm import allreduce, trtllm_mnnvl_ar

    device = Device(granularity_bytes)
    module = SimpleNamespace(trtllm_mnnvl_allreduce_fusion=torch_kernel(device, all_gather))
    with ExitStack() as stack:
        for owner, name, value in (
            (trtllm_mnnvl_ar, "McastGPUBuffer", multicast_buffer_class(device)),
            (trtllm_mnnvl_ar, "get_trtllm_mnnvl_comm_module", lambda: module),
            (trtllm_mnnvl_ar, "torch", TorchWithoutCuda()),
            (allreduce, "torch", TorchWithoutCuda()),
            (topology, "find_gpu", gb200),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield device

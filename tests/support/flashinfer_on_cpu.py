"""FlashInfer's MNNVL and trtllm all-reduces on a machine with no GPU.

Real: all of FlashInfer's Python, with its sizing, strategy choice and capacity errors.
Replaced: the device allocation, the kernel launch, and the GPU that fiar's topology finds.
"""

import ctypes
import os
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch

from fiar.capacity import auto_order
from fiar.distributed import topology
from fiar.runtime import selector, timing
from tests.support.quantised import write_quantised

SIGNAL_PAD_BYTES = 2048
MNNVL_FORMATS = {1: "fp8", 2: "nvfp4", 3: "dynamic fp8"}  # by MNNVLQuantType
TRTLLM_FORMATS = {2: "fp8", 3: "nvfp4", 4: "fp8", 5: "nvfp4", 10: "dynamic fp8"}  # by pattern


@dataclass
class Device:
    """What the stand-in has seen, and the memory behind each multicast address."""

    granularity_bytes: int
    launches: list = field(default_factory=list)  # rank 0's (tokens, hidden, strategy, fused)
    allocations: list = field(default_factory=list)  # rank 0's, in bytes
    buffers: dict = field(default_factory=dict)
    formats: list = field(default_factory=list)  # of rank 0's launches that quantise
    pdl: list = field(default_factory=list)  # whether each of rank 0's launches asked for it


class TorchWithoutCuda:
    """torch as FlashInfer's workspace sees it: every device is the CPU."""

    cuda = SimpleNamespace(current_device=int, synchronize=lambda: None, device_count=lambda: 4)

    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


class Memory:
    """A rank's part of one allocation. Sleep unmaps it, and leaves its address reserved."""

    def __init__(self, device, buf_size, group_size, group_rank, comm_backend_for_handle_transfer):
        pages = -(-(buf_size + SIGNAL_PAD_BYTES) // device.granularity_bytes)
        self.allocation_bytes = self.allocation_size = pages * device.granularity_bytes
        self.buf_size = self.allocation_bytes - SIGNAL_PAD_BYTES
        self.requested_bytes = buf_size
        self.mcast_device_memory, self._ranks = self, group_size
        self._create_and_map_handles(comm_backend_for_handle_transfer)
        device.buffers[id(self)] = self
        if group_rank == 0:
            device.allocations.append(self.allocation_bytes)

    def _create_and_map_handles(self, comm_backend):
        self.comm = self.comm_backend = comm_backend
        self.comm.allgather(b"handle")  # the real one swaps handles here
        self.mapped = True

    def _unmap_and_release_handles(self):
        self.mapped = False

    def get_multicast_ptr(self, *_):
        return id(self)

    get_unicast_ptr = get_buffer_ptrs_dev = get_multicast_ptr

    def get_buffer_ptrs_host(self):
        return [id(self)] * self._ranks

    def lamport_initialize(self, *_):
        pass


def memory_class(device):
    class DeviceMemory(Memory):
        def __init__(self, buf_size, group_size, group_rank, comm_backend_for_handle_transfer, **_):
            comm = comm_backend_for_handle_transfer
            super().__init__(device, buf_size, group_size, group_rank, comm)

    return DeviceMemory


def require_valid_launch(x, flags, ranks, oneshot, *others):
    """What the real kernels take for granted, and would fault on or misread."""
    tokens, row_bytes = x.shape[0], x.shape[1] * x.itemsize
    buffer_bytes = int(flags[2])
    assert tokens > 0
    assert row_bytes % 16 == 0
    for tensor in x, *(other for other in others if other is not None):
        assert tensor.is_contiguous()
        assert tensor.data_ptr() % 16 == 0
        assert tensor.dtype == x.dtype
    if oneshot:
        assert tokens * row_bytes * ranks <= buffer_bytes
    else:
        assert buffer_bytes // 2 % 16 == 0, "the second stage is misaligned"
        assert -(-tokens // ranks) * ranks * row_bytes <= buffer_bytes // 2


def record(device, rank, x, oneshot, fused, pdl, quant_format):
    if rank == 0:
        device.launches.append((*x.shape, "oneshot" if oneshot else "twoshot", fused))
        device.pdl.append(pdl)
        device.formats += [quant_format] if quant_format else []


def add_and_normalise(total, residual, residual_out, weight, eps, weight_bias):
    values = (total + residual.view_as(total)).float()
    residual_out.view_as(total).copy_(values)
    factor = (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (values * factor * (weight.float() + (weight_bias or 0.0))).to(total.dtype)


def sum_over_ranks(x, rank, memory, all_gather):
    assert memory.mapped, "the workspace is asleep"
    first, *others = all_gather(x, rank, memory.comm)
    return sum(others, first.float()).to(x.dtype)


def torch_kernel(device, all_gather):
    @torch.no_grad()  # autograd does not see a kernel
    def launch(x, multicast, _table, _local, flags, ranks, rank, fused, pdl, oneshot, *rest):
        out, residual_out, residual, weight, eps, weight_bias, quant_type = (*rest, None, None)[:7]
        quant_format = MNNVL_FORMATS[quant_type] if quant_type else None
        require_valid_launch(x, flags, ranks, oneshot, out, residual_out, residual, weight)
        record(device, rank, x, oneshot, fused, pdl, quant_format)
        result = sum_over_ranks(x, rank, device.buffers[multicast], all_gather)
        if fused:
            result = add_and_normalise(result, residual, residual_out, weight, eps, weight_bias)
        if out is not None:
            out.copy_(result)
        if quant_format:
            write_quantised(quant_format, result, *rest[7:10])

    return launch


def trtllm_kernel(device, all_gather):
    @torch.no_grad()  # autograd does not see a kernel
    def launch(**arguments):
        call = SimpleNamespace(**arguments)
        x, rank = call.allreduce_in.view(call.token_num, call.hidden_dim), call.world_rank
        pattern, quant_format = call.pattern_code, TRTLLM_FORMATS.get(call.pattern_code)
        assert pattern in (0, 1) or quant_format, f"pattern {pattern} has no stand-in"
        record(device, rank, x, call.use_oneshot, pattern > 0, call.launch_with_pdl, quant_format)
        two_shot, _, lamport = (
            device.buffers[int(pointer)] for pointer in call.workspace_ptrs[: -1 : call.world_size]
        )
        if call.use_oneshot:
            assert 3 * call.world_size * x.nbytes <= lamport.requested_bytes
        else:
            assert 2 * x.nbytes <= two_shot.requested_bytes
        result = sum_over_ranks(x, rank, two_shot, all_gather)
        if pattern == 0:
            call.allreduce_out.view_as(x).copy_(result)
            return
        gain = call.rms_gamma, call.rms_eps, call.weight_bias
        result = add_and_normalise(result, call.residual_in, call.residual_out, *gain)
        if pattern in (1, 4, 5):
            call.norm_out.view_as(x).copy_(result)
        if quant_format:
            write_quantised(quant_format, result, call.quant_out, call.scale_out, call.scale_factor)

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
    return topology.GpuInfo(uuid, "GB200 stand-in", (10, 0), multicast=True)


def stand_in_gpus(*backends):
    """`auto` tries only these, and times none: a stand-in's speed says nothing."""
    order = [name for name in (*auto_order(True), *auto_order(False)) if name in backends]
    return (
        (topology, "find_gpu", gb200),
        (selector, "auto_order", lambda on_gpus: order),
        (timing, "is_meaningful", lambda context: False),
    )


@contextmanager
def mnnvl_on_cpu(all_gather=gather_by_comm_backend, granularity_bytes=2 << 20):
    """`all_gather(x, rank, comm_backend)` gives every rank's input, in rank order."""
    from flashinfer.comm import allreduce, trtllm_mnnvl_ar

    device = Device(granularity_bytes)
    module = SimpleNamespace(trtllm_mnnvl_allreduce_fusion=torch_kernel(device, all_gather))
    with ExitStack() as stack:
        for owner, name, value in (
            (trtllm_mnnvl_ar, "McastGPUBuffer", memory_class(device)),
            (trtllm_mnnvl_ar, "SymmDeviceMemory", Memory),
            (trtllm_mnnvl_ar, "get_trtllm_mnnvl_comm_module", lambda: module),
            (trtllm_mnnvl_ar, "torch", TorchWithoutCuda()),
            (allreduce, "torch", TorchWithoutCuda()),
            *stand_in_gpus("cuda", "mnnvl"),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield device


@contextmanager
def trtllm_on_cpu(all_gather=gather_by_comm_backend, device=None):
    """As mnnvl_on_cpu, whose Device it can share."""
    from flashinfer.comm import allreduce, trtllm_ar

    def ignore(*_):
        pass

    device = device or Device(2 << 20)
    memory = memory_class(device)
    module = SimpleNamespace(
        trtllm_allreduce_fusion=trtllm_kernel(device, all_gather), trtllm_lamport_initialize=ignore
    )
    runtime = SimpleNamespace(cudaMalloc=ctypes.c_void_p, cudaMemset=ignore, cudaMemcpy=ignore)
    with ExitStack() as stack:
        for owner, name, value in (
            (trtllm_ar, "SymmDeviceMemory", memory),
            (trtllm_ar, "get_trtllm_comm_module", lambda: module),
            (trtllm_ar, "cudart", runtime),
            (trtllm_ar, "torch", TorchWithoutCuda()),
            (allreduce, "SymmDeviceMemory", memory),
            (allreduce, "torch", TorchWithoutCuda()),
            *stand_in_gpus("cuda", "trtllm"),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield device

"""Puts the stand-ins for FlashInfer's device code in place, for the life of the process."""

import functools
import os
from contextlib import ExitStack
from dataclasses import replace

import torch
import torch.distributed as dist

from fiar.distributed import topology
from tests.support import flashinfer_on_cpu
from tests.vllm.device.gb200 import asker_sees_a_gpu

_for_good = ExitStack()


def gather_over_tp_group(x, rank, comm):
    from vllm.distributed import get_tp_group

    group = get_tp_group().cpu_group
    parts = [torch.empty_like(x) for _ in range(group.size())]
    dist.all_gather(parts, x, group=group)
    return parts


def find_gpu(device):
    multicast = os.environ.get("STAND_IN_MULTICAST", "1") == "1"
    return replace(flashinfer_on_cpu.gb200(device), multicast=multicast)


@functools.cache
def install():
    """Returns the flashinfer_on_cpu.Device, which records allocations and launches."""
    from vllm.distributed.device_communicators import custom_all_reduce

    device = _for_good.enter_context(flashinfer_on_cpu.mnnvl_on_cpu(gather_over_tp_group))
    _for_good.enter_context(flashinfer_on_cpu.trtllm_on_cpu(gather_over_tp_group, device))
    for owner, name, value in flashinfer_on_cpu.stand_in_gpus("mnnvl", "trtllm", "host"):
        setattr(owner, name, value)
    custom_all_reduce.CustomAllreduce = lambda **_: None  # it needs GPUs
    topology.find_gpu = find_gpu
    torch.Tensor.is_cuda = property(lambda tensor: asker_sees_a_gpu())
    return device

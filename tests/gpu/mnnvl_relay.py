"""FlashInfer's real MNNVL kernels for several ranks, on one GPU that has no multicast.

Each rank has real memory of the size it asked for, and real flags. What is missing is the wire, so
a launch is rehearsed first: every rank's kernel runs on a copy in which nothing has to be waited
for, and what it stores to its peers and to the multicast address is delivered. One rehearsal a hop
later all data has arrived, and the launch runs for real. No kernel ever waits for another, so any
size is safe.
"""

import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

from fiar.distributed import topology

SENTINEL = -(1 << 31)
PAGE_BYTES, SIGNAL_PAD_BYTES = 2 << 20, 2048


class Wire:
    def __init__(self, world_size, kernel):
        self.world_size, self.kernel = world_size, kernel
        self.memory, self.waiting = [None] * world_size, [None] * world_size
        self.tables = [{} for _ in range(world_size)]
        self.barrier = threading.Barrier(world_size, action=self.launch_all, timeout=120)

    def allocate(self, buf_size, group_rank, **_):
        size_bytes = -(-(buf_size + SIGNAL_PAD_BYTES) // PAGE_BYTES) * PAGE_BYTES
        own = torch.full((size_bytes // 4,), SENTINEL, dtype=torch.int32, device="cuda")
        self.memory[group_rank] = own
        if group_rank == 0:
            self.stand_in = torch.empty_like(own)
            self.sent = own.repeat(self.world_size + 1, 1)  # to each peer, then by multicast
        return SimpleNamespace(
            buf_size=size_bytes - SIGNAL_PAD_BYTES,
            mcast_device_memory=SimpleNamespace(get_buffer_ptrs_host=list),
            lamport_initialize=lambda *_: None,
            get_buffer_ptrs_dev=own.data_ptr,
            get_unicast_ptr=lambda _: own.data_ptr(),
            get_multicast_ptr=own.data_ptr,
        )

    def launch(self, x, _multicast, _table, _local, flags, _ranks, rank, *rest):
        self.waiting[rank] = x, flags, rest
        self.barrier.wait()

    def launch_all(self):
        is_oneshot = self.waiting[0][2][2]
        for _ in range(1 if is_oneshot else 2):
            # An address has one writer, so all ranks' stores can land in the same place.
            self.sent.fill_(SENTINEL)
            for rank in range(self.world_size):
                self.rehearse(rank)
            *unicast, multicast = self.sent
            for own, words in zip(self.memory, unicast, strict=True):
                arriving = torch.maximum(words, multicast)  # the sentinel is the smallest int32
                own.copy_(torch.where(arriving == SENTINEL, own, arriving))
        for rank, (x, flags, rest) in enumerate(self.waiting):
            self.run(rank, self.memory[rank].data_ptr(), x, flags, rest)

    def rehearse(self, rank):
        x, flags, (fused, pdl, oneshot, _, _, *operands) = self.waiting[rank]
        scratch = torch.empty_like(x), torch.empty_like(x) if fused else None
        own = self.stand_in.copy_(self.memory[rank])
        own.masked_fill_(own == SENTINEL, 0)
        self.run(rank, own.data_ptr(), x, flags.clone(), (fused, pdl, oneshot, *scratch, *operands))

    def run(self, rank, own, x, flags, rest):
        *peers, multicast = (row.data_ptr() for row in self.sent)
        peers[rank] = own
        if own not in self.tables[rank]:
            self.tables[rank][own] = torch.tensor(peers, device="cuda")
        table = self.tables[rank][own].data_ptr()
        self.kernel(x, multicast, table, own, flags, self.world_size, rank, *rest)


def gpu_with_multicast(_device):
    uuid = f"GPU-{threading.current_thread().name}"
    return topology.GpuInfo(uuid, "stand-in", (9, 0), multicast=True)


@contextmanager
def mnnvl_on_one_gpu(world_size):
    from flashinfer.comm import trtllm_mnnvl_ar as mnnvl

    wire = Wire(world_size, mnnvl.get_trtllm_mnnvl_comm_module().trtllm_mnnvl_allreduce_fusion)
    module = SimpleNamespace(trtllm_mnnvl_allreduce_fusion=wire.launch)
    with ExitStack() as stack:
        for owner, name, value in (
            (mnnvl, "McastGPUBuffer", wire.allocate),
            (mnnvl, "get_trtllm_mnnvl_comm_module", lambda: module),
            (topology, "find_gpu", gpu_with_multicast),
        ):
            stack.enter_context(mock.patch.object(owner, name, value))
        yield wire

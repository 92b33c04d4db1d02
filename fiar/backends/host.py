"""CPU ranks on one host: fiar's C++ kernel over an anonymous shared file.

The file has no name in /dev/shm or anywhere else, so it is gone with its last process.
"""

import ctypes
import fcntl
import io
import mmap
import os
import secrets

import torch

from fiar.backends.base import Backend, BackendContext, Kernel, operand_rules
from fiar.backends.tags import Tag, different_call
from fiar.capacity import HostLayout, Launch
from fiar.capacity.layouts import GRANULE_BYTES
from fiar.distributed.topology import why_no_shared_memory
from fiar.errors import PeerError, SetupError, name_ranks
from fiar.kernels import loader
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)  # as kernels/host.cc counts them
_FUSED = ("sum", "norm", "scatter+sum", "scatter+norm", "shard+gather")
_OUTCOMES = {  # as in kernels/host_protocol.h
    1: "died, or closed its AllReduce",
    2: "did not join the call within {timeout_s:g} s",
    4: "was interrupted by a signal",
    5: "did not answer; the gloo fallback failed on another rank",
}
_CALLS_DIFFER = 3


class HostBackend(Backend):
    name = "host"
    exact = True
    may_hide_failure = False

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        if context.device.type != "cpu":
            raise SetupError("it reduces CPU tensors, and device is a GPU")
        if reason := why_no_shared_memory(context.topologies):
            raise SetupError(reason)
        self._plan = context.plan(HostLayout(context.store_group.size))
        self._module = loader.load(loader.build_host())
        self._group_memory = ctypes.create_string_buffer(self._module.group_bytes())
        self._group = ctypes.addressof(self._group_memory)
        self._memory: mmap.mmap | None = None
        self._file: io.FileIO | None = None

    def open(self) -> None:
        store_group, plan = self.context.store_group, self._plan
        self._timeout_s = store_group.timeout_s
        self._file = self._open_shared_file(plan.allocation_bytes * store_group.size)
        self._memory = mmap.mmap(self._file.fileno(), 0)
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, store_group.rank)  # "I am alive"
        cores = set().union(*store_group.all_gather(os.sched_getaffinity(0)))
        self._module.attach(
            self._group,
            ctypes.addressof(ctypes.c_char.from_buffer(self._memory)),
            self._file.fileno(),
            store_group.rank,
            store_group.size,
            plan.allocation_bytes,
            plan.buffer_bytes,
            float(self._timeout_s),
            len(cores) >= store_group.size,
        )
        self.capacities = [self.context.capacity(plan.layout, plan.buffer_bytes)]
        self.allocation_bytes = plan.allocation_bytes

    def _open_shared_file(self, size_bytes: int) -> io.FileIO:
        store_group = self.context.store_group
        if store_group.rank == 0:
            label = f"fiar-{secrets.token_hex(8)}"
            file = io.FileIO(os.memfd_create(label), "r+")
            file.truncate(size_bytes)
            store_group.all_gather((f"/proc/{os.getpid()}/fd/{file.fileno()}", label))
            return file
        path, label = store_group.all_gather(("", ""))[0]
        if label not in os.readlink(path):
            raise SetupError(f"{path} is not rank 0's shared memory")
        return io.FileIO(path, "r+")

    def fuses(self, pattern: Pattern) -> bool:
        return pattern.name in _FUSED and pattern.epilogue.has_functor(pattern.shape)

    def bind(self, pattern: Pattern, launch: Launch) -> Kernel:
        shape, norm, rows = pattern.shape, pattern.epilogue, launch.rows
        rules = operand_rules(pattern, rows.start, vector_bytes=1)
        form, row_bytes = Tag.of(pattern, launch).form, shape.hidden * shape.dtype.itemsize
        size_bytes = shape.tokens * row_bytes
        if pattern.collective == "all_gather":
            span = rows.start * GRANULE_BYTES, min(rows.stop * GRANULE_BYTES, size_bytes)
            run = self._module.bind_gather(self._group, rules, *shape.size, form, row_bytes, *span)
        else:
            run = self._module.bind(
                self._group,
                rules,
                rows.stop - rows.start,
                shape.hidden,
                form,
                _DTYPES.index(shape.dtype),
                launch.strategy == "twoshot",
                size_bytes if pattern.collective == "reduce_scatter" else 0,
                isinstance(norm, RmsNorm),
                isinstance(norm, RmsNorm) and norm.weight.dtype == torch.float32,
            )

        def checked(*arguments: object) -> bool:
            outcome = run(*arguments)
            if outcome > 0:
                raise self._failure(outcome)
            return outcome == 0

        return Kernel(checked, checked)

    def announce(self, pattern: Pattern) -> None:
        tag = Tag.of(pattern)
        if outcome := self._module.compare_tags(self._group, tag.tokens, tag.hidden, tag.form):
            raise self._failure(outcome)

    def set_timeout(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._module.set_timeout(self._group, float(timeout_s))

    def check(self, wait: bool) -> None:
        if outcome := self._module.verdict(self._group):
            raise self._failure(outcome)

    def share_failure(self, failure: PeerError) -> None:
        first = self._failure(self._module.report_absent(self._group, failure.ranks))
        if first.ranks != failure.ranks:
            raise first

    def waited_s(self) -> list[float]:
        ranks = range(self.context.store_group.size)
        return [self._module.waited_ns(self._group, rank) / 1e9 for rank in ranks]

    def _failure(self, outcome: int) -> PeerError:
        store_group = self.context.store_group
        ranks = [self._module.rank_status(self._group, rank) for rank in range(store_group.size)]
        if outcome == _CALLS_DIFFER:
            return different_call([Tag(*fields) for _, *fields in ranks])
        blamed = [rank for rank, (is_blamed, *_) in enumerate(ranks) if is_blamed]
        what = _OUTCOMES[outcome].format(timeout_s=self._timeout_s)
        return PeerError(f"{name_ranks(blamed)} {what}", blamed)

    def close(self) -> None:
        for resource in self._memory, self._file:
            if resource is not None:
                resource.close()

"""Any peer-mapped GPUs: fiar's Lamport kernel over torch symmetric memory."""

import itertools
import weakref
from typing import Any

import torch

from fiar.backends import symmetric
from fiar.backends.base import Backend, BackendContext, Kernel
from fiar.backends.cuda_launcher import CudaLauncher, Mapping, initialise, workspace_bytes
from fiar.backends.cuda_variants import build_ahead, kernel_dtype, load_launcher, unbuildable
from fiar.backends.streams import is_capturing
from fiar.backends.tags import Tag
from fiar.capacity import CudaLayout, Launch
from fiar.distributed.fabric import require_usable_handles
from fiar.distributed.topology import most_ranks_on_a_gpu, why_no_multicast, why_no_peer_mapping
from fiar.errors import PeerError, SetupError
from fiar.patterns.pattern import Pattern, pattern_names
from fiar.patterns.plain import Input, Sum

# The open backends of this process, each with its position among the claims on the GPU.
_CLAIMS: "weakref.WeakKeyDictionary[CudaBackend, int]" = weakref.WeakKeyDictionary()


class CudaBackend(Backend):
    name = "cuda"
    exact = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        if reason := why_no_peer_mapping(context.topologies):
            raise SetupError(reason)
        if context.device.type != "cuda":
            raise SetupError("it reduces GPU tensors, and device is the CPU")
        symmetric.require_own_allocator(context.device)
        self._plan = context.plan(CudaLayout(context.store_group.size))
        capability = torch.cuda.get_device_capability(context.device)
        dtypes = [demand.dtype for demand in context.settings.demands]
        # Other patterns are built at their first call.
        build_ahead(context.store_group.size, capability, ("sum", "norm"), dtypes)
        self._unbuildable = unbuildable(context.store_group.size, capability)
        self._held: list[Any] = []

    @classmethod
    def patterns(cls) -> list[str]:
        return pattern_names()

    def open(self) -> None:
        context, plan, settings = self.context, self._plan, self.context.settings
        self._unbuildable = set().union(*context.store_group.all_gather(self._unbuildable))
        require_usable_handles(context.store_group, context.topologies, context.device.index)
        memory = symmetric.allocate(workspace_bytes(plan.buffer_bytes), context.device)
        initialise(memory, plan.buffer_bytes)
        torch.cuda.synchronize(context.device)
        handle = symmetric.rendezvous(memory, context)
        self._held = [memory, handle]
        multicast = 0 if why_no_multicast(context.topologies) else handle.multicast_ptr
        if not all(context.store_group.all_gather(multicast)):
            multicast = 0  # receivers must know whether to expect their echo
        self.multicast = bool(multicast)
        taken = set().union(*context.store_group.all_gather(set(_CLAIMS.values())))
        _CLAIMS[self] = next(claim for claim in itertools.count() if claim not in taken)
        self._launcher = CudaLauncher(
            context.device,
            Mapping(context.store_group.rank, handle.buffer_ptrs, multicast, plan.buffer_bytes),
            timeout_s=context.store_group.timeout_s,
            pdl=settings.pdl,
            release_early=settings.release_early,
            gpu_share=most_ranks_on_a_gpu(context.topologies),
            earlier_claims=_CLAIMS[self],
            streams=context.streams,
        )
        start = CudaLayout.buffers * plan.buffer_bytes + load_launcher().waits_offset_bytes()
        self._waits_span = slice(start, start + context.store_group.size * torch.int64.itemsize)
        self._waited_ns = torch.zeros(
            context.store_group.size, dtype=torch.int64, device="cpu"
        ).pin_memory()
        self._reading = torch.cuda.Stream(context.device, priority=-1)
        dtype = getattr(torch, settings.demands[0].dtype)  # whose sum has been built
        self._scratch = torch.zeros(1, 8, dtype=dtype, device=context.device)
        self.capacities = [context.capacity(plan.layout, plan.buffer_bytes)]
        self.allocation_bytes = plan.allocation_bytes

    def fuses(self, pattern: Pattern) -> bool:
        # Without the sum nothing can run, so its bind must say what is missing.
        is_missing = (pattern.name, kernel_dtype(pattern)) in self._unbuildable
        return self._launcher.fuses(pattern) and (pattern.name == "sum" or not is_missing)

    def bind(self, pattern: Pattern, launch: Launch) -> Kernel:
        return self._launcher.bind(pattern, launch)

    def announce(self, pattern: Pattern) -> None:
        """An empty or padded call has no launch that tells its shape, so a small sum does."""
        if pattern.shape.tokens == 0 or self.padding(pattern):
            scratch = self._scratch
            carrier = Pattern(Input(scratch), Sum()), Launch(slice(0, 1), "oneshot")
            self._launcher.bind(*carrier, Tag.of(pattern)).launch(scratch, scratch, None)

    def set_timeout(self, timeout_s: float) -> None:
        self._launcher.timeout_s = timeout_s

    def hold_failed_calls(self) -> None:
        self._launcher.hold_failed_calls(True)

    def check(self, wait: bool) -> None:
        try:
            self._launcher.check(wait)
        except PeerError:
            self.may_hide_failure = False
            raise

    def waited_s(self) -> list[float]:
        """Copied on a stream of its own, which waits for no call. In a capture, the last copy."""
        if not is_capturing():
            with torch.cuda.stream(self._reading), torch.inference_mode():
                self._waited_ns.copy_(self._held[0][self._waits_span].view(torch.int64))
        return [wait_ns / 1e9 for wait_ns in self._waited_ns.tolist()]

    def retire(self) -> None:
        """Sets Control.failed, so that a replay sends nothing, waits for nobody and gives NaN."""
        self._drain()
        with torch.inference_mode():
            self._held[0][CudaLayout.buffers * self._plan.buffer_bytes] = 1
        torch.cuda.synchronize(self.context.device)

    def close(self) -> None:
        self._drain()
        self._held = []

    def _drain(self) -> None:
        _CLAIMS.pop(self, None)
        if hasattr(self, "_launcher"):  # else nothing was launched
            self._launcher.hold_failed_calls(False)
            torch.cuda.synchronize(self.context.device)

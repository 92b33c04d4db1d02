"""Any peer-mapped GPUs: fiar's Lamport kernel over torch symmetric memory."""

import itertools
import weakref
from typing import Any

import torch

from fiar.backends import symmetric
from fiar.backends.base import Backend, Kernel, Site
from fiar.backends.cuda_launcher import CudaLauncher, Mapping, initialise, workspace_bytes
from fiar.backends.cuda_variants import build_ahead, kernel_dtype, load_launcher, unbuildable
from fiar.backends.streams import is_capturing
from fiar.backends.tags import Tag
from fiar.capacity import CudaLayout, Launch
from fiar.cluster.fabric import require_usable_handles
from fiar.cluster.topology import most_ranks_on_a_gpu, why_no_multicast, why_no_peer_mapping
from fiar.epilogues.pattern import Pattern, pattern_names
from fiar.epilogues.plain import Input, Sum
from fiar.errors import PeerError, SetupError

# The open backends of this process, and the place of each in the order of their claims on the GPU.
_CLAIMS: "weakref.WeakKeyDictionary[CudaBackend, int]" = weakref.WeakKeyDictionary()


class CudaBackend(Backend):
    name = "cuda"
    exact = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if reason := why_no_peer_mapping(site.places):
            raise SetupError(reason)
        if site.device.type != "cuda":
            raise SetupError("it reduces GPU tensors, and device is the CPU")
        symmetric.require_own_allocator(site.device)
        self._plan = site.plan(CudaLayout(site.council.size))
        capability = torch.cuda.get_device_capability(site.device)
        dtypes = [demand.dtype for demand in site.settings.demands]
        # Other patterns are built at their first call.
        build_ahead(site.council.size, capability, ("sum", "norm"), dtypes)
        self._unbuildable = unbuildable(site.council.size, capability)
        self._held: list[Any] = []

    @classmethod
    def patterns(cls) -> list[str]:
        return pattern_names()

    def open(self) -> None:
        site, plan, settings = self.site, self._plan, self.site.settings
        self._unbuildable = set().union(*site.council.gather(self._unbuildable))
        require_usable_handles(site.council, site.places, site.device.index)
        memory = symmetric.allocate(workspace_bytes(plan.buffer_bytes), site.device)
        initialise(memory, plan.buffer_bytes)
        torch.cuda.synchronize(site.device)
        handle = symmetric.rendezvous(memory, site)
        self._held = [memory, handle]
        multicast = 0 if why_no_multicast(site.places) else handle.multicast_ptr
        if not all(site.council.gather(multicast)):
            multicast = 0  # receivers must know whether to expect their echo
        self.multicast = bool(multicast)
        taken = set().union(*site.council.gather(set(_CLAIMS.values())))
        _CLAIMS[self] = next(claim for claim in itertools.count() if claim not in taken)
        self._launcher = CudaLauncher(
            site.device,
            Mapping(site.council.rank, handle.buffer_ptrs, multicast, plan.buffer_bytes),
            timeout_s=site.council.timeout_s,
            pdl=settings.pdl,
            release_early=settings.release_early,
            gpu_share=most_ranks_on_a_gpu(site.places),
            earlier_claims=_CLAIMS[self],
            streams=site.streams,
        )
        start = CudaLayout.buffers * plan.buffer_bytes + load_launcher().waits_offset_bytes()
        self._waits_span = slice(start, start + site.council.size * torch.int64.itemsize)
        self._waited_ns = torch.zeros(
            site.council.size, dtype=torch.int64, device="cpu"
        ).pin_memory()
        self._reading = torch.cuda.Stream(site.device, priority=-1)
        dtype = getattr(torch, settings.demands[0].dtype)  # whose sum has been built
        self._scratch = torch.zeros(1, 8, dtype=dtype, device=site.device)
        self.capacities = [site.capacity(plan.layout, plan.buffer_bytes)]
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
        return [each / 1e9 for each in self._waited_ns.tolist()]

    def retire(self) -> None:
        """Sets Control.failed, so that a replay sends nothing, waits for nobody and gives NaN."""
        self._drain()
        with torch.inference_mode():
            self._held[0][CudaLayout.buffers * self._plan.buffer_bytes] = 1
        torch.cuda.synchronize(self.site.device)

    def close(self) -> None:
        self._drain()
        self._held = []

    def _drain(self) -> None:
        _CLAIMS.pop(self, None)
        if hasattr(self, "_launcher"):  # else nothing was launched
            self._launcher.hold_failed_calls(False)
            torch.cuda.synchronize(self.site.device)

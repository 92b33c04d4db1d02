"""Any peer-mapped GPUs: fiar's Lamport kernel over torch symmetric memory."""

import torch

from fiar.backends import symmetric
from fiar.backends.base import Backend, Kernel, Shortcut, Site
from fiar.backends.cuda_launcher import CudaLauncher, Mapping, initialise, workspace_bytes
from fiar.capacity import CudaLayout, Strategy
from fiar.cluster.topology import most_ranks_on_a_gpu, why_no_multicast, why_no_peer_mapping
from fiar.errors import SetupError
from fiar.kernels import loader


class CudaBackend(Backend):
    name = "cuda"
    exact = True
    takes_fp32_weights = True
    writes_fp8 = True

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        if reason := why_no_peer_mapping(site.places):
            raise SetupError(reason)
        if site.device.type != "cuda":
            raise SetupError("it reduces GPU tensors, and device is the CPU")
        self._plan = site.plan(CudaLayout(site.council.size))
        capability = torch.cuda.get_device_capability(site.device)
        self._module = loader.load(loader.build_cuda(site.council.size, capability))
        self._held: list[object] = []

    def open(self) -> None:
        site, plan, settings = self.site, self._plan, self.site.settings
        memory = symmetric.allocate(workspace_bytes(self._module, plan.buffer_bytes), site.device)
        initialise(memory, plan.buffer_bytes)
        torch.cuda.synchronize(site.device)
        handle = symmetric.rendezvous(memory, site)
        self._held = [memory, handle]
        multicast = 0 if why_no_multicast(site.places) else handle.multicast_ptr
        if not all(site.council.gather(multicast)):
            multicast = 0  # receivers must know whether to expect their echo
        self._launcher = CudaLauncher(
            self._module,
            site.device,
            Mapping(site.council.rank, handle.buffer_ptrs, multicast, plan.buffer_bytes),
            timeout_s=settings.timeout_s,
            pdl=settings.pdl,
            release_early=settings.release_early,
            gpu_share=most_ranks_on_a_gpu(site.places),
        )
        self.capacities = [site.capacity(plan.layout, plan.buffer_bytes)]
        self.allocation_bytes = plan.allocation_bytes

    def fuses(self, hidden: int, dtype: torch.dtype) -> bool:
        return self._launcher.fuses(hidden, dtype)

    def bind(self, strategy: Strategy, tokens: int, hidden: int, dtype: torch.dtype) -> Kernel:
        return self._launcher.bind(strategy, tokens, hidden, dtype)

    def bind_shortcut(
        self, strategy: Strategy, tokens: int, hidden: int, dtype: torch.dtype
    ) -> Shortcut:
        return self._launcher.bind_shortcut(strategy, tokens, hidden, dtype)

    def check(self, wait: bool) -> None:
        if wait:
            torch.cuda.synchronize(self.site.device)
        self._launcher.check()

    def close(self) -> None:
        if self._held:
            torch.cuda.synchronize(self.site.device)
            self._held = []

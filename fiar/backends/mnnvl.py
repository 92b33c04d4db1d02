"""GB200 NVL72 and NVSwitch nodes: FlashInfer's multicast kernels."""

import math
from typing import Any

import torch

from fiar.backends.base import BackendContext
from fiar.backends.flashinfer import FlashInferBackend, StoreCommBackend, import_flashinfer
from fiar.capacity import MnnvlLayout, Strategy
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.distributed.topology import why_no_multicast
from fiar.errors import SetupError


class MnnvlBackend(FlashInferBackend):
    name = "mnnvl"
    multicast = True

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        if reason := why_no_multicast(context.topologies):
            raise SetupError(reason)
        self._plan = context.plan(MnnvlLayout(context.store_group.size))
        self._api = import_flashinfer("comm.trtllm_mnnvl_ar")
        self._api.get_trtllm_mnnvl_comm_module()  # compiles, which must not happen mid-call

    def _allocate(self) -> None:
        layout, cap_bytes = self._plan.layout, self.context.settings.max_workspace_bytes
        self._create(self._plan.request_bytes)
        granted_bytes = self.workspaces[0].buffer_size_bytes
        if granted_bytes % layout.buffer_alignment_bytes:
            # Before 0.6.18 every third allocation size gives a buffer that two-shot faults on.
            # The next size up is sound, and under a cap so is the next one down.
            larger = self.allocation_bytes + layout.granularity_bytes
            if cap_bytes is None or larger <= cap_bytes:
                self._create(granted_bytes + layout.buffer_alignment_bytes)
            else:
                self._create(layout.buffer_bytes(self.allocation_bytes - 1))
        if cap_bytes is not None and self.allocation_bytes > cap_bytes:
            raise SetupError(
                f"the driver rounds the workspace up to {self.allocation_bytes} bytes, "
                f"past max_workspace_bytes ({cap_bytes})"
            )
        self.capacities = [self.context.capacity(layout, self.workspaces[0].buffer_size_bytes)]

    def _create(self, request_bytes: int) -> None:
        store_group = self.context.store_group
        while self.workspaces:
            self.workspaces.pop().destroy()
        mapping = import_flashinfer("comm.mapping").Mapping(
            world_size=store_group.size, rank=store_group.rank, tp_size=store_group.size
        )
        workspace = self._api.MNNVLAllReduceFusionWorkspace(
            mapping, buffer_size_in_bytes=request_bytes, comm_backend=StoreCommBackend(store_group)
        )
        self.workspaces = [workspace]
        self.allocation_bytes = workspace.handle.buf_size + self._plan.layout.reserved_bytes
        store_group.require_agreement({"the size of a buffer": workspace.buffer_size_bytes})

    def _normalises(self, hidden: int, dtype: torch.dtype) -> bool:
        # Its mean is over the padded row, which must divide evenly over a cluster's blocks, and
        # fit in one block's shared memory three times.
        vectors, rest = divmod(hidden * dtype.itemsize, VECTOR_BYTES)
        return rest == 0 and vectors // math.gcd(vectors, 8) <= 1024 and vectors <= 4096

    def _options(self, strategy: Strategy, dtype: torch.dtype, name: str) -> dict[str, Any]:
        # With PDL these kernels always release early.
        return {"launch_with_pdl": self.context.settings.release_early}

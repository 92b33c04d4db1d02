"""One node without multicast: FlashInfer's TensorRT-LLM kernels."""

from contextlib import nullcontext
from typing import Any

import torch
import wrapt

from fiar.backends import symmetric
from fiar.backends.base import BackendContext
from fiar.backends.flashinfer import (
    FlashInferBackend,
    StoreCommBackend,
    flashinfer_release,
    import_flashinfer,
)
from fiar.capacity import Strategy, TrtllmLayout
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.distributed.topology import why_no_peer_mapping, why_not_one_host
from fiar.errors import SetupError

# Earlier kernels load the residual before they wait for the kernel that writes it.
_FIRST_SAFE_FUSED_PDL = (0, 7, 6)
_BUFFERS_PER_WORKSPACE = 3


class _ForTwoShot(wrapt.ObjectProxy):
    """The workspace, with the size that FlashInfer checks widened to what two-shot can take: its
    kernel writes the input and the sum, where one-shot writes every rank's input."""

    @property
    def metadata(self) -> dict[str, Any]:
        sizes = self.__wrapped__.metadata
        return sizes | {"max_token_num": sizes["max_token_num"] * sizes["tp_size"] // 2}


class TrtllmBackend(FlashInferBackend):
    name = "trtllm"

    def __init__(self, context: BackendContext) -> None:
        super().__init__(context)
        if reason := why_not_one_host(context.topologies) or why_no_peer_mapping(
            context.topologies
        ):
            raise SetupError(reason)
        # A workspace takes fp32 or the 16-bit dtypes, so mixed demands need one of each.
        kinds = sorted({demand.dtype == "float32" for demand in context.settings.demands})
        layouts = [TrtllmLayout(context.store_group.size, fp32=fp32) for fp32 in kinds]
        self._plans = [context.plan(layout, share=len(layouts)) for layout in layouts]
        self._api = import_flashinfer("comm.allreduce")
        self._ipc = import_flashinfer("comm.trtllm_ar")
        self._ipc.get_trtllm_comm_module()  # compiles, which must not happen mid-call

    def _allocate(self) -> None:
        # Under confidential compute, newer releases take their buffers from torch.
        is_from_torch = getattr(self._api, "is_confidential_compute", lambda: False)()
        count = _BUFFERS_PER_WORKSPACE * len(self._plans)
        with (
            symmetric.exchanging(self.context, self.name, count) if is_from_torch else nullcontext()
        ):
            self._create_workspaces()

    def _create_workspaces(self) -> None:
        store_group = self.context.store_group
        for plan in self._plans:
            dtype = torch.float32 if plan.layout.takes("float32") else torch.bfloat16
            workspace = self._api.TRTLLMAllReduceFusionWorkspace(
                tp_size=store_group.size,
                tp_rank=store_group.rank,
                # Only the product of these two counts.
                max_token_num=plan.buffer_bytes // (store_group.size * VECTOR_BYTES),
                hidden_dim=VECTOR_BYTES // dtype.itemsize,
                dtype=dtype,
                comm_backend=StoreCommBackend(store_group),
                group=self.context.group,
            )
            self.workspaces.append(workspace)
            # Older releases size the two-shot buffer for 16 bits, which halves it for fp32.
            sizes = workspace.metadata
            granted_bytes = min(sizes["lamport_comm_size"], sizes["buffer_size"])
            self.capacities.append(self.context.capacity(plan.layout, granted_bytes))
            taken_bytes = sum(memory.allocation_size for memory in workspace.mem_handles)
            self.allocation_bytes += taken_bytes or plan.allocation_bytes

    def _normalises(self, hidden: int, dtype: torch.dtype) -> bool:
        return self.padded_hidden(hidden, dtype) == hidden  # its mean is over the padded row

    def _options(self, strategy: Strategy, dtype: torch.dtype, name: str) -> dict[str, Any]:
        settings = self.context.settings
        is_safe = name == "sum" or flashinfer_release() >= _FIRST_SAFE_FUSED_PDL
        workspace = self.workspace(dtype)
        return {
            "workspace": _ForTwoShot(workspace) if strategy == "twoshot" else workspace,
            "launch_with_pdl": settings.pdl and is_safe,
            # vLLM found NaNs behind a one-shot kernel that released early.
            "trigger_completion_at_end": not settings.release_early or strategy == "oneshot",
            "fp32_acc": dtype != torch.float32,  # else it sums in 16 bits
        }

    def _destroy(self, workspace: Any) -> None:
        # destroy() alone leaves the memory in a table of FlashInfer's.
        self._ipc.trtllm_destroy_ipc_workspace_for_all_reduce_fusion(workspace.ipc_handles)
        workspace.destroy()

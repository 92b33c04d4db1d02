"""The plugin in a scheduler: one workspace for the tensor-parallel group, made once."""

import copy
import logging
from typing import Any

from sglang.srt.layers import layernorm
from sglang.srt.runtime_context import get_exec, get_parallel
from sglang.srt.utils import is_flashinfer_available

from fiar.serving.attachment import DEFAULT_TIMEOUT_S, Attachment
from fiar.serving.engine import HALVES_GROUP
from fiar.serving.opening import open_allreduce
from fiar.serving.settings import given_variables, read_settings, why_no_peer_stores
from fiar.sglang import (
    callers,
    staging,
    steps,  # noqa: F401 - it may not import
)
from fiar.sglang.collectives import own_halves
from fiar.sglang.deployment import describe, read_options
from fiar.sglang.patches import ENGINE, WHILE_SERVING


class SglangAttachment(Attachment):
    """SGLang's all-reduce is patched only once there is a workspace."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(ENGINE, get_parallel().tp_group)
        self._settings = read_settings(given_variables())
        if is_flashinfer_available():
            self.log(logging.INFO, f"attention: staging: {staging.guard()}")
        if reason := self._plan(scheduler):
            self.disable(reason)
        else:
            self._open()

    def _plan(self, scheduler: Any) -> str | None:
        """Why there is nothing to plan, if so."""
        if self.group.world_size > 1:
            self.wait_for_ranks()
            self.require_same(self._settings, {})
        try:
            self._options = read_options()
            if reason := self._options.idle_reason(self._settings.backend):
                return reason
            self.deployment = describe(scheduler)
            custom = get_exec().comm.disable_custom_all_reduce, self.group.ca_comm
        except (AttributeError, KeyError) as error:  # a setting has moved
            return str(ENGINE.mismatch(repr(error)))
        return why_no_peer_stores(
            self._settings.backend,
            custom_all_reduce_is_off=self.custom_all_reduce_is_off(*custom),
            stock_uses_flashinfer=self._options.fusion_backend is not None,
        )

    def _open(self) -> None:
        group, stock = self.group, copy.copy(self.group)
        stock._fi_workspace_hint = None  # which leads back to fiar
        on_gpus = group.device.type == "cuda"
        allreduce = open_allreduce(
            group.cpu_group,
            group.device,
            self.deployment,
            self._settings,
            backend=self._options.wanted_backend(self._settings.backend, on_gpus=on_gpus),
            fallback=stock.all_reduce,
            timeout_s=get_parallel().dist_timeout or DEFAULT_TIMEOUT_S,
            add_rms_norm=layernorm.fused_add_rmsnorm if on_gpus else None,
            graph_capture=group.graph_capture,
            custom_all_reduce=group.ca_comm,
            halves=own_halves(group) if HALVES_GROUP in ENGINE.installed else None,
            needed_patterns=["moe+norm"] if self._options.fusion_backend == "cutedsl" else [],
        )
        self.serve(allreduce, None, is_named=False)
        if self.workspace is None:
            return
        # Later stages, decode servers and the cache's tiers take results straight off the GPU.
        self.workspace.supervisor.hold_failed_calls()
        callers.serve(group, self.workspace)
        ENGINE.install(WHILE_SERVING)

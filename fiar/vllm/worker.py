"""The plugin in a worker: one workspace for the tensor-parallel group, made once, from the plan."""

import importlib
import logging
from typing import Any

import torch
from vllm import envs
from vllm.config import PassConfig, get_current_vllm_config
from vllm.distributed import get_pp_group

from fiar.capacity.units import MIB
from fiar.runtime.timing import EngineHalves
from fiar.serving import status
from fiar.serving.attachment import DEFAULT_TIMEOUT_S, Attachment
from fiar.serving.engine import HALVES_GROUP
from fiar.serving.opening import open_allreduce
from fiar.serving.settings import choose_backend, given_variables, read_settings, why_no_peer_stores
from fiar.serving.workspace import WorkspaceProxy
from fiar.vllm import attention, linear_op
from fiar.vllm.deployment import describe
from fiar.vllm.patches import EAGER_MODULE, ENGINE
from fiar.vllm.stamp import get_stamp, remove_stamp
from fiar.vllm.unfused import own_all_reduce, own_kernels

_NO_METRICS = (
    "vLLM's Rust front end serves /metrics, and takes none from plugins. For fiar's, set "
    "VLLM_USE_RUST_FRONTEND=0, or read the same totals with the collective_rpc fiar_health"
)


class VllmAttachment(Attachment):
    def __init__(self, config: Any, group: Any) -> None:
        super().__init__(ENGINE, group)
        self.config = config
        self._eager = getattr(group.device_communicator, "fi_ar_comm", None)
        self._stock_eager = dict(vars(self._eager)) if self._eager else {}
        if reason := self._plan():
            self.disable(reason)

    def disable(self, reason: str) -> None:
        """Nothing has been compiled yet, and every hook now calls what it wraps."""
        super().disable(reason)
        remove_stamp(self.config)
        if self._eager:
            self._eager.__dict__ = self._stock_eager

    def takes_every_sum(self, x: torch.Tensor) -> bool:
        """Muse Spark's specialised decode does not start if its all-reduce is declined."""
        is_specialised = (
            self.config.additional_config.get("decode_backend") == "latency_specialized"
        )
        return is_specialised and x.ndim == 2 and x.dtype == torch.bfloat16 and x.numel() > 0

    def _plan(self) -> str | None:
        """Why there is nothing to plan, if so."""
        config, group, eager = self.config, self.group, self._eager
        if group.world_size == 1:
            return "the tensor-parallel size is 1"
        self.wait_for_ranks()
        if config.model_config is None:
            return "the config has no model"
        communicator = group.device_communicator
        if not hasattr(communicator, "fi_ar_comm") or (eager and not hasattr(eager, "group")):
            return "this platform's communicator has no FlashInfer all-reduce"
        if eager and envs.VLLM_BATCH_INVARIANT:  # its size limit would make a sum's bits vary
            eager.disabled, eager = True, None
        limits_mib = PassConfig.default_fi_allreduce_fusion_max_size_mb()
        helper_bytes = int(limits_mib.get(group.world_size, 0) * MIB) or None
        eager_bytes = eager and (helper_bytes if eager.disabled else int(eager.max_workspace_size))
        self.deployment = describe(config, helper_bytes, eager_bytes)
        if reason := self._agree():
            return reason
        if eager is None and self.deployment.limits.largest_bytes is None:
            return (
                "vLLM fuses nothing at this size on this GPU, and VLLM_ALLREDUCE_USE_FLASHINFER "
                "is off"
            )
        if eager and eager.disabled:  # a group that FlashInfer does not serve, but fiar may
            eager.max_workspace_size = eager_bytes or self.deployment.cutoff_bytes()
            eager.max_num_tokens, eager.disabled = 0, False
        return None

    def _agree(self) -> str | None:
        """Compares the ranks' settings. Returns why they rule fiar out, if they do."""
        stamp = get_stamp(self.config)
        self._settings = read_settings({**stamp.variables, **given_variables()})
        of_vllm = {
            "the pass's token bound": stamp.token_bound,
            "VLLM_ALLREDUCE_USE_FLASHINFER": envs.VLLM_ALLREDUCE_USE_FLASHINFER,
        }
        self.require_same(self._settings, of_vllm)
        stock_fuses = stamp.stock.fuses and self.deployment.limits.fusion_bytes
        stock_sums = self._eager and not self._eager.disabled
        return why_no_peer_stores(
            self._settings.backend,
            custom_all_reduce_is_off=self.custom_all_reduce_is_off(
                self.config.parallel_config.disable_custom_all_reduce,
                self.group.device_communicator.ca_comm,
            ),
            stock_uses_flashinfer=bool(stock_fuses or stock_sums),
        )

    def open(self) -> None:
        choice = choose_backend(
            self._settings.backend,
            envs.VLLM_FLASHINFER_ALLREDUCE_BACKEND,
            batch_invariant=self.deployment.batch_invariant,
            sleep_mode=self.config.model_config.enable_sleep_mode,
        )
        if choice.wanted is None:
            self.disable(choice.reason)
            return
        if choice.reason:
            self.log(logging.WARNING, choice.reason)
        communicator, parallel = self.group.device_communicator, self.config.parallel_config
        unfused = own_kernels(communicator)
        halves = EngineHalves(communicator.all_gather, communicator.reduce_scatter)
        # fiar's calls run in order, so a microbatch's gather would wait for the other's all-reduce.
        takes_halves = HALVES_GROUP in ENGINE.installed and not parallel.use_ubatching
        allreduce = open_allreduce(
            self.group.cpu_group,
            self.group.device,
            self.deployment,
            self._settings,
            backend=choice.wanted,
            fallback=own_all_reduce(communicator),
            timeout_s=parallel.cpu_distributed_timeout_seconds or DEFAULT_TIMEOUT_S,
            add_rms_norm=torch.ops._C.fused_add_rms_norm if unfused else None,
            graph_capture=self.group.graph_capture,
            custom_all_reduce=communicator.ca_comm,
            halves=halves if takes_halves else None,
        )
        self.serve(allreduce, unfused, is_named=choice.wanted == "collective")
        if self.workspace is None:
            return
        self._publish()
        if self._feeds_others():
            self.workspace.supervisor.hold_failed_calls()
        if getattr(envs, "VLLM_USE_RUST_FRONTEND", False):
            self.log(logging.WARNING, _NO_METRICS)

    def _feeds_others(self) -> bool:
        """Whether results leave this group before a step's output is checked: for another stage or
        replica, or through a connector."""
        config, parallel = self.config, self.config.parallel_config
        has_other_groups = parallel.world_size * parallel.data_parallel_size > self.group.world_size
        return has_other_groups or bool(config.kv_transfer_config or config.ec_transfer_config)

    def _publish(self) -> None:
        """Where vLLM's getters, and its sleep and shutdown, look for a workspace."""
        shared = vars(importlib.import_module(EAGER_MODULE))
        shared["_fi_ar_workspace"] = shared["_fi_ar_quant_workspace"] = self.workspace
        shared["_fi_ar_workspace_groups"][id(self.workspace)] = self.group.cpu_group


_attachment: VllmAttachment | None = None


def create_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    group = original(*args, **kwargs)
    if kwargs.get("group_name") == "tp":
        attach(group, get_current_vllm_config())
    return group


def attach(group: Any, config: Any) -> None:
    global _attachment  # noqa: PLW0603 - vLLM has one such group in a process
    if runs_stock(config):  # and has made its groups anew, as when it scales
        attachment().group = group
        return
    if _attachment and _attachment.group.world_size > 1:
        importlib.import_module(EAGER_MODULE).destroy_fi_ar_workspace()  # an earlier engine's
    linear_op.kinds.clear()
    _attachment = VllmAttachment(config, group)
    if fixes := "; ".join(map(": ".join, attention.installed.items())):
        _attachment.log(logging.INFO, f"attention: {fixes}")


def attachment() -> VllmAttachment:
    assert _attachment is not None, "init_device has run"
    return _attachment


def workspace() -> WorkspaceProxy | None:
    """None if vLLM keeps its own all-reduce. All ranks make the first call together."""
    if _attachment is None or is_idle():
        return None
    if _attachment.workspace is None or _attachment.workspace.is_closed:
        _attachment.open()
    return _attachment.workspace


def open_workspace_of(owner: Any) -> WorkspaceProxy | None:
    """The workspace, if it is open and `owner` is its group or that group's communicator."""
    if _attachment is None or (live := _attachment.workspace) is None or live.is_closed:
        return None
    group = _attachment.group
    return live if owner is group or owner is group.device_communicator else None


def is_idle() -> bool:
    return bool(_attachment and _attachment.idle_reason)


def runs_stock(config: Any) -> bool:
    """Whether the plugin is disabled for `config`, or for the one that it was derived from."""
    return is_idle() and config.device_config is attachment().config.device_config


def has_model_on(group: Any) -> bool:
    return bool(_attachment and _attachment.group is group and _attachment.config.model_config)


def fiar_stats(wrapper: Any) -> dict[str, Any]:
    """For `collective_rpc("fiar_stats")`."""
    workspace()
    return {**attachment().stats(), "linear_layers": linear_op.stats()}


def fiar_health(wrapper: Any) -> dict[str, Any] | None:
    """For `collective_rpc("fiar_health")`."""
    live = workspace()
    return None if live is None else {"stage": get_pp_group().rank_in_group, **status.health(live)}

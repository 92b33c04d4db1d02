"""Installs the plugin: the names that it patches, and what it expects of each."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.v1.worker.worker_base import WorkerWrapperBase

from fiar.engines.fusion_calls import allreduce_fusion
from fiar.engines.patching import Expectation, Patch, apply, apply_on_import, exactly, using
from fiar.engines.settings import given_variables, read_settings
from fiar.engines.vllm import (
    attention,
    callers,
    compilation,
    front_end,
    steps,
    worker,
)
from fiar.engines.vllm.deployment import describe
from fiar.engines.vllm.quant_pass import fuse_quantisers
from fiar.engines.vllm.release import VLLM
from fiar.engines.vllm.reshapes import clear_reshapes
from fiar.engines.vllm.stamp import put_stamp

_CONFIG = "vllm.config.vllm"
_GROUPS = "vllm.distributed.parallel_state"
_WORKER = "vllm.v1.worker.worker_base"
_EAGER = worker.EAGER_MODULE
_COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator"
_PASS = "vllm.compilation.passes.fusion.allreduce_rms_fusion"


def install() -> None:
    """Safe to call again. Bad settings stop the front end, before any worker has started."""
    read_settings(given_variables())
    apply(VLLM, IN_EVERY_PROCESS)
    attention.install()
    apply_on_import(VLLM, IN_API_SERVERS)
    WorkerWrapperBase.fiar_stats = worker.fiar_stats
    WorkerWrapperBase.fiar_health = worker.fiar_health


def _set_compile_ranges(original: Any, config: Any) -> None:
    if config.model_config is None:
        original()
        return
    stamp = put_stamp(config, describe(config), on_arrival=install)
    compilation.end_a_range_at(stamp.token_bound, original, config.compilation_config)


def _create_group(original: Any, *args: Any, **kwargs: Any) -> Any:
    group = original(*args, **kwargs)
    if kwargs.get("group_name") == "tp":
        _join(group, get_current_vllm_config())
    return group


def _init_device(original: Any, wrapper: Any) -> None:
    """Allocates after vLLM's first memory reading, so that it counts against the KV cache, and
    before any graph capture, compiler, or memory pool that sleep would empty."""
    original()
    if not worker.has_model_on(group := get_tp_group()):  # the caller made the groups beforehand
        _join(group, wrapper.vllm_config)
    worker.workspace()
    steps.guard_steps(wrapper, wrapper.vllm_config.parallel_config.distributed_executor_backend)


def _join(group: Any, config: Any) -> None:
    if group.world_size > 1:
        worker.check_peers(group, config)
        apply(VLLM, IN_WORKERS)
        for patch in IN_SOME_MODELS:
            apply_on_import(VLLM, patch)
    if group.rank_in_group == 0:
        fixes = "; ".join(map(": ".join, attention.install().items()))
        worker.logger.info("fiar: attention: %s", fixes)
    worker.attach(group, config)


IN_EVERY_PROCESS = (
    Patch(
        exactly(
            _CONFIG,
            "VllmConfig._set_compile_ranges",
            "self",
            uses=("fuse_allreduce_rms", "compile_ranges_endpoints"),
        ),
        _set_compile_ranges,
        (using(_CONFIG, "VllmConfig.__post_init__", "_set_compile_ranges"),),
    ),
    Patch(
        exactly(_CONFIG, "VllmConfig._set_config_default", "self", "config_obj", "key", "value"),
        compilation.fuse_under_batch_invariance,
    ),
    Patch(
        Expectation(_GROUPS, "init_model_parallel_group", ("group_name",)),
        _create_group,
        (using(_GROUPS, "initialize_model_parallel", "init_model_parallel_group", "tp"),),
    ),
    Patch(
        exactly(_WORKER, "WorkerWrapperBase.init_device", "self"),
        _init_device,
        (
            Expectation(_WORKER, "WorkerWrapperBase.execute_model"),
            Expectation(_WORKER, "WorkerBase.sample_tokens"),
        ),
    ),
)

IN_API_SERVERS = Patch(
    exactly("vllm.v1.engine.async_llm", "AsyncLLM.do_log_stats", "self"),
    front_end.log_stats,
    (Expectation("vllm.v1.engine.core_client", "AsyncMPClient._call_utility_async", ("engine",)),),
)

# Importing these modules starts CUDA, so they wait until a worker has chosen its GPU.
IN_WORKERS = (
    Patch(
        Expectation(_EAGER, "_create_workspace"),
        worker.create_workspace,
        (
            using(_EAGER, "get_fi_ar_workspace", "_create_workspace", "_fi_ar_workspace"),
            using(_EAGER, "get_fi_ar_quant_workspace", "_fi_ar_quant_workspace"),
            using(_EAGER, "_fi_ar_workspaces_for_group", "_fi_ar_workspace_groups"),
            using(_EAGER, "destroy_fi_ar_workspace", "destroy"),
        ),
    ),
    Patch(
        exactly(_EAGER, "FlashInferAllReduce.should_use_fi_ar", "self", "input_tensor"),
        callers.should_use_fi_ar,
        (
            using(_EAGER, "FlashInferAllReduce.__init__", "max_workspace_size", "disabled"),
            using(_COMMUNICATOR, "CudaCommunicator.all_reduce", "fi_ar_comm", "should_use_fi_ar"),
        ),
    ),
    Patch(
        exactly(_EAGER, "FlashInferAllReduce.all_reduce", "self", "input_tensor"),
        callers.all_reduce,
    ),
    Patch(
        exactly(
            _PASS,
            "AllReduceFusionPass.__init__",
            *("self", "config"),
            uses=(
                *("max_token_num", "allreduce_params", "disabled", "tp_size"),
                "get_fi_ar_workspace",
            ),
        ),
        compilation.init_pass,
        (
            using(_PASS, "AllReduceFusionPass.is_applicable_for_range", "max_token_num"),
            using(
                _PASS,
                "FlashInferFusedAllReduceParams.get_trtllm_fused_allreduce_kwargs",
                "max_token_num",
            ),
        ),
    ),
    Patch(exactly(_PASS, "AllReduceFusionPass.__call__", "self", "graph"), fuse_quantisers),
    Patch(Expectation(_PASS, "AllReduceFusionPass.__del__"), compilation.leave_workspace),
    Patch(
        Expectation(
            "flashinfer.comm",
            "allreduce_fusion",
            ("input", "workspace", "pattern", "use_oneshot", "weight_bias"),
        ),
        allreduce_fusion,
        (
            using(
                _PASS,
                "call_trtllm_fused_allreduce_norm",
                *("flashinfer_comm", "allreduce_fusion", "get_fi_ar_workspace"),
            ),
        ),
    ),
)

IN_SOME_MODELS = (
    *(
        Patch(exactly(module, name, "hidden_states", "tp_size"), hook)
        for module, name, hook in (
            (
                "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm",
                "_can_use_flashinfer",
                callers.can_use_flashinfer,
            ),
            (
                "vllm.models.common.ops.fused_allreduce_rms_norm",
                "_can_use_flashinfer",  # which it may have imported before that was patched
                callers.can_use_flashinfer,
            ),
            (
                "vllm.models.qwen3_5.nvidia.ops.fused_allreduce_norm_quant",
                "_get_workspace",
                callers.get_quant_workspace,
            ),
        )
    ),
    Patch(
        exactly(
            "vllm.compilation.passes.fusion.add_rms_fusion",
            "AddRMSNormFusionPass.__call__",
            *("self", "graph"),
        ),
        clear_reshapes,
    ),
)

PATCHED_NAMES = (
    *(str(patch.function) for patch in IN_EVERY_PROCESS + IN_WORKERS + IN_SOME_MODELS),
    str(IN_API_SERVERS.function),
    f"{_WORKER}.WorkerWrapperBase.fiar_stats",
    f"{_WORKER}.WorkerWrapperBase.fiar_health",
    *attention.PATCHED_NAMES,
)

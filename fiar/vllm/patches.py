"""Every name that the plugin patches in vLLM, and what it expects of each."""

import re
from importlib import metadata

from fiar.serving.engine import HALVES_GROUP, Engine
from fiar.serving.patching import Change, Expectation, Patch, exactly, using
from fiar.serving.vllm_releases import TESTED_RELEASES
from fiar.vllm import attention

_RELEASE = [int(number) for number in re.findall(r"\d+", metadata.version("vllm"))[:2]]

EAGER_MODULE = "vllm.distributed.device_communicators.flashinfer_all_reduce"
_CONFIG = "vllm.config.vllm"
_GROUPS = "vllm.distributed.parallel_state"
_WORKER = "vllm.v1.worker.worker_base"
_COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator"
_LINEAR = "vllm.model_executor.layers.linear"
_FP8 = "vllm.model_executor.kernels.linear.fp8"
_PASS = "vllm.compilation.passes.fusion.allreduce_rms_fusion"

# What the plugin reads of a config.
_SETTINGS = (
    using(_CONFIG, "VllmConfig", "additional_config", "device_config", "optimization_level"),
    using(_CONFIG, "VllmConfig", "kv_transfer_config", "ec_transfer_config"),
    using("vllm.config", "ModelConfig", "enable_sleep_mode", "hf_config", "multimodal_config"),
    using("vllm.config", "ParallelConfig", "cpu_distributed_timeout_seconds"),
    using("vllm.config", "ParallelConfig", "disable_custom_all_reduce", "world_size"),
    using("vllm.config", "PassConfig", "fi_allreduce_fusion_max_size_mb"),
    using("vllm.config", "SpeculativeConfig", "draft_model_config", "num_speculative_tokens"),
    Expectation("vllm.config", "ModelConfig.get_hidden_size"),
    Expectation("vllm.config", "ParallelConfig.use_ubatching"),
    Expectation("vllm.config", "PassConfig.default_fi_allreduce_fusion_max_size_mb"),
    Expectation("vllm.config", "PassConfig.flashinfer_max_size"),
)

_REQUIRED = (
    Patch(
        exactly(_CONFIG, "VllmConfig.__post_init__", "self", uses=("_set_compile_ranges",)),
        ".compilation:finish_config",
        (
            exactly(
                _CONFIG,
                *("VllmConfig._set_compile_ranges", "self"),
                uses=("fuse_allreduce_rms", "compile_ranges_endpoints"),
            ),
            *_SETTINGS,
        ),
    ),
    Patch(
        Expectation(_GROUPS, "init_model_parallel_group", ("group_name",)),
        ".worker:create_group",
        (
            using(_GROUPS, "initialize_model_parallel", "init_model_parallel_group", "tp"),
            Expectation(_GROUPS, "GroupCoordinator.graph_capture"),
        ),
    ),
    Patch(
        exactly(_WORKER, "WorkerWrapperBase.init_device", "self"),
        ".steps:init_device",
        (
            Expectation(_WORKER, "WorkerWrapperBase.execute_model"),
            Expectation(_WORKER, "WorkerBase.sample_tokens"),
        ),
    ),
    Patch(
        Expectation(EAGER_MODULE, "_create_workspace"),
        ".callers:create_workspace",
        (
            using(EAGER_MODULE, "get_fi_ar_workspace", "_create_workspace", "_fi_ar_workspace"),
            using(EAGER_MODULE, "get_fi_ar_quant_workspace", "_fi_ar_quant_workspace"),
            using(EAGER_MODULE, "_fi_ar_workspaces_for_group", "_fi_ar_workspace_groups"),
            using(EAGER_MODULE, "destroy_fi_ar_workspace", "destroy"),
        ),
    ),
    Patch(
        exactly(EAGER_MODULE, "FlashInferAllReduce.should_use_fi_ar", "self", "input_tensor"),
        ".callers:should_use_fi_ar",
        (
            using(EAGER_MODULE, "FlashInferAllReduce.__init__", "max_workspace_size", "disabled"),
            using(_COMMUNICATOR, "CudaCommunicator.__init__", "ca_comm"),
            using(_COMMUNICATOR, "CudaCommunicator.all_reduce", "fi_ar_comm", "should_use_fi_ar"),
        ),
    ),
    Patch(
        exactly(EAGER_MODULE, "FlashInferAllReduce.all_reduce", "self", "input_tensor"),
        ".callers:all_reduce",
    ),
    Patch(
        exactly(
            _PASS,
            *("AllReduceFusionPass.__init__", "self", "config"),
            uses=("max_token_num", "allreduce_params", "disabled", "get_fi_ar_workspace"),
        ),
        ".compilation:init_pass",
        (
            using(_PASS, "AllReduceFusionPass.is_applicable_for_range", "max_token_num"),
            using(
                _PASS,
                "FlashInferFusedAllReduceParams.get_trtllm_fused_allreduce_kwargs",
                "max_token_num",
            ),
        ),
    ),
    Patch(Expectation(_PASS, "AllReduceFusionPass.__del__"), ".compilation:delete_pass"),
    Patch(
        Expectation(
            "flashinfer.comm",
            "allreduce_fusion",
            ("input", "workspace", "pattern", "use_oneshot", "weight_bias"),
        ),
        ".callers:allreduce_fusion",
        (
            using(
                _PASS,
                "call_trtllm_fused_allreduce_norm",
                *("flashinfer_comm", "allreduce_fusion", "get_fi_ar_workspace"),
            ),
        ),
    ),
)


def _counted(module: str, method: str, name: str) -> Patch:
    return Patch(
        Expectation(module, method, ("input_",)), f".collectives:count_{name}", is_traced=True
    )


_OPTIONAL: dict[str, list[Change]] = {
    HALVES_GROUP: [
        Patch(
            exactly(
                _GROUPS,
                *(f"GroupCoordinator._{name}_out_place", "self", "input_", "dim"),
                uses=("device_communicator", name),
            ),
            f".collectives:{name}",
            (using(_GROUPS, name, f"_{name}_out_place"),),
            is_traced=True,
        )
        for name in ("all_gather", "reduce_scatter")
    ],
    "counts of vLLM's own collectives": [
        _counted(_COMMUNICATOR, "CudaCommunicator.all_reduce", "all_reduce"),
        _counted(_GROUPS, "GroupCoordinator.all_gatherv", "all_gather"),
        _counted(_GROUPS, "GroupCoordinator.reduce_scatterv", "reduce_scatter"),
        _counted(_GROUPS, "GroupCoordinator.gather", "gather"),
        _counted(_GROUPS, "GroupCoordinator.broadcast", "broadcast"),
    ],
    "metrics": [
        Patch(
            exactly("vllm.v1.engine.async_llm", "AsyncLLM.do_log_stats", "self"),
            ".front_end:log_stats",
            (
                Expectation(
                    "vllm.v1.engine.core_client", "AsyncMPClient._call_utility_async", ("engine",)
                ),
            ),
        )
    ],
    "attention checks": [attention.Fixes()],
    "quantiser fusion": [
        Patch(
            exactly(_PASS, "AllReduceFusionPass.__call__", "self", "graph"),
            ".quant_pass:fuse_quantisers",
        )
    ],
    "fusion across reshapes": [
        Patch(
            exactly(
                "vllm.compilation.passes.fusion.add_rms_fusion",
                *("AddRMSNormFusionPass.__call__", "self", "graph"),
            ),
            ".reshapes:clear_reshapes",
        )
    ],
    "hand-written fusion": [
        Patch(
            exactly(module, "_can_use_flashinfer", "hidden_states", "tp_size"),
            ".callers:can_use_flashinfer",
        )
        for module in (
            "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm",
            "vllm.models.common.ops.fused_allreduce_rms_norm",  # which may have imported it already
        )
    ],
}
if _RELEASE >= [0, 34]:
    _OPTIONAL["Qwen3.5's quantiser fusion"] = [
        Patch(
            exactly(
                "vllm.models.qwen3_5.nvidia.ops.fused_allreduce_norm_quant",
                *("_get_workspace", "hidden_states", "tp_size"),
            ),
            ".callers:get_quant_workspace",
        )
    ]
if _RELEASE >= [0, 36]:
    _OPTIONAL["fiar's GEMM"] = [
        Patch(
            Expectation("vllm.model_executor.model_loader.base_loader", "BaseModelLoader.__init__"),
            ".linears:init_loader",
            (
                using(_LINEAR, "LinearBase.__init__", "has_bias", "input_size", "params_dtype"),
                using(_LINEAR, "RowParallelLinear", "quant_method", "apply"),
                using(_LINEAR, "UnquantizedLinearMethod.apply", "_gemm_impl"),
                exactly(_LINEAR, "UnquantizedLinearMethod.apply", "self", "layer", "x", "bias"),
                using(
                    f"{_FP8}.base",
                    "Fp8LinearKernel",
                    *("apply_scaled_mm", "get_output_padding", "layer_param_names"),
                ),
                exactly(
                    f"{_FP8}.base",
                    "Fp8LinearKernel.apply_scaled_mm",
                    *("self", "A", "B", "out_dtype", "As", "Bs", "bias", "output_shape"),
                ),
                using(f"{_FP8}.block_base", "Fp8BlockLinearKernel", "apply_input_quant"),
                using(f"{_FP8}.block_base", "Fp8BlockDynamicLinearKernel", "fallback"),
                exactly(
                    f"{_FP8}.block_base",
                    "Fp8BlockLinearKernel.apply_block_scaled_mm",
                    *("self", "A", "B", "As", "Bs"),
                ),
            ),
        )
    ]
if _RELEASE >= [0, 36]:
    _OPTIONAL["counts of vLLM's sequence-parallel kernels"] = [
        _counted(_COMMUNICATOR, f"CudaCommunicator.{name}", name)
        for name in ("custom_all_gather", "custom_reduce_scatter")
    ]

ENGINE = Engine("vLLM", __package__, TESTED_RELEASES, _REQUIRED, _OPTIONAL)

PATCHES = [
    change
    for group in (_REQUIRED, *_OPTIONAL.values())
    for change in group
    if isinstance(change, Patch)
]
PATCHED_NAMES = (
    *(str(patch.function) for patch in PATCHES),
    f"{_WORKER}.WorkerWrapperBase.fiar_stats",
    f"{_WORKER}.WorkerWrapperBase.fiar_health",
    *attention.PATCHED_NAMES,
)

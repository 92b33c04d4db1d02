"""Every name that the plugin patches in SGLang, and what it expects of each."""

from fiar.serving.engine import HALVES_GROUP, Engine
from fiar.serving.patching import Expectation, Patch, exactly, using

_LAYERS = "sglang.srt.layers"
_FUSION = f"{_LAYERS}.flashinfer_comm_fusion"
_BOUNDARY = f"{_LAYERS}.layer_boundary"
_GROUPS = "sglang.srt.distributed.parallel_state"
_SCHEDULER = "sglang.srt.managers.scheduler"
_GATE, _NORM = "flashinfer_ar_fusion_applies", "flashinfer_allreduce_residual_rmsnorm"
_MOE_FUSION = "get_flashinfer_mnnvl_cutedsl_ar_fusion"

AT_START = (
    Patch(
        exactly(_SCHEDULER, "Scheduler.init_model_worker", "self"),
        ".plugin:init_model_worker",
        (
            using(f"{_LAYERS}.layernorm", "RMSNorm.forward_cuda", "fused_add_rmsnorm"),
            Expectation(_GROUPS, "GroupCoordinator.graph_capture"),
            using(
                _SCHEDULER,
                "Scheduler.__init__",
                *("init_model_worker", "init_parallel_runtime", "spec_algorithm"),
            ),
        ),
    ),
)

WHILE_SERVING = (
    *(  # the last two import it by name
        Patch(
            exactly(f"{_BOUNDARY}.{module}", _GATE, "batch_size"),
            ".callers:fusion_applies",
            is_traced=True,
        )
        for module in ("residual.add_norm", "fusions.allreduce", "exit")
    ),
    Patch(
        exactly(
            _FUSION,
            _NORM,
            *("input_tensor", "residual", "weight", "eps", "max_token_num", "use_oneshot"),
            *("trigger_completion_at_end", "fp32_acc", "use_attn_tp_group"),
        ),
        ".callers:residual_rmsnorm",
        (using(f"{_LAYERS}.layernorm", "_forward_with_allreduce_fusion", _NORM, _FUSION),),
        is_traced=True,
    ),
    Patch(
        exactly(
            _FUSION,
            "can_use_flashinfer_allreduce",
            *("input_", "use_attn_tp_group", "expected_world_size", "expected_group_key"),
        ),
        ".callers:can_use_all_reduce",
        (
            using(
                _GROUPS,
                "GroupCoordinator._can_use_flashinfer_allreduce",
                *("can_use_flashinfer_allreduce", "_fi_workspace_hint", _FUSION),
            ),
        ),
        is_traced=True,
    ),
    Patch(
        exactly(_FUSION, "flashinfer_allreduce", "input_", "use_attn_tp_group"),
        ".callers:all_reduce",
        (using(_GROUPS, "GroupCoordinator._flashinfer_allreduce", _FUSION),),
    ),
    Patch(Expectation(_FUSION, "pre_initialize_workspaces"), ".callers:pre_initialize_workspaces"),
    Patch(
        exactly(
            f"{_LAYERS}.flashinfer_mnnvl_cutedsl",
            _MOE_FUSION,
            *("hidden_size", "top_k", "max_m", "rms_epsilon", "weight_bias"),
            "include_shared_expert",
        ),
        ".callers:make_moe_fusion",
        (using(f"{_BOUNDARY}.fusions.cutedsl", "CuteDSLWorkspace.prepare", _MOE_FUSION),),
    ),
    Patch(exactly(_SCHEDULER, "Scheduler.run_event_loop", "self"), ".steps:run_event_loop"),
    *(
        Patch(Expectation(_SCHEDULER, f"Scheduler.{name}"), ".steps:guard_step")
        for name in ("run_batch", "process_batch_result", "on_idle")
    ),
)


def _on_groups(method: str, hook: str, *parameters: str) -> Patch:
    function = Expectation(_GROUPS, f"GroupCoordinator.{method}", parameters)
    return Patch(function, f".collectives:{hook}", is_traced=True)


_OPTIONAL = {
    HALVES_GROUP: [
        Patch(
            exactly(_GROUPS, f"GroupCoordinator.{method}", "self", *parameters),
            f".collectives:{method.lstrip('_')}",
            (Expectation(_GROUPS, "GroupCoordinator.reduce_scatter_along_dim", ("dim",)),),
            is_traced=True,
        )
        for method, *parameters in (
            ("all_gather", "input_", "dim", "output_tensor_list"),
            ("_all_gather_into_tensor", "output", "input"),
            ("_reduce_scatter_tensor", "output", "input"),
        )
    ],
    "counts of SGLang's own collectives": [
        *(  # compiled graphs call the last two
            _on_groups(method, "count_all_reduce", "input_")
            for method in ("all_reduce", "_all_reduce_out_place", "_all_reduce_in_place")
        ),
        _on_groups("all_gatherv", "count_all_gather", "input_"),
        _on_groups("reduce_scatterv", "count_reduce_scatter", "input_"),
        _on_groups("broadcast", "count_broadcast", "input_"),
        _on_groups("_all_to_all_single", "count_all_to_all", "output", "input"),
        Patch(
            exactly(
                "sglang.srt.distributed.device_communicators.triton_symm_mem_ag",
                *("MultimemAllGatherer.__call__", "self", "x"),
            ),
            ".collectives:count_logits_gather",
            is_traced=True,
        ),
    ],
    "statistics": [
        Patch(
            exactly(_SCHEDULER, "Scheduler.get_internal_state", "self", "recv_req"),
            ".plugin:get_internal_state",
        )
    ],
    "the guard of prefill plans": [
        Patch(
            using(
                f"{_LAYERS}.attention.flashinfer_backend",
                "fast_prefill_plan",
                *("_pin_memory_int_workspace_buffer", "_int_workspace_buffer"),
            ),
            ".staging:fast_prefill_plan",
        )
    ],
}

ENGINE = Engine("SGLang", __package__, ("1.0.1",), AT_START + WHILE_SERVING, _OPTIONAL)

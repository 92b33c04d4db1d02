"""The names that the plugin patches for MoE finalize and hyper-connections, model by model."""

import vllm

from fiar.engines.patching import Expectation, Patch, exactly, using
from fiar.engines.vllm import hyper, hyper_glm, moe_finalize

_MINIMAX = "vllm.models.minimax_m3.nvidia"
_V4, _V41 = "vllm.models.deepseek_v4.nvidia", "vllm.models.deepseek_v41.nvidia"
_GLM = "vllm.models.glm5next.common.model"
_MHC = "vllm.model_executor.kernels.mhc"

_MIX = "x", "residual", "post_layer_mix", "comb_res_mix"
_PROJECTION = (
    *("fn", "hc_scale", "hc_base", "rms_eps", "hc_pre_eps", "hc_sinkhorn_eps"),
    *("hc_post_mult_value", "sinkhorn_repeat"),
)
_NORM = "norm_weight", "norm_eps"
_FINALIZE = "finalize_allreduce_gemma_rms_norm_mxfp8"
_MIX_AND_PROJECT = "mhc_fused_post_pre_tilelang", "mhc_fused_post_pre_tilelang_reuse_residual"
_GLM_MIX = "residual", "post", "comb"
_GLM_PROJECTION = "hc_fn", "hc_scale", "hc_base", *_NORM
_MOE_RUNNER = "vllm.model_executor.layers.fused_moe.runner.moe_runner"
_FINAL_SUM = "MoERunner._maybe_reduce_final_output"
_SKIPS_ITS_SUM = using(_MOE_RUNNER, _FINAL_SUM, "skip_final_all_reduce")

IN_MOE_MODELS: tuple[Patch, ...] = (
    Patch(
        exactly(
            f"{_MINIMAX}.ops.finalize_allreduce_norm", _FINALIZE, "moe_output", "residual", *_NORM
        ),
        moe_finalize.finalize,
        (using(f"{_MINIMAX}.model", "MiniMaxM3DecoderLayer.forward_input_norm", _FINALIZE),),
    ),
    Patch(
        using(
            f"{_V4}.model",
            "DeepseekV4DecoderLayer.__init__",
            "use_sequence_parallel",
            "wo_b",
            "reduce_results",
        ),
        hyper.init_layer,
        (
            using(
                f"{_V4}.model", "DeepseekV4DecoderLayer.forward", "attn", "ffn", *_MIX_AND_PROJECT
            ),
            _SKIPS_ITS_SUM,
        ),
    ),
    *(
        Patch(
            exactly(f"{_V4}.model", name, *_MIX, *_PROJECTION, "n_splits", "tile_n", *_NORM),
            hyper.mix_and_project,
            (
                exactly(
                    f"{_MHC}.tilelang",
                    "mhc_pre_tilelang",
                    "residual",
                    *_PROJECTION,
                    "n_splits",
                    *_NORM,
                ),
                using(
                    f"{_MHC}.tilelang",
                    "_mhc_fused_post_pre_tilelang_impl",
                    "mhc_fused_post_pre_split_config",
                ),
            ),
        )
        for name in _MIX_AND_PROJECT
    ),
    *(
        Patch(exactly(module, "mhc_post_tilelang", *_MIX), hyper.mix)
        for module in (
            f"{_V4}.model",
            f"{_V4}.mtp",
            f"{_V4}.dspark",
            f"{_V41}.model",
            f"{_V41}.dspark",
        )
    ),
    *(
        Patch(
            exactly(module, "boundary_all_reduce", "x", uses=("_ampere_all_reduce",)),
            hyper.defer_sum,
        )
        for module in (f"{_V41}.model", f"{_V41}.dspark")
    ),
    *(
        Patch(
            using(f"{_V41}.{module}", f"{name}.__init__", "fuse_mhc_all_reduce"),
            hyper.init_v41,
            (
                using(
                    f"{_V41}.model",
                    *("DeepseekV4DecoderLayer.__init__", "fuse_mhc_all_reduce", "reduce_results"),
                    "wo_b",
                ),
                _SKIPS_ITS_SUM,
            ),
        )
        for module, name in (("model", "DeepseekV4Model"), ("dspark", "DSparkDeepseekV4Model"))
    ),
    Patch(
        exactly(
            f"{_V41}.model",
            *("mhc_shifted_post_pre", *_MIX, *_PROJECTION, "pre_mix", *_NORM),
            *("capture_aux", "stream", "reduce_results", "boundary_weight"),
            uses=("mhc_post_tilelang", "mhc_pre_delayed_overlap"),
        ),
        hyper.mix_and_project_v41,
        (
            Expectation(f"{_V41}.ops.mhc", "mhc_all_reduce_ready"),
            Expectation(f"{_V41}.ops.mhc", "use_ampere_mhc"),
            Expectation(f"{_V41}.ops.mhc", "ampere_mhc_max_tokens"),
            Expectation(f"{_V41}.ops.mhc", "mhc_pre_delayed_tilelang", ("pre_mix", *_NORM)),
            Expectation(f"{_V41}.ops.mhc", "ampere_projection_splits"),
            Expectation(f"{_V41}.ops.mhc", "can_use_mega_mhc", ("pre_mix", "capture_aux")),
        ),
    ),
    Patch(
        exactly(
            f"{_V41}.specialized_decode.boundary.boundary",
            *("Boundaries.post_only", "self", "state", "fuse_partial"),
            uses=("pending", "residual", "post", "comb", "mhc_post_tilelang"),
        ),
        hyper.mix_at_boundary,
    ),
    Patch(
        using(
            _GLM,
            *("Glm5NextDecoderLayer.forward", "self_attn", "mlp", "hc_fused_post_pre", "hc_post"),
            *("mhc", "is_mtp_layer", "is_sequence_parallel", "_mlp_is_moe"),
        ),
        hyper_glm.run_layer,
        (_SKIPS_ITS_SUM, using(_MOE_RUNNER, _FINAL_SUM, "_fused_output_is_reduced")),
    ),
    Patch(
        exactly(
            _GLM,
            *("Glm5NextDecoderLayer.hc_fused_post_pre", "self", "x", *_GLM_MIX),
            *(*_GLM_PROJECTION, "fn_split"),
            uses=("use_mega_mhc", "mega_mhc_min_tokens", "mhc_fused_post_pre_op"),
        ),
        hyper_glm.mix_and_project,
        (exactly(_GLM, "Glm5NextDecoderLayer.hc_pre", "self", "x", *_GLM_PROJECTION),),
    ),
    Patch(
        exactly(_GLM, "Glm5NextDecoderLayer.hc_post", "self", "x", *_GLM_MIX), hyper_glm.last_mix
    ),
    Patch(
        exactly(
            _GLM,
            *("Glm5NextModel._aux_hidden_state", "self", "hidden_states", *_GLM_MIX),
            uses=("_aux_post_op", "hc_contract"),
        ),
        hyper_glm.state_for_a_drafter,
    ),
)
if vllm.__version_tuple__[:2] < (0, 35):  # which have some of these modules, in other shapes
    IN_MOE_MODELS = ()

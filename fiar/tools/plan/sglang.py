"""From SGLang's launch command to its options and its models."""

from types import SimpleNamespace

from fiar.serving.config_files import merged
from fiar.serving.hidden_sizes import architectures, read_count, read_dtype, read_hidden_sizes
from fiar.serving.sglang_demands import ServedModel, SglangDeployment, SglangOptions
from fiar.tools.plan import flags
from fiar.tools.plan.server_command import ServerCommand

FLAGS: flags.Flags = {
    "--model --model-path": flags.read_text,
    "--revision": flags.read_text,
    "--config": flags.read_text,
    "--dtype": flags.read_dtype_flag,
    "--json-model-override-args": flags.read_object,
    "--tensor-parallel-size --tp-size --tp": read_count,
    "--pp-size --pipeline-parallel-size": read_count,
    "--ep-size --expert-parallel-size": read_count,
    "--dcp-size --decode-context-parallel-size": read_count,
    "--nnodes": read_count,
    "--attn-dp-size --attention-data-parallel-size": read_count,
    "--attn-cp-size --attention-context-parallel-size": read_count,
    "--moe-dp-size --moe-data-parallel-size": read_count,
    "--enable-dp-attention": flags.read_truth,
    "--enable-layernorm-sp": flags.read_truth,
    "--moe-a2a-backend": flags.read_text,
    "--speculative-algorithm": lambda text, _: text.upper(),
    "--speculative-draft-model-path --speculative-draft-model --draft": flags.read_text,
    "--speculative-draft-model-revision": flags.read_text,
    "--flashinfer-allreduce-fusion-backend": flags.one_of("auto", "trtllm", "mnnvl", "cutedsl"),
    "--enable-flashinfer-allreduce-fusion": flags.read_truth,
    "--enforce-disable-flashinfer-allreduce-fusion": flags.read_truth,
    "--disable-custom-all-reduce": flags.read_truth,
    "--disable-cuda-graph": flags.read_truth,
    "--enable-deterministic-inference": flags.read_truth,
    "--cuda-graph-persistence": flags.read_text,
}
REMOVED_FLAGS = {  # and what takes the place of each
    "--enable-flashinfer-allreduce-fusion": "--flashinfer-allreduce-fusion-backend auto",
    "--enable-dp-attention": "--attn-dp-size",
    "--disable-cuda-graph": "--disable-decode-cuda-graph --disable-prefill-cuda-graph",
}
_ALWAYS_BFLOAT16 = {
    "MistralLarge3ForCausalLM",
    "MistralLarge4ForCausalLM",
    "PixtralForConditionalGeneration",
}


def read_options(given: SimpleNamespace) -> SglangOptions:
    splits = given.attn_dp_size, given.attn_cp_size, given.moe_dp_size
    return SglangOptions(
        tp=given.tensor_parallel_size or 1,
        fusion_backend=given.flashinfer_allreduce_fusion_backend,
        forbids_fusion=given.enforce_disable_flashinfer_allreduce_fusion
        or given.enable_deterministic_inference,
        splits_tp_group=given.enable_dp_attention or any((size or 1) > 1 for size in splits),
        has_all_to_all=given.moe_a2a_backend not in (None, "none"),
        saves_graphs=bool(given.cuda_graph_persistence),
    )


def other_traffic(given: SimpleNamespace) -> list[str]:
    """The kinds of parallelism that may put other collectives in the all-reduce's place."""
    kinds = {
        "expert parallelism": (given.ep_size or 1) > 1 or read_options(given).has_all_to_all,
        "sequence parallelism": given.enable_layernorm_sp,
        "decode context parallelism": (given.dcp_size or 1) > 1,
    }
    return [kind for kind, is_on in kinds.items() if is_on]


def draft_model(given: SimpleNamespace) -> str | None:
    """With no path of its own, a drafter is in the target's checkpoint."""
    if given.speculative_algorithm in ("NONE", "NGRAM", "UNO", "DFLY"):
        return None
    return given.speculative_draft_model_path or (given.speculative_algorithm and given.model)


def load_deployment(command: ServerCommand, given: SimpleNamespace) -> SglangDeployment:
    def served(role: str, model: str, revision: str | None) -> ServedModel:
        config = command.load_config(
            model, revision or (given.revision if model == given.model else None)
        )
        values = merged(config.values, given.json_model_override_args or {})
        dtype = given.dtype or read_dtype(values, config.file)
        if not given.dtype and dtype in (None, "float32"):
            dtype = "bfloat16" if str(values.get("model_type")).startswith("gemma") else "float16"
        match values:
            case {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}:
                dtype = "bfloat16"
            case _ if architectures(values) & _ALWAYS_BFLOAT16:
                dtype = "bfloat16"
        return ServedModel(role, read_hidden_sizes(values, config.file), str(dtype))

    models = [served("target", given.model, None)]
    if draft := draft_model(given):
        models.append(served("drafter", draft, given.speculative_draft_model_revision))
    return SglangDeployment(given.tensor_parallel_size, tuple(models))

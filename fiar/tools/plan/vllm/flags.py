"""The flags of `vllm serve` that bear on the all-reduce."""

from types import SimpleNamespace

from fiar.serving.widths import read_count
from fiar.tools.plan import flags

# These take each rank's share of the tokens, so a model that uses them keeps its tokens sharded.
_SHARDING_MOE_BACKENDS = ("deep_gemm_mega_moe", "flashinfer_moe_ep")

FLAGS: flags.Flags = {
    "--model": flags.read_text,
    "--config": flags.read_text,
    "--revision": flags.read_text,
    "--hf-config-path": flags.read_text,
    "--hf-overrides": flags.read_object,
    "--language-model-only": flags.read_truth,
    "--dtype": flags.read_dtype_flag,
    "--tensor-parallel-size -tp --tp": read_count,
    "--pipeline-parallel-size -pp": read_count,
    "--prefill-context-parallel-size -pcp": read_count,
    "--decode-context-parallel-size -dcp": read_count,
    "--data-parallel-size -dp": read_count,
    "--enable-expert-parallel -ep": flags.read_truth,
    "--moe-backend": flags.read_text,
    "--kernel-config": flags.read_object,
    "--all2all-backend": flags.read_text,
    "--nnodes -n": read_count,
    "--spec-model --draft --speculative-model": flags.read_text,
    "--spec-method": flags.read_text,
    "--spec-tokens --num-speculative-tokens": read_count,
    "--speculative-config -sc": flags.read_object,
    "--max-num-seqs": flags.read_limit,
    "--max-num-batched-tokens": flags.read_limit,
    "--max-model-len": flags.read_limit,
    "--enable-chunked-prefill": flags.read_truth,
    "--performance-mode": flags.one_of("balanced", "interactivity", "throughput"),
    "--enforce-eager": flags.read_truth,
    "--optimization-level -O": flags.one_of("0", "1", "2", "3"),
    "--compilation-config -cc": flags.read_object,
    "--cudagraph-capture-sizes": flags.read_counts,
    "--max-cudagraph-capture-size": flags.read_limit,
    "--disable-custom-all-reduce": flags.read_truth,
    "--enable-sleep-mode": flags.read_truth,
    "--enable-dbo": flags.read_truth,
    "--ubatch-size": flags.read_text,
    "--additional-config": flags.read_object,
    "--monokernel": flags.read_truth,
}


def shards_tokens(given: SimpleNamespace) -> bool:
    """Whether experts take sharded tokens, with a reduce-scatter in the all-reduce's place."""
    backend = str(given.moe_backend or (given.kernel_config or {}).get("moe_backend"))
    is_sharding = backend.lower().replace("-", "_").startswith(_SHARDING_MOE_BACKENDS)
    return bool(given.enable_expert_parallel) and (
        is_sharding or (given.data_parallel_size or 1) > 1
    )

"""One engine, in a process of its own: `start`, and then `measure`."""

import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from torch import Tensor

SIDES = "stock", "fiar"
RANKS, MAX_TOKENS = 8, 64
CONTEXT_TOKENS, STEPS = 512, 24
MODELS: dict[str, dict[str, Any]] = {
    "llama-70b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "qwen3-235b": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_hidden_layers": 94,
        "hidden_size": 4096,
        "moe_intermediate_size": 1536,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
}
WEIGHTS: dict[str, dict[str, Any]] = {  # each one's part of a quantization_config
    "bf16": {},
    "fp8": {"activation_scheme": "dynamic"},
    "fp8-static": {"activation_scheme": "static"},
    "fp8-block": {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker is in this process
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",  # unfused sums are those of the prefill alone
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "FIAR_BACKEND": "cuda",
}
_running: dict[str, Any] = {}


class Setup(NamedTuple):
    model: str
    weights: str
    layers: int
    tokens: list[int]
    wire_us: float
    engine_args: dict[str, Any]

    @property
    def calls(self) -> int:
        """All-reduces in a step: the embedding's, and two in each layer."""
        return 1 + 2 * self.layers


class Measurement(NamedTuple):
    steps_us: list[float]
    hops: int  # of each call: 1 under one-shot, and 2 under two-shot
    states: Tensor  # [tokens, hidden] in float32: the model's output in the last step


def start(side: str, setup: Setup, scratch: Path) -> None:
    folder = scratch / side
    os.environ.update(_ENVIRONMENT, FIAR_VLLM=str(int(side == "fiar")), VLLM_CACHE_ROOT=str(folder))
    # fiar times its GEMMs as it warms up, so that waits until stock has started.
    stock_start = FileLock(scratch / "stock.lock")
    with stock_start if side == "stock" else nullcontext():
        from vllm import LLM

        from benchmarks.decode_step.shard import Shard

        shard = Shard(side, setup, warm_up_lock=stock_start)
        llm = LLM(**engine_arguments(setup, folder / "model"))
    llm.apply_model(shard.watch)
    _running.update(llm=llm, shard=shard)


def measure(tokens: int) -> Measurement:
    """One prefill of `tokens` requests, and then their decode steps."""
    from vllm import SamplingParams

    prompts = [
        {"prompt_token_ids": list(range(first, first + CONTEXT_TOKENS))} for first in range(tokens)
    ]
    sampling = SamplingParams(
        temperature=0, max_tokens=1 + STEPS, ignore_eos=True, detokenize=False
    )
    _running["llm"].generate(prompts, sampling, use_tqdm=False)
    return _running["shard"].collect(tokens)


def engine_arguments(setup: Setup, folder: Path) -> dict[str, Any]:
    """For `vllm.LLM`. It writes the model's config to `folder`."""
    config: dict[str, Any] = MODELS[setup.model] | {"num_hidden_layers": setup.layers}
    config["dtype"] = "bfloat16"
    config |= {"num_attention_heads": 64, "head_dim": 128, "tie_word_embeddings": False}
    if scheme := WEIGHTS[setup.weights]:
        routers = [f"model.layers.{index}.mlp.gate" for index in range(setup.layers)]
        config["quantization_config"] = {
            "quant_method": "fp8",
            "ignored_layers": routers if "num_experts" in config else [],
            **scheme,
        }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    requests, length = max(setup.tokens), 2 * CONTEXT_TOKENS
    kv_bytes = 2 * config["head_dim"] * 2 * setup.layers  # of a token, with one head a rank
    return {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "tensor_parallel_size": RANKS,
        "distributed_executor_backend": "uni",
        "disable_custom_all_reduce": True,
        "enable_prefix_caching": False,
        "max_model_len": length,
        "max_num_seqs": requests,
        "max_num_batched_tokens": requests * CONTEXT_TOKENS,
        "kv_cache_memory_bytes": (requests + 1) * length * kv_bytes,
        "gpu_memory_utilization": 0.02,  # with the size above, only what must be free at the start
        "compilation_config": {
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "decode_cudagraph_capture_request_sizes": setup.tokens,
            "pass_config": {
                "fuse_allreduce_rms": True,
                "fi_allreduce_fusion_max_size_mb": MAX_TOKENS * config["hidden_size"] * 2 / 2**20,
            },
        },
        **setup.engine_args,
    }

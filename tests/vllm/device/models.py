"""Small Qwen3 models, and the engine arguments that the stand-in can run them with."""

import json
import os
from pathlib import Path

VOCABULARY = 256


def qwen3(folder, hidden, *, heads=8, layers=1, weights=False, **more):
    """The path of a model under `folder`. With `weights` it has a random checkpoint."""
    config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "torch_dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": 32,
        "intermediate_size": 16 * heads,
        "max_position_embeddings": 16384,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
        **more,
    }
    path = Path(folder, "-".join(map(str, ("qwen3", hidden, heads, layers, *more.values()))))
    path.mkdir(parents=True, exist_ok=True)
    draft = path / str(os.getpid())  # ranks may write at the same time
    draft.write_text(json.dumps(config))
    draft.replace(path / "config.json")
    if weights and not (path / "model.safetensors").exists():
        _save_random_weights(path / "model.safetensors", config)
    return str(path)


def _save_random_weights(path, config):
    import torch
    from safetensors.torch import save_file

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    attended = config["num_attention_heads"] * config["head_dim"]
    layer = {
        **{f"self_attn.{name}_proj": (attended, hidden) for name in "qkv"},
        **{f"self_attn.{name}_norm": (config["head_dim"],) for name in "qk"},
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        **{f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")},
        "self_attn.o_proj": (hidden, attended),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = dict.fromkeys(("lm_head", "model.embed_tokens"), (VOCABULARY, hidden))
    shapes["model.norm"] = (hidden,)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    generator, tensors = torch.Generator().manual_seed(hidden), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        values = 1 + noise / 4 if len(shape) == 1 else noise / shape[1] ** 0.5
        tensors[f"{name}.weight"] = values.bfloat16()
    save_file(tensors, path)


def engine_arguments(model, tp, *, drafter=None, max_tokens=2048, passes=None, **more):
    """For EngineArgs or LLM: compiled, with the all-reduce fusion pass and no CUDA graphs."""
    fusions = {"fuse_allreduce_rms": True, "fuse_norm_quant": False, "fuse_act_quant": False}
    speculation = {"method": "draft_model", "model": drafter, "num_speculative_tokens": 3}
    return {
        "model": model,
        "tensor_parallel_size": tp,
        "distributed_executor_backend": "mp",
        "speculative_config": speculation if drafter else None,
        "max_model_len": max_tokens,
        "max_num_batched_tokens": max_tokens,
        "max_num_seqs": 2,
        "kv_cache_memory_bytes": 32 << 20,
        "skip_tokenizer_init": True,
        "async_scheduling": False,
        "enable_prefix_caching": False,
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": {
            "mode": 3,
            "cudagraph_mode": "NONE",
            "custom_ops": ["none"],
            "ir_enable_torch_wrap": True,
            "pass_config": fusions | (passes or {}),
        },
        **more,
    }

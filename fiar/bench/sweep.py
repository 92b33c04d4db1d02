"""What a benchmark is asked for: sizes, a pattern, or a model's shapes. It loads no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from fiar.capacity import element_bytes
from fiar.capacity.units import whole_number
from fiar.errors import UsageError
from fiar.serving.config_files import load_config

DEFAULT_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# The patterns that are no all-reduce, and their titles. Their tokens are the rows per rank.
HALVES = {
    "all_gather": "All-gather",
    "all_gather_last": "All-gather along the last dimension",
    "reduce_scatter": "Reduce-scatter",
    "reduce_scatter+norm": "Reduce-scatter + RMSNorm",
}


@dataclass(frozen=True)
class Sweep:
    tokens: tuple[int, ...]
    hidden: tuple[int, ...]
    dtype: str
    modes: tuple[str, ...] = ("eager", "graph")
    backend: str = "auto"
    pdl: bool = False  # on for every implementation, with early release
    gemm: bool = False  # a GEMM before and after each call
    repeats: int = 21
    timeout_s: float = 600
    pattern: str = "norm"
    models: tuple[str, ...] = ()  # for the layer method, as are the simulated wire and the weights
    wire_us: float = 0
    weights: str = "same"

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(tokens, hidden) for hidden in self.hidden for tokens in self.tokens]

    @property
    def largest_input_bytes(self) -> int:
        return max(self.tokens) * max(self.hidden) * element_bytes(self.dtype)


def _llama(hidden: int, intermediate: int, heads: int) -> dict[str, int]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": 8}


MODELS: dict[str, dict[str, int]] = {
    "llama-8b": _llama(4096, 14336, 32),
    "llama-70b": _llama(8192, 28672, 64),
    "deepseek-v3": {
        "hidden_size": 7168,
        "moe_intermediate_size": 2048,
        "num_attention_heads": 128,
        "v_head_dim": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
    },
}


class Sublayer(NamedTuple):
    """One rank's GEMMs around one all-reduce."""

    inputs: int  # k of the GEMM before
    outputs: int  # n of the GEMM after


class LayerShapes(NamedTuple):
    name: str
    hidden: int
    sublayers: tuple[Sublayer, ...]  # attention into the MLP, and the MLP into attention


def layer_shapes(model: str, ranks: int) -> LayerShapes:
    """`model` is one of MODELS, or has a config.json. A MoE's MLP is its shared expert, or one."""
    config: Mapping[str, Any] = MODELS.get(model) or load_config(model).values
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]

    def size(*keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if config.get(key)), None)
        if key is None and default is None:
            raise UsageError(f"the config of {model} has no {keys[-1]}")
        return whole_number(key, config[key]) if key else default or 0

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    head = size("v_head_dim", "head_dim", default=hidden // heads)
    mlp = size("shared_expert_intermediate_size", "moe_intermediate_size", "intermediate_size")
    attention, mlp = -(-heads // ranks) * head, -(-mlp // ranks)
    if config.get("kv_lora_rank"):  # MLA's down-projection is whole on every rank
        qkv = size("q_lora_rank", default=0) + size("kv_lora_rank") + size("qk_rope_head_dim")
    else:
        qkv = attention + 2 * -(-size("num_key_value_heads", default=heads) // ranks) * head
    return LayerShapes(model, hidden, (Sublayer(attention, 2 * mlp), Sublayer(mlp, qkv)))

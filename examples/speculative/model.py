"""A small tensor-parallel decoder with random weights and a paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import fiar

DTYPE = torch.float16
VOCABULARY = 512
HEAD_DIM = 64
PAGE_TOKENS = 16
EPS = 1e-6

Attend = Callable[[Tensor, tuple[Tensor, Tensor]], Tensor]


@dataclass(frozen=True)
class Config:
    hidden: int
    layers: int
    heads: int = 16
    mlp: int = 2048


class Layer(NamedTuple):
    qkv: Tensor  # [3, heads * HEAD_DIM, hidden]
    out: Tensor  # [heads * HEAD_DIM, hidden]
    attention_norm: Tensor  # each norm follows its block, so that it fuses with that block's sum
    up: Tensor  # [mlp, hidden]
    down: Tensor  # [mlp, hidden]
    mlp_norm: Tensor

    def shard(self, rank: int, ranks: int) -> "Layer":
        names = "qkv", "out", "up", "down"
        parts = {name: getattr(self, name).chunk(ranks, -2)[rank].contiguous() for name in names}
        return self._replace(**parts)


class Weights:
    """The same on every rank."""

    def __init__(self, config: Config, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def draw(*shape: int, fan_in: int = 1) -> Tensor:
            values = torch.randn(shape, generator=generator, device=device)
            return (values / fan_in**0.5).to(DTYPE)

        # Drawn first, so all models share it. It stands in for training: random models would
        # never agree on a token, and with this bias towards certain pairs they often do.
        self.bigrams = 4 * draw(VOCABULARY, VOCABULARY)
        hidden, inner = config.hidden, config.heads * HEAD_DIM
        self.embedding = draw(VOCABULARY, hidden)
        self.head = draw(VOCABULARY, hidden, fan_in=hidden)
        self.layers = [
            Layer(
                qkv=draw(3, inner, hidden, fan_in=hidden),
                out=draw(inner, hidden, fan_in=inner),
                attention_norm=1 + draw(hidden) / 8,
                up=draw(config.mlp, hidden, fan_in=hidden),
                down=draw(config.mlp, hidden, fan_in=config.mlp),
                mlp_norm=1 + draw(hidden) / 8,
            )
            for _ in range(config.layers)
        ]


class Model:
    """One rank's share."""

    def __init__(self, config: Config, ar: fiar.AllReduce, pages: int) -> None:
        if config.heads % ar.world_size:
            raise fiar.UsageError(f"{config.heads} heads do not divide over {ar.world_size} ranks")
        self.ar, self.heads = ar, config.heads // ar.world_size
        self.weights = weights = Weights(config, ar.device)
        weights.layers = [layer.shard(ar.rank, ar.world_size) for layer in weights.layers]
        # One spare page at the end takes the writes of padded tokens, whose slot is -1.
        shape = (config.layers, 2, pages + 1, PAGE_TOKENS, self.heads, HEAD_DIM)
        self.cache = torch.zeros(shape, dtype=DTYPE, device=ar.device)

    def __call__(self, tokens: Tensor, slots: Tensor, attend: Attend) -> Tensor:
        """The logits after each token, whose key and value go to its slot in the cache."""
        weights, fused = self.weights, self.ar.all_reduce_rmsnorm
        x = residual = weights.embedding[tokens]
        for layer, (keys, values) in zip(weights.layers, self.cache, strict=True):
            query, key, value = (x @ layer.qkv.mT).unflatten(-1, (self.heads, HEAD_DIM))
            keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots] = key, value
            partial = attend(query.contiguous(), (keys, values)).flatten(1) @ layer.out
            x, residual = fused(partial, layer.attention_norm, residual, EPS)
            partial = functional.silu(x @ layer.up.T) @ layer.down
            x, residual = fused(partial, layer.mlp_norm, residual, EPS)
        return (x @ weights.head.T).float() + weights.bigrams[tokens]

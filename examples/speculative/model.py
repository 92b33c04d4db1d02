"""A small tensor-parallel decoder with random weights and a paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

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
    qkv: Tensor  # [heads * 3 * HEAD_DIM, hidden]
    out: Tensor  # [heads * HEAD_DIM, hidden]
    attention_norm: Tensor  # each norm follows its block, and fuses with that block's sum
    up: Tensor  # [mlp, hidden]
    down: Tensor  # [mlp, hidden]
    mlp_norm: Tensor

    def shard(self, rank: int, ranks: int) -> "Layer":
        names = "qkv", "out", "up", "down"
        parts = {name: getattr(self, name).chunk(ranks)[rank].clone() for name in names}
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
                qkv=draw(3 * inner, hidden, fan_in=hidden),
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
        weights.head = weights.head.chunk(ar.world_size)[ar.rank].clone()
        # One spare page at the end takes the writes of padded tokens, whose slot is -1.
        shape = (config.layers, 2, pages + 1, PAGE_TOKENS, self.heads, HEAD_DIM)
        self.cache = torch.zeros(shape, dtype=DTYPE, device=ar.device)

    def __call__(self, tokens: Tensor, slots: Tensor, attend: Attend) -> Tensor:
        """The logits after each token, whose key and value go to its slot in the cache."""
        weights, fused = self.weights, self.ar.all_reduce_rmsnorm_linear
        linears = [layer.qkv for layer in weights.layers] + [weights.head]  # between the layers
        residual = weights.embedding[tokens]
        y = residual @ linears.pop(0).T
        for layer, after, (keys, values) in zip(weights.layers, linears, self.cache, strict=True):
            query, key, value = y.unflatten(-1, (self.heads, 3, HEAD_DIM)).unbind(-2)
            keys.flatten(0, 1)[slots], values.flatten(0, 1)[slots] = key, value
            partial = attend(query.contiguous(), (keys, values)).flatten(1) @ layer.out
            y, residual = fused(partial, layer.attention_norm, layer.up, residual, EPS)
            y, residual = fused(silu(y) @ layer.down, layer.mlp_norm, after, residual, EPS)
        return self.ar.all_gather(y, dim=-1).float() + weights.bigrams[tokens]

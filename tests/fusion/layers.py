"""The end of a tensor-parallel layer, in the ways that known code bases and others spell it.

Each takes this rank's part, the residual and a weight, and gives the norm and the new residual.
"""

import torch
import torch.distributed as dist

from tests.fusion.models import builtin, gemma, llama, summed

EPS = 0.5  # large enough to show in a result


def mean_square(rows):
    return rows.pow(2).mean(-1, keepdim=True)


def after_the_add(norm):
    def layer(x, residual, weight):
        residual = residual + summed(x)
        return norm(residual, weight), residual

    return layer


@after_the_add
def as_gpt_fast(rows, weight):
    wide = rows.float()
    scaled = wide * torch.rsqrt(torch.mean(wide * wide, dim=-1, keepdim=True) + EPS)
    return scaled.type_as(rows) * weight


@after_the_add
def as_torchtitan(rows, weight):
    return builtin(rows, weight, EPS)


def as_nano_vllm(x, residual, weight):
    """In place, and adding in fp32, though the residual is stored in 16 bits."""
    own = x.clone()
    dist.all_reduce(own)
    wide = own.float().add_(residual.float())
    residual = wide.to(x.dtype)
    wide.mul_(torch.rsqrt(mean_square(wide) + EPS))
    return wide.to(x.dtype).mul_(weight), residual


@after_the_add
def as_t5(rows, weight):
    return weight * (rows * torch.rsqrt(mean_square(rows.float()) + EPS)).to(weight.dtype)


@after_the_add
def as_olmo2(rows, weight):
    wide = rows.float()
    return (weight * (wide * torch.rsqrt(mean_square(wide) + EPS))).to(rows.dtype)


@after_the_add
def over_the_root(rows, weight):
    return (rows.float() / (mean_square(rows.float()) + EPS).sqrt()).type_as(rows) * weight


@after_the_add
def weight_first(rows, weight):
    return weight * rows / torch.sqrt(EPS + (rows**2).mean(-1, keepdim=True))


@after_the_add
def one_over_the_root(rows, weight):
    total = rows.float().square().sum(-1, keepdim=True)
    return rows * (1 / torch.sqrt(total / rows.shape[-1] + EPS)).to(rows.dtype) * (1 + weight)


@after_the_add
def by_a_power(rows, weight):
    return (rows.float() * (mean_square(rows.float()) + EPS) ** -0.5 * weight).to(rows.dtype)


def with_a_bias(x, residual, weight):
    residual = residual + (summed(x) + weight.flip(0))
    return llama(residual, weight, EPS), residual


def with_a_bias_alone(x, residual, weight):
    residual = summed(x) + weight.flip(0)
    return llama(residual, weight, EPS), residual


def reshaped_after_the_add(x, residual, weight):
    residual = residual + summed(x)
    return llama(residual.flatten(0, -2).unsqueeze(0), weight, EPS), residual


def reshaped_around_the_add(x, residual, weight):
    residual = summed(x.flatten(0, -2)).view(x.shape) + residual
    return llama(residual.view(-1, x.shape[-1]), weight, EPS), residual


def fp32_residual(x, residual, weight):
    residual = residual + summed(x)
    return gemma(residual, weight, EPS).to(x.dtype), residual


def fp32_residual_as_mamba(x, residual, weight):
    residual = summed(x) + residual
    return llama(residual.to(weight.dtype), weight, EPS), residual


FUSED = (
    *("as_gpt_fast", "as_torchtitan", "as_nano_vllm", "as_t5", "as_olmo2"),
    *("over_the_root", "weight_first", "one_over_the_root", "by_a_power"),
    *("with_a_bias_alone", "reshaped_after_the_add", "reshaped_around_the_add"),
)

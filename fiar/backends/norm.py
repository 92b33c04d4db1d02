"""The steps after the sum, in plain torch, for calls that no kernel fuses."""

import torch
from torch.nn import functional

from fiar.backends.base import Norm

FP8 = torch.float8_e4m3fn


def add_and_normalise(total: torch.Tensor, out: torch.Tensor, norm: Norm, invariant: bool) -> None:
    """Writes `norm.residual_out` and `out`, which may be the inputs. `total` is overwritten."""
    if norm.residual is not None:
        total += norm.residual
    values, gain = total.float(), norm.weight.float() + norm.weight_bias
    if invariant:
        normed = values / (_pairwise_sum(values * values) / len(gain) + norm.eps).sqrt() * gain
    else:
        normed = functional.rms_norm(values, gain.shape, gain, norm.eps)
    norm.residual_out.copy_(total)
    out.copy_(normed)


def quantise(normed: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    limit = torch.finfo(FP8).max
    return (normed.float() * scale.reciprocal().view(())).clamp_(-limit, limit).to(FP8)


def _pairwise_sum(values: torch.Tensor) -> torch.Tensor:
    """Over the last dimension. torch's own sum picks its order by the number of rows."""
    width = values.shape[-1]
    values = functional.pad(values, (0, (1 << (width - 1).bit_length()) - width))
    while values.shape[-1] > 1:
        low, high = values.chunk(2, dim=-1)
        values = low + high
    return values

"""The ways in which models write RMSNorm, and a sum as tensor parallelism writes it."""

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.nn import functional


def summed(x, operation="sum", group=None):
    total = collectives.all_reduce(x, operation, group or dist.group.WORLD)
    return collectives.wait_tensor(total)


def normalise(x, eps):
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)


def builtin(x, weight, eps=1e-5):
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def llama(x, weight, eps=1e-5):
    return weight * normalise(x, eps).to(x.dtype)


def gemma(x, weight, eps=1e-5):
    return (normalise(x, eps) * (1.0 + weight.float())).type_as(x)


class Block(torch.nn.Module):
    def __init__(self, norm, weight, eps):
        super().__init__()
        self.norm, self.weight, self.eps = norm, torch.nn.Parameter(weight), eps

    def forward(self, x, residual):
        residual = residual + summed(x)
        return self.norm(residual, self.weight, self.eps), residual


def operands(tokens=5, dtype=torch.bfloat16, seed=0, hidden=64, device="cpu"):
    """x, a residual and a weight."""
    generator = torch.Generator().manual_seed(seed)
    shapes = (tokens, hidden), (tokens, hidden), (hidden,)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def assert_close(results, expected):
    """Within a few roundings of the dtype."""
    results, expected = (
        outputs if isinstance(outputs, tuple | list) else [outputs]
        for outputs in (results, expected)
    )
    for result, right in zip(results, expected, strict=True):
        unit = torch.finfo(right.dtype).eps if right.is_floating_point() else 0
        torch.testing.assert_close(result, right, rtol=8 * unit, atol=8 * unit)

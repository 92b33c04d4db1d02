"""Seeded inputs that every rank can rebuild, and a count of the wrong elements in a result."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.capacity import Route
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm

EPS = 1e-6


@contextmanager
def without_warnings() -> Iterator[None]:
    """For checks, which take slow routes on purpose."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("fiar")
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


def is_exact(ar: AllReduce, route: Route) -> bool:
    """Whether a call on this route must give the recipe's bits."""
    return bool(route.launches) and ar.implementations[route.backend].exact


@dataclass(frozen=True)
class Case:
    """All ranks' inputs to one fused call."""

    inputs: Tensor  # [ranks, tokens, hidden]
    residual: Tensor
    weight: Tensor

    @classmethod
    def random(
        cls,
        ranks: int,
        tokens: int,
        hidden: int,
        dtype: torch.dtype,
        device: torch.device,
        seed: int,
    ) -> "Case":
        """Built from few random numbers, which keeps many ranks on few cores prompt: each rank's
        input is another stretch of one sequence."""
        generator = torch.Generator("cpu").manual_seed(seed)
        size, shift = tokens * hidden, 1009
        values = torch.randn(size + (ranks + 1) * shift + hidden, generator=generator, device="cpu")
        values = values.to(device, dtype)
        stretches = values.as_strided((ranks + 1, tokens, hidden), (shift, hidden, 1))
        return cls(stretches[:ranks], stretches[ranks].clone(), values[-hidden:].clone())

    def input_of(self, rank: int) -> Tensor:
        return self.inputs[rank].clone()

    def norm_pattern(self, x: Tensor) -> Pattern:
        return Pattern.of(x, RmsNorm(self.weight, self.residual, EPS))

    def total(self) -> Tensor:
        """In fp32, in rank order, rounded once."""
        total = self.inputs[0].to(torch.float32, copy=True)
        for addend in self.inputs[1:]:
            total += addend
        return total.to(self.inputs.dtype)

    def wrong_sums(self, total: Tensor, *, exact: bool, with_residual: bool = False) -> int:
        """Unless `exact`, each addition may round to the dtype, in any order."""
        expected = self.total() + self.residual if with_residual else self.total()
        if exact:
            return int((total != expected).sum())
        magnitude = self.residual.float().abs()
        for addend in self.inputs:
            magnitude += addend.abs()
        bound = magnitude * (len(self.inputs) + 1) * torch.finfo(total.dtype).eps / 2
        return int((~((total.float() - expected.float()).abs() <= bound)).sum())

    def wrong(self, normed: Tensor, residual: Tensor, *, exact: bool) -> int:
        """The norm is held to 2 ULP (1e-5 for fp32) of the fp64 norm of the residual returned."""
        values, limits = residual.double(), torch.finfo(normed.dtype)
        expected = values * (values.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weight
        bound = expected.abs().clamp(min=limits.tiny) * max(2 * limits.eps, 1e-5)
        wrong_norms = int((~((normed - expected).abs() <= bound)).sum())
        return wrong_norms + self.wrong_sums(residual, exact=exact, with_residual=True)

"""Seeded inputs that every rank can rebuild, and a count of the wrong elements in a result."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.capacity import Route
from fiar.patterns.halves import Joined, Shard, Shares
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import Pattern, example_pattern
from fiar.patterns.plain import Input, Sum
from fiar.patterns.rmsnorm import RmsNorm
from fiar.runtime.signature import Signature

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
        return count_beyond(total, expected, bound)

    def wrong(self, normed: Tensor, residual: Tensor, *, exact: bool) -> int:
        """The norm is held to 2 ULP (1e-5 for fp32) of the fp64 norm of the residual returned."""
        values, limits = residual.double(), torch.finfo(normed.dtype)
        expected = values * (values.square().mean(-1, keepdim=True) + EPS).rsqrt() * self.weight
        bound = expected.abs().clamp(min=limits.tiny) * max(2 * limits.eps, 1e-5)
        wrong_norms = int((~((normed - expected).abs() <= bound)).sum())
        return wrong_norms + self.wrong_sums(residual, exact=exact, with_residual=True)


@dataclass(frozen=True)
class PatternCase:
    """One rank's call, and what each rank contributes to this rank's result."""

    pattern: Pattern
    sums: Case

    @classmethod
    def random(
        cls, name: str, ranks: int, rank: int, shape: Shape, device: torch.device, seed: int
    ) -> "PatternCase":
        """The example of one of `pattern_names()`."""

        def pattern_of(sender: int) -> Pattern:
            return example_pattern(name, shape, device, seed * ranks + sender)

        pattern = pattern_of(rank)
        parts = torch.stack([pattern_of(peer).prologue.reference() for peer in range(ranks)])
        norm = pattern.epilogue
        if isinstance(norm, RmsNorm) and norm.residual is not None:
            return cls(pattern, Case(parts, norm.residual, norm.weight))
        return cls(pattern, Case(parts, torch.zeros_like(parts[0]), parts[0, 0]))

    @classmethod
    def plain(
        cls, name: str, ranks: int, rank: int, shape: Shape, device: torch.device, seed: int
    ) -> "PatternCase":
        """For "sum", "norm" or one of HALVES. `shape` is that of one rank's shard or share."""
        tokens, hidden = shape.size
        if name.startswith("all_gather"):
            size = (tokens, hidden) if name == "all_gather_last" else (1, tokens * hidden)
            shards = Case.random(ranks, *size, shape.dtype, device, seed)
            return cls(Pattern(Shard(shards.input_of(rank)), Joined(ranks)), shards)
        scatters = name.startswith("reduce_scatter")
        rows = ranks * tokens if scatters else tokens
        whole = Case.random(ranks, rows, hidden, shape.dtype, device, seed)
        x, own = whole.input_of(rank), slice(rank * tokens, (rank + 1) * tokens)
        sums = Case(whole.inputs[:, own], whole.residual[own], whole.weight) if scatters else whole
        epilogue = RmsNorm(sums.weight, sums.residual, EPS) if name.endswith("norm") else Sum()
        return cls(Pattern(Shares(x, ranks) if scatters else Input(x), epilogue), sums)

    def without_epilogue(self) -> "PatternCase":
        return replace(self, pattern=self.pattern.plain)

    def new_outputs(self) -> list[Any]:
        return Signature(self.pattern, self.sums.inputs.device).complete()

    def wrong(self, outputs: Sequence[Any], *, exact: bool) -> int:
        """`exact` holds the sum to the recipe's bits."""
        _, epilogue, quantiser, *_ = self.pattern
        if isinstance(epilogue, Joined):
            return int((outputs[0] != torch.cat(self.sums.inputs.unbind(), 1)).sum())
        if isinstance(epilogue, Sum):
            return self.sums.wrong_sums(outputs[0], exact=exact)
        if not isinstance(epilogue, RmsNorm):
            expected = epilogue.reference(self.sums.total(), True)
            share = 0 if exact else len(self.sums.inputs) * torch.finfo(expected[0].dtype).eps
            return sum(
                count_beyond(output, right, share * right.float().abs().max())
                for output, right in zip(outputs, expected, strict=True)
            )
        normed, added, *quantised = outputs
        if quantiser is None:
            return self.sums.wrong(normed, added, exact=exact)
        # The norm may be missing, so each row may be as far off as quantising it at all must be.
        normed, _ = RmsNorm(epilogue.weight).reference(added, False)
        scale: Any = getattr(quantiser, "scale", None)  # FP8Static makes none
        best = quantiser.dequantise(*[*quantiser.reference(normed), scale][:2])
        bound = (best - normed).abs().amax(-1, keepdim=True) + normed.float().abs() / 32
        wrong_values = count_beyond(quantiser.dequantise(*[*quantised, scale][:2]), normed, bound)
        return wrong_values + self.sums.wrong_sums(added, exact=exact, with_residual=True)


def count_beyond(actual: Tensor, expected: Tensor, bound: Tensor) -> int:
    """NaN counts too."""
    return int((~((actual.float() - expected.float()).abs() <= bound)).sum())

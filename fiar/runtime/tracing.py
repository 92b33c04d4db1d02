"""AllReduce's calls, as torch.compile traces them. The operators check the rest when run."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.patterns.pattern import Pattern
from fiar.patterns.rmsnorm import RmsNorm
from fiar.runtime.ops import ALL_REDUCE, ANY_PATTERN, RMSNORM, take_apart
from fiar.runtime.signature import refuse_gradients
from fiar.runtime.tensors import refuse_dtensor


def trace(
    name: str, pattern: Pattern, given: Sequence[Tensor | None], prefetch: Tensor | None
) -> list[Any]:
    """The outputs of the pattern's operator, each copied into the `given` one, if there is one."""
    (first, *others), numbers, recipe = take_apart(pattern)
    if any(target is not None for target in given):
        _check_targets(pattern, given, first.device)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in others):
        for step, operands in zip(pattern.steps, pattern.operands(), strict=True):
            for operand in operands:
                if operand.by_token and not operand.is_output:
                    refuse_gradients(operand.name, getattr(step, operand.name))
    x, norm = prepare(first), pattern.epilogue
    # The two common patterns have operators of their own, which take less host time.
    if pattern.name == "sum" and prefetch is None:
        made = [ALL_REDUCE(x, name)]
    elif pattern.name == "norm" and prefetch is None and isinstance(norm, RmsNorm):
        made = RMSNORM(x, norm.weight.detach(), norm.residual, norm.eps, norm.weight_bias, name)
    else:
        tensors = [x, *[tensor.detach() for tensor in others]]
        hint = None if prefetch is None else prefetch.detach()
        made = ANY_PATTERN(tensors, numbers, recipe, hint, name)
    results = [*made] if pattern.keeps_norm else [None, *made]
    for index, target in enumerate(given):
        if target is not None:
            results[index] = target.copy_(results[index])  # type: ignore[arg-type]
    return results


def prepare(x: Tensor) -> Tensor:
    # Dynamo carries out an import as it traces, so only those who compile pay for Inductor's.
    import fiar.runtime.lowering  # noqa: F401

    refuse_dtensor("x", x)
    refuse_gradients("x", x)
    return x


def _check_targets(pattern: Pattern, given: Sequence[Tensor | None], device: torch.device) -> None:
    from fiar.runtime.lowering import overlap_marker

    pairs = zip(pattern.outputs(), given, strict=False)
    targets = [(operand, target) for operand, target in pairs if target is not None]
    for operand, target in targets:
        if target.dtype != operand.dtype:
            raise UsageError(f"{operand.name} has dtype {target.dtype}; it must be {operand.dtype}")
        if target.shape != operand.size or target.device != device:
            raise UsageError(f"{operand.name} must have the shape and device of the result")
        refuse_gradients(operand.name, target)
    for (operand, target), (other, other_target) in combinations(targets, 2):
        if overlap_marker(target, other_target).numel():
            raise UsageError(f"{operand.name} and {other.name} overlap")

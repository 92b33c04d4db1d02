"""AllReduce's calls, as torch.compile traces them. The operators check the rest when run."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.patterns.pattern import Pattern
from fiar.patterns.scaling import FP8
from fiar.runtime.ops import ALL_REDUCE, ANY_PATTERN, FUSED, take_apart
from fiar.runtime.signature import refuse_gradients
from fiar.runtime.tensors import refuse_dtensor


def all_reduce(name: str, x: Tensor, out: Tensor | None) -> Tensor:
    _check_target("out", out, x.shape, x.dtype, x.device)
    return _deliver(ALL_REDUCE(prepare(x), name), out)


def all_reduce_rmsnorm(
    name: str,
    x: Tensor,
    weight: Tensor,
    residual: Tensor | None,
    eps: float,
    weight_bias: float,
    out: Tensor | None,
    residual_out: Tensor | None,
    fp8_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    _check_target("out", out, x.shape, x.dtype if fp8_scale is None else FP8, x.device)
    _check_target("residual_out", residual_out, x.shape, x.dtype, x.device)
    _require_disjoint([("out", out), ("residual_out", residual_out)])
    refuse_gradients("residual", residual)
    normed, added = FUSED(prepare(x), weight.detach(), residual, eps, weight_bias, fp8_scale, name)
    return _deliver(normed, out), _deliver(added, residual_out)


def any_pattern(
    name: str, pattern: Pattern, given: Sequence[Tensor | None], prefetch: Tensor | None
) -> list[Any]:
    (first, *others), numbers, recipe = take_apart(pattern)
    if any(each is not None for each in given):
        targets = list(zip(pattern.outputs(), given, strict=False))
        for operand, target in targets:
            _check_target(operand.name, target, operand.size, operand.dtype, first.device)
        _require_disjoint([(operand.name, target) for operand, target in targets])
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in others):
        for step, operands in zip(pattern.steps, pattern.operands(), strict=True):
            for operand in operands:
                if operand.by_token and not operand.is_output:
                    refuse_gradients(operand.name, getattr(step, operand.name))
    tensors = [prepare(first), *[each.detach() for each in others]]
    prefetch = None if prefetch is None else prefetch.detach()
    made = ANY_PATTERN(tensors, numbers, recipe, prefetch, name)
    results = [*made] if pattern.keeps_norm else [None, *made]
    for index, target in enumerate(given):
        results[index] = _deliver(results[index], target)
    return results


def prepare(x: Tensor) -> Tensor:
    # Dynamo carries out an import as it traces, so only those who compile pay for Inductor's.
    import fiar.runtime.lowering  # noqa: F401

    refuse_dtensor("x", x)
    refuse_gradients("x", x)
    return x


def _check_target(
    name: str, target: Tensor | None, size: Any, dtype: torch.dtype, device: torch.device
) -> None:
    if target is None:
        return
    if target.dtype != dtype:
        raise UsageError(f"{name} has dtype {target.dtype}; it must be {dtype}")
    if target.shape != size or target.device != device:
        raise UsageError(f"{name} must have the shape and device of the result")
    refuse_gradients(name, target)


def _require_disjoint(targets: list[tuple[str, Tensor | None]]) -> None:
    from fiar.runtime.lowering import overlap_marker

    given = [(name, tensor) for name, tensor in targets if tensor is not None]
    for (first_name, first), (second_name, second) in combinations(given, 2):
        if overlap_marker(first, second).numel():
            raise UsageError(f"{first_name} and {second_name} overlap")


def _deliver(result: Any, target: Tensor | None) -> Any:
    return result if target is None else target.copy_(result)

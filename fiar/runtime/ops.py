"""Defines torch.ops.fiar. A graph can hold only plain values, so it names its AllReduce."""

import ast
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fiar.errors import UsageError
from fiar.patterns.pattern import STEPS, Pattern

_LIBRARY = torch.library.Library("fiar", "DEF")
_by_name: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_serial_numbers = itertools.count()
_literal = functools.cache(ast.literal_eval)


def register(all_reduce: object) -> str:
    """Its name. Names repeat from run to run, so that a compile cache stays valid."""
    name = f"allreduce-{next(_serial_numbers)}"
    _by_name[name] = all_reduce
    return name


def find(name: str) -> Any:
    try:
        return _by_name[name]
    except KeyError:
        raise UsageError(
            f"no AllReduce has the name {name!r}. Keep the object for as long as its graphs run"
        ) from None


def take_apart(pattern: Pattern) -> tuple[list[Tensor], list[float], str]:
    """As an operator takes it: tensors, numbers, and a recipe for the rest. Dynamo traces this."""
    tensors, numbers, words = [], [], [str(pattern.keeps_norm)]
    for step in pattern.steps:
        words.append(f"; {step.name}")
        for field in step.__match_args__:  # type: ignore[attr-defined]
            value = getattr(step, field)
            if isinstance(value, Tensor):
                tensors.append(value)
                words.append(" tensor")
            elif isinstance(value, float):
                numbers.append(value)
                words.append(" number")
            else:
                words.append(f" '{value}'" if isinstance(value, str) else f" {value}")
    return tensors, numbers, "".join(words)


def rebuild(tensors: list[Tensor], numbers: list[float], recipe: str) -> Pattern:
    sources: dict[str, Any] = {"tensor": iter(tensors), "number": iter(numbers)}
    keeps_norm, *texts = recipe.split("; ")
    steps: list[Any] = [
        STEPS[name](
            *(next(sources[field]) if field in sources else _literal(field) for field in fields)
        )
        for name, *fields in map(str.split, texts)
    ]
    return Pattern(*steps)._replace(keeps_norm=_literal(keeps_norm))


def _all_reduce_rmsnorm(
    x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, weight_bias: float, name: str
) -> tuple[Tensor, Tensor]:
    return find(name).all_reduce_rmsnorm(x, weight, residual, eps, weight_bias)


def _any_pattern(
    tensors: list[Tensor], numbers: list[float], recipe: str, prefetch: Tensor | None, name: str
) -> list[Tensor]:
    outputs = find(name)._runner.run(rebuild(tensors, numbers, recipe), (), prefetch)
    return [output for output in outputs if output is not None]


def _fake_any_pattern(
    tensors: list[Tensor], numbers: list[float], recipe: str, *others: Any
) -> list[Tensor]:
    outputs = rebuild(tensors, numbers, recipe).outputs()
    return [output.allocate(tensors[0].device) for output in outputs if not output.is_optional]


def define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _LIBRARY.define(name + schema, tags=(torch.Tag.needs_contiguous_strides,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fiar::{name}", fake, lib=_LIBRARY)
    # Peers wait for every call, so a compiler may neither drop, merge nor swap them.
    torch.library._register_effectful_op(
        f"fiar::{name}", torch.library.EffectType.ORDERED, lib=_LIBRARY
    )
    return getattr(torch.ops.fiar, name).default


ALL_REDUCE = define(
    "all_reduce",
    "(Tensor x, str name) -> Tensor",
    lambda x, name: find(name).all_reduce(x),
    lambda x, name: x.new_empty(x.shape),
)
RMSNORM = define(
    "all_reduce_rmsnorm",
    "(Tensor x, Tensor weight, Tensor? residual, float eps, float weight_bias, str name)"
    " -> (Tensor, Tensor)",
    _all_reduce_rmsnorm,
    lambda x, *others: (x.new_empty(x.shape), x.new_empty(x.shape)),
)
ANY_PATTERN = define(
    "all_reduce_fused",
    "(Tensor[] tensors, float[] numbers, str recipe, Tensor? prefetch, str name) -> Tensor[]",
    _any_pattern,
    _fake_any_pattern,
)

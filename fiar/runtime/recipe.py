"""A pattern as an operator takes it: tensors, numbers, and a line of text for all the rest."""

import ast
import functools
from typing import Any

from torch import Tensor

from fiar.patterns.pattern import Pattern
from fiar.patterns.step import STEPS


def take_apart(pattern: Pattern) -> tuple[list[Tensor], list[float], str]:
    """torch.compile traces this."""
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
            *(next(sources[each]) if each in sources else _literal(each) for each in fields)
        )
        for name, *fields in map(str.split, texts)
    ]
    return Pattern(*steps)._replace(keeps_norm=_literal(keeps_norm))


_literal = functools.cache(ast.literal_eval)

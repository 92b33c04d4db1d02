"""A pattern's arguments, as kernels/operands.h reads them."""

import math
from collections.abc import Iterator
from typing import Any

from fiar.patterns.operand import Operand
from fiar.patterns.pattern import Pattern


def functor_words(pattern: Pattern) -> list[list[Operand | int]]:
    """Step by step, what each field of the functor holds: an operand, or a constant."""
    steps = zip(pattern.steps, pattern.operands(), strict=True)
    return [[*operands, *map(int, step.constants(pattern.shape))] for step, operands in steps]


def operand_rules(pattern: Pattern, first_token: int, vector_bytes: int) -> list[list[Any]]:
    """In the order of a kernel's arguments: the inputs, and then the outputs."""
    words = enumerate(each for step in functor_words(pattern) for each in step)
    operands = [(word, each) for word, each in words if isinstance(each, Operand)]
    leading = len(pattern.shape.leading)
    return [
        [word, *_describe(operand, leading, first_token, vector_bytes)]
        for word, operand in sorted(operands, key=lambda pair: pair[1].is_output)
    ]


def _describe(operand: Operand, leading: int, first_token: int, vector_bytes: int) -> Iterator[Any]:
    if (size := operand.size) is None:
        return
    yield from (operand.is_output, operand.is_optional, operand.works_in_place)
    yield operand.by_token * first_token * math.prod(size[leading:]) * operand.dtype.itemsize
    yield vector_bytes if operand.by_vector else operand.dtype.itemsize
    yield str(operand.dtype).removeprefix("torch.")
    yield list(size)
    yield list(operand.strides or (math.prod(size[axis + 1 :]) for axis in range(len(size))))

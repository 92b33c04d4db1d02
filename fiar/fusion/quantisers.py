"""Recognises an FP8 quantiser that a model writes out in torch: static, or per token."""

import math
from typing import Any

import torch
from torch.fx import Node

from fiar.fusion.nodes import (
    CAST,
    RESHAPES,
    aten,
    has_shape,
    is_call,
    is_one_number,
    is_stored,
    same_last_size,
    value,
)
from fiar.patterns.operand import DTYPES
from fiar.quant import FP8_MAX

_DIV, _MUL, _RECIPROCAL = aten.div.Tensor, aten.mul.Tensor, aten.reciprocal.default
_FLOOR, _CEILING = aten.clamp_min.default, aten.clamp_max.default
STEPS = (
    *(*RESHAPES, CAST, _DIV, _MUL, _RECIPROCAL),
    *(_FLOOR, _CEILING, aten.abs.default, aten.amax.default),
)
_MAX_FLOOR = 1e-4  # of a scale or a row's largest value: it only keeps from dividing by zero


def quantises(normed: Node, values: Node, scales: Node) -> bool:
    """Whether `values` is `normed / scales` in FP8, with a stored scale or each row's own."""
    cast, scale = unchanged(values), unchanged(scales)
    if not is_call(cast, CAST):
        return False
    quotient = unchanged(cast.args[0])
    while is_call(quotient, _FLOOR, _CEILING):
        if quotient.args[1] != (FP8_MAX if quotient.target is _CEILING else -FP8_MAX):
            return False
        quotient = unchanged(quotient.args[0])
    if not is_call(quotient, _DIV, _MUL):
        return False
    rows, factor = quotient.args
    divisor = unchanged(factor)
    if quotient.target is _MUL:
        divisor = is_call(divisor, _RECIPROCAL) and unchanged(divisor.args[0])
    if divisor is not scale or unchanged(rows) is not normed or not same_last_size(rows, normed):
        return False
    if is_stored(scale):
        return value(scale).dtype == torch.float32 and is_one_number(scale)
    return has_shape(factor, (*value(rows).shape[:-1], 1)) and _is_per_token(scale, normed)


def _is_per_token(scale: Any, normed: Node) -> bool:
    scale = _unfloored(scale)
    if not is_call(scale, _DIV, _MUL) or isinstance(number := scale.args[1], Node):
        return False
    largest = _unfloored(scale.args[0])
    return (
        math.isclose(number, FP8_MAX if scale.target is _DIV else 1 / FP8_MAX)
        and is_call(largest, aten.amax.default)
        and same_last_size(rows := largest.args[0], normed)
        and largest.args[1:2] in (([-1],), ([value(rows).ndim - 1],))
        and is_call(magnitudes := unchanged(rows), aten.abs.default)
        and unchanged(magnitudes.args[0]) is normed
    )


def _unfloored(node: Any) -> Any:
    node = unchanged(node)
    is_floored = is_call(node, _FLOOR) and not isinstance(node.args[1], Node)
    return unchanged(node.args[0]) if is_floored and node.args[1] <= _MAX_FLOOR else node


def unchanged(node: Any) -> Any:
    """Back through reshapes, and through casts that only round."""
    while is_call(node, *RESHAPES) or (
        is_call(node, CAST) and {value(node).dtype, value(node.args[0]).dtype} <= {*DTYPES}
    ):
        node = node.args[0]
    return node

"""Recognises RMSNorm, from its squares onwards:

    squares -> mean over the row -> + eps -> root -> rows / root -> gain

with casts anywhere after the root, and the gain before the division or after it.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fiar.fusion.nodes import (
    CAST,
    Unfusable,
    aten,
    before_widening,
    describe,
    has_shape,
    is_call,
    other_operand,
    value,
)
from fiar.patterns.operand import DTYPES

_ADDS = aten.add.Tensor, aten.add.Scalar
_MULTIPLY, _DIVIDE, _POWER = aten.mul.Tensor, aten.div.Tensor, aten.pow.Tensor_Scalar
_MEAN, _TOTAL = aten.mean.dim, aten.sum.dim_IntList


@dataclass(frozen=True)
class Norm:
    result: Node
    weight: Node | None
    weight_bias: float
    eps: float | Node
    nodes: frozenset[Node]  # all that it computes, the result included


class _Chain:
    """Nodes of which each is the only user of the one before."""

    def __init__(self, first: Node) -> None:
        self.nodes = [first]

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    def take(self, *targets: Any, where: Callable[[Node], bool] = lambda node: True) -> bool:
        users = list(self.last.users)
        if fits := len(users) == 1 and is_call(users[0], *targets) and where(users[0]):
            self.nodes += users
        return fits

    def take_with(self, target: Any, number: Any) -> bool:
        def has_number(node: Node) -> bool:
            given = value(node.args[1]) if isinstance(node.args[1], Node) else node.args[1]
            return not isinstance(given, torch.Tensor) and statically_known_true(given == number)

        return self.take(target, where=has_number)

    def stuck(self, expected: str) -> Unfusable:
        if len(self.last.users) != 1:
            return Unfusable("a value inside the norm is used elsewhere", self.last)
        [user] = self.last.users
        return Unfusable(f"the norm has {describe(user)} where fiar's has {expected}", user)


def find_squares(rows: Node) -> Iterator[Node]:
    """The squares of `rows` that are averaged: where a norm of them would start."""
    for user in rows.users:
        is_square = (is_call(user, _POWER) and user.args[1] == 2) or (
            is_call(user, _MULTIPLY) and _are_same(*user.args)
        )
        if is_square and any(reader.target in (_MEAN, _TOTAL) for reader in user.users):
            yield user


def match_norm(rows: Node, squares: Node, dtype: torch.dtype) -> Norm:
    """Raises Unfusable if it is not the norm that fiar computes for a sum of `dtype`."""
    chain = _Chain(squares)
    _take_mean(chain, value(rows).shape)
    eps = _take_eps(chain)
    numerator = _take_division(chain)
    gain, early = None, []
    if not _are_same(numerator, rows):
        is_product = is_call(numerator, _MULTIPLY) and len(numerator.users) == 1
        factors = sorted(numerator.args, key=lambda f: _are_same(f, rows)) if is_product else []
        if not (factors and _are_same(factors[1], rows) and _is_gain(factors[0], rows)):
            raise Unfusable("the norm divides other values than it squares", chain.last)
        gain, early = factors[0], [numerator]
    for node in *chain.nodes[:-1], *early:
        if value(node).dtype == torch.float16:
            raise Unfusable("the norm is computed in float16, where it may overflow", node)
    gain = _take_tail(chain, rows, gain, dtype)
    nodes = {*chain.nodes, *early}
    copies = (user for user in before_widening(rows).users if _are_same(user, rows))
    nodes |= {copy for copy in copies if copy.users.keys() <= nodes}
    return Norm(chain.last, *_split_gain(gain), eps, frozenset(nodes))


def _take_mean(chain: _Chain, shape: torch.Size) -> None:
    if not chain.take(_MEAN, _TOTAL):
        raise chain.stuck("a plain mean")
    if chain.last.args[1:] not in (([-1], True), ([len(shape) - 1], True)):
        raise Unfusable("the norm's mean is not over the last axis, with keepdim", chain.last)
    if chain.last.target is _TOTAL and not chain.take_with(_DIVIDE, shape[-1]):
        raise chain.stuck("a division by the hidden size")


def _take_eps(chain: _Chain) -> float | Node:
    if not chain.take(*_ADDS):
        return 0.0
    eps = other_operand(chain.last, chain.nodes[-2])
    if _is_finite(eps) and eps >= 0:
        return float(eps)
    if is_call(eps, CAST) and value(eps).dtype == torch.float32:  # which the kernel does itself
        eps = eps.args[0]
    if has_shape(eps, ()) and value(eps).device.type == "cpu":
        return eps
    raise Unfusable("the norm's epsilon is negative, or no number on the CPU", chain.last)


def _take_division(chain: _Chain) -> Any:
    """What is divided by the root."""
    is_inverse = chain.take(aten.rsqrt.default) or chain.take_with(_POWER, -0.5)
    if not is_inverse:
        if not (chain.take(aten.sqrt.default) or chain.take_with(_POWER, 0.5)):
            raise chain.stuck("the square root")
        if is_inverse := chain.take(aten.reciprocal.default):
            chain.take_with(_MULTIPLY, 1)  # which is how torch spells 1 / root
    chain.take(CAST, where=_has_known_dtype)
    root = chain.last
    if not chain.take(
        _MULTIPLY if is_inverse else _DIVIDE, where=lambda node: is_inverse or node.args[1] is root
    ):
        raise chain.stuck("the division by the root")
    return other_operand(chain.last, root)


def _take_tail(chain: _Chain, rows: Node, gain: Node | None, dtype: torch.dtype) -> Node | None:
    """Takes the casts, and the gain if there has been none, as far as the last value of `dtype`."""

    def is_precise(node: Node) -> bool:
        return value(node).dtype in (dtype, torch.float32)

    def applies_gain(node: Node) -> bool:
        return is_precise(node) and _is_gain(other_operand(node, chain.last), rows)

    division, product = chain.last, None
    while True:
        last = chain.last
        if gain is None and chain.take(_MULTIPLY, where=applies_gain):
            product, gain = chain.last, other_operand(chain.last, last)
        elif not chain.take(CAST, where=is_precise):
            break
    # What widens a rounded norm again stays in the graph, so that the rounding does.
    while (result := value(chain.last).dtype) != dtype:
        if chain.last is division:
            raise Unfusable(f"the sum is {dtype}, and the norm gives {result}", division)
        if chain.nodes.pop() is product:
            gain = None
    return gain


def _split_gain(gain: Any) -> tuple[Node | None, float]:
    """The weight and its bias. A bias added in 16 bits is rounded, so that sum is the weight."""
    bias = 0.0
    is_biased = is_call(gain, *_ADDS) and value(gain).dtype == torch.float32
    if is_biased and _is_finite(gain.args[1]) and _has_known_dtype(gain.args[0]):
        gain, bias = gain.args
    return before_widening(gain), float(bias)


def _is_gain(node: Any, rows: Node) -> bool:
    return has_shape(node, value(rows).shape[-1:]) and _has_known_dtype(node)


def _has_known_dtype(node: Node) -> bool:
    return value(node).dtype in DTYPES


def _are_same(*nodes: Any) -> bool:
    return before_widening(nodes[0]) is before_widening(nodes[1])


def _is_finite(number: Any) -> bool:
    return isinstance(number, int | float) and math.isfinite(number)

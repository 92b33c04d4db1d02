"""Follows a sum through an add, reshapes and casts to a norm, and judges if one call can do it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch._inductor import config
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fiar.fusion.nodes import (
    CAST,
    RESHAPES,
    WAIT,
    Unfusable,
    aten,
    before_widening,
    describe,
    has_shape,
    is_call,
    is_collective,
    is_mutation,
    other_operand,
    value,
)
from fiar.fusion.norms import Norm, find_squares, match_norm
from fiar.patterns.operand import DTYPES

_MAX_ADDS = 2  # one is fused, and a second is followed only to give the reason


@dataclass(frozen=True)
class Match:
    path: list[Node]  # from the sum to the rows that the norm reads
    residual: Node | None
    new_residual: Node  # the add, or the sum
    norm: Norm
    late_inputs: list[Node]  # what the call needs and the graph computes after the sum


def match_sum(total: Node) -> Match:
    """Raises Unfusable, with what is wrong with the nearest norm if there is any."""
    paths, refusals = list(_paths_from(total)), []
    for path in paths:
        for squares in find_squares(path[-1]):
            try:
                return _match(path, match_norm(path[-1], squares, value(total).dtype))
            except Unfusable as refusal:
                refusals.append(refusal)
    if refusals:
        raise refusals[0]
    passed = {path[-1] for path in paths}
    if not (ends := [user for path in paths for user in path[-1].users if user not in passed]):
        raise Unfusable("nothing uses the sum", total)
    end = min(ends)
    reason = f"the sum reaches {describe(end)}, and no RMSNorm"
    raise Unfusable(reason, end if end.stack_trace else total)


def _paths_from(total: Node) -> Iterator[list[Node]]:
    """The shortest first."""
    paths = deque([[total]])
    while paths:
        yield (path := paths.popleft())
        last = path[-1]
        may_add = sum(is_call(node, aten.add.Tensor) for node in path) < _MAX_ADDS
        for user in last.users:
            if is_call(user, CAST, *RESHAPES) or (may_add and _adds_to(user, last)):
                paths.append([*path, user])


def _adds_to(add: Node, rows: Node) -> bool:
    if not (is_call(add, aten.add.Tensor) and has_shape(add, value(rows).shape)):
        return False
    addend = other_operand(add, rows)
    return isinstance(addend, Node) and isinstance(value(addend), torch.Tensor)


def _match(path: list[Node], norm: Norm) -> Match:
    total = new_residual = path[0]
    residual = None
    for before, node in pairwise(path):
        if is_call(node, aten.add.Tensor):
            if residual is not None:  # to add them first could overflow, or cancel digits
                raise Unfusable("two values are added to the sum, and a call adds one", node)
            residual, new_residual = before_widening(other_operand(node, before)), node
    for node, successor in pairwise(path[: path.index(new_residual) + 1]):
        if others := [user for user in node.users if user is not successor]:
            reason = f"{describe(others[0])} also uses the sum, before the residual is added"
            raise Unfusable(reason, others[0])
    sizes = [size for node in path if is_call(node, *RESHAPES) for size in node.all_input_nodes[1:]]
    late_inputs = _find_late([residual, norm.weight, norm.eps, *sizes], total)
    match = Match(path, residual, new_residual, norm, late_inputs)
    _require_same_precision(match)
    _require_usable_operands(match)
    _require_no_mutation(match)
    return match


def _require_same_precision(match: Match) -> None:
    """The call runs in the sum's dtype, as it does on a rank that did not fuse it."""
    dtype = value(match.path[0]).dtype
    for node in *match.path, *sorted(match.norm.nodes):
        if value(node).dtype not in (dtype, torch.float32):
            raise Unfusable(f"the sum is {dtype}, and goes through {value(node).dtype}", node)
    if match.residual is not None:
        added = value(match.residual).dtype
        if added not in (DTYPES if dtype == torch.float32 else [dtype]):
            raise Unfusable(f"the sum is {dtype}, and the residual {added}", match.new_residual)

    # The model may add 16-bit values in fp32, where the call rounds the result at once.
    onwards = match.path[match.path.index(match.new_residual) :]
    unrounded = list(takewhile(lambda node: value(node).dtype != dtype, onwards))
    if unrounded == onwards and dtype == torch.float16:
        raise Unfusable("the norm reads a float32 add that may overflow float16", onwards[0])
    for user in (user for node in unrounded for user in node.users):
        is_rounding = is_call(user, CAST) and value(user).dtype == dtype
        if not (is_rounding or user in unrounded or user in match.norm.nodes):
            raise Unfusable(f"the sum is {dtype}, and the residual is kept in float32", onwards[0])


def _require_usable_operands(match: Match) -> None:
    total, norm = value(match.path[0]), match.norm
    # A rank that did not fuse the call sends rows of the sum's hidden size.
    if not statically_known_true(value(norm.result).shape[-1] == total.shape[-1]):
        raise Unfusable("the norm's rows are not as wide as the sum's", norm.result)
    for node in match.new_residual, norm.result:
        if not value(node).is_contiguous():  # its users may count on the strides
            raise Unfusable("the residual or the norm is not contiguous", node)
    if match.residual is not None and value(match.residual).device != total.device:
        raise Unfusable("what is added to the sum is on another device", match.new_residual)
    if isinstance(norm.eps, Node) and config.triton.cudagraphs and total.is_cuda:
        # Inductor would move it to the GPU, where the host cannot read it.
        raise Unfusable("epsilon is a tensor, and Inductor records CUDA graphs", norm.result)


def _require_no_mutation(match: Match) -> None:
    """The call reads its inputs where the sum is, which is earlier than the model does."""
    node = match.path[0]
    while node is not match.norm.result:
        node = node.next
        if is_mutation(node):
            raise Unfusable(f"{describe(node)} changes a tensor between the sum and the norm", node)
    # Once nothing reads the old value later, Inductor writes in place, and outputs may then alias.
    operands = filter(None, (match.residual, match.norm.weight))
    storages = [value(operand).untyped_storage() for operand in operands]
    results = {match.norm.result, *match.path, *match.new_residual.users}
    for write in node.graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, source = write.args[:2]
        if source not in results and value(target).untyped_storage() in storages:
            raise Unfusable("the model also writes to the residual or the weight", source)


def _find_late(inputs: list[Any], total: Node) -> list[Node]:
    late: set[Node] = set()
    while inputs:
        node = inputs.pop()
        if not isinstance(node, Node) or node < total or node in late:
            continue
        if node is total:
            raise Unfusable("the residual or the norm's weight depends on the sum", total)
        late.add(node)
        inputs += node.all_input_nodes
    for node in sorted(late):
        if is_collective(node) or (node.is_impure() and node.target is not WAIT):
            reason = f"the residual or the norm's weight waits for {describe(node)}, after the sum"
            raise Unfusable(reason, node)
    return sorted(late)

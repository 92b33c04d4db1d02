"""Finds the GEMMs beside a fused call: to join them to it, or to prefetch the next one's weight."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fiar.fusion.nodes import (
    RESHAPES,
    aten,
    has_shape,
    insert,
    insert_shape,
    is_call,
    is_collective,
    is_mutation,
    is_stored,
    replace,
    value,
)
from fiar.fusion.operators import GROUP_SUM_RMSNORM_LINEAR
from fiar.gemm.kernel import capability_of

# Where each has its two matrices.
_GEMMS: dict[Any, slice] = {
    aten.mm.default: slice(0, 2),
    aten.bmm.default: slice(0, 2),
    aten.addmm.default: slice(1, 3),
    aten._int_mm.default: slice(0, 2),
    aten._scaled_mm.default: slice(0, 2),
}
_VIEWS = *RESHAPES, aten.permute.default, aten.expand.default


class Linear(NamedTuple):
    node: Node
    x: Node
    weight: Node  # [n, k]
    bias: Node | None


def has_gemm(x: torch.Tensor) -> bool:
    """Elsewhere a linear layer is better left to Inductor."""
    return x.is_cuda and x.itemsize == 2 and capability_of(x.device)[0] in (9, 10)


def join_linears(call: Node) -> bool:
    """False, with the graph unchanged, unless a linear layer alone reads the norm of `call`."""
    graph, (x, *norm, _, group_name) = call.graph, call.args
    outputs = {user.args[1]: user for user in call.users}
    assert isinstance(x, Node)
    if not (has_gemm(value(x)) and (after := _linear_after(outputs[0]))):
        return False
    if _mutates_between(call, after[0].node):
        return False
    (linear, unused), before = after, _linear_before(x)
    with graph.inserting_before(call):
        for stored in filter(None, (linear.weight, linear.bias)):
            if stored > call:
                call.prepend(stored)
        first: tuple[Node | None, ...] = x, None, None
        if before and not _mutates_between(before[0].node, call):
            shape = [*insert_shape(x)[:-1], insert_shape(before[0].x)[-1]]
            first = insert(graph, aten.reshape.default, before[0].x, shape), *before[0][2:]
            unused += before[1]
        operands = *first, *norm, linear.weight, linear.bias, group_name
        joined = insert(graph, GROUP_SUM_RMSNORM_LINEAR, *operands)
        product, added = (insert(graph, operator.getitem, joined, index) for index in (0, 1))
        rows = insert(graph, aten.reshape.default, product, [-1, insert_shape(product)[-1]])
    replace(linear.node, rows)
    replace(outputs[1], added)
    for node in sorted({call, outputs[1], *unused}, reverse=True):
        if not node.users:  # Inductor drops a product of which only the size is read
            graph.erase_node(node)
    return True


def _linear_after(normed: Node) -> tuple[Linear, list[Node]] | None:
    """With the nodes from `normed` to it, of which each has one user."""
    path = [normed]
    while len(path[-1].users) == 1:
        path += path[-1].users
        if not is_call(path[-1], *RESHAPES):
            linear = _read_linear(path[-1])
            fits = linear and linear.x is path[-2] and _same_last_size(linear.x, normed)
            return (linear, path) if linear and fits else None
    return None


def _linear_before(x: Any) -> tuple[Linear, list[Node]] | None:
    path = [x]
    while is_call(path[-1], *RESHAPES):
        path.append(path[-1].args[0])
    linear = _read_linear(path[-1])
    readers = [user for node in path for user in node.users if not is_call(user, aten.sym_size.int)]
    is_private = len(readers) == len(path)
    return (linear, path) if linear and is_private and _same_last_size(linear.node, x) else None


def _read_linear(node: Node) -> Linear | None:
    """As `F.linear` is traced, with a weight and a bias that the graph does not compute."""
    if not is_call(node, aten.mm.default, aten.addmm.default):
        return None
    arguments: Any = (None, *node.args)
    bias, x, transposed = arguments[-3:]
    if not (is_call(transposed, aten.permute.default) and list(transposed.args[1]) == [1, 0]):
        return None
    weight = transposed.args[0]
    if not all(is_stored(tensor) for tensor in filter(None, (weight, bias))):
        return None
    fits = bias is None or has_shape(bias, value(weight).shape[:1])
    return Linear(node, x, weight, bias) if fits and value(node).is_contiguous() else None


def _same_last_size(first: Node, second: Node) -> bool:
    return has_shape(first, (*value(first).shape[:-1], value(second).shape[-1]))


def _mutates_between(node: Node, last: Node) -> bool:
    while node is not last:
        if is_mutation(node := node.next):
            return True
    return False


def find_next_weight(normed: Node) -> Node | None:
    """Of the first GEMM that depends on `normed`, if it is stored as a dense input of the graph."""
    dependents, node = {normed}, normed.next
    while node.op != "output" and not is_collective(node):
        if not dependents.isdisjoint(node.all_input_nodes):
            if node.target in _GEMMS:
                matrices = node.args[_GEMMS[node.target]]
                weights = (_stored(matrix) for matrix in matrices if matrix not in dependents)
                return next(weights, None)
            dependents.add(node)
        node = node.next
    return None


def _stored(matrix: Any) -> Node | None:
    while is_call(matrix, *_VIEWS):
        matrix = matrix.args[0]
    return matrix if is_stored(matrix) else None

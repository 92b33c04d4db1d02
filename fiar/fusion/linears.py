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
    is_one_number,
    is_stored,
    replace,
    same_last_size,
    value,
)
from fiar.fusion.operators import GROUP_SUM_RMSNORM_LINEAR, Layer
from fiar.fusion.quantisers import STEPS, quantises, unchanged
from fiar.gemm.kernel import capability_of
from fiar.quant import FP8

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
    layer: Layer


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
        for stored in linear.layer:
            if isinstance(stored, Node) and stored > call:
                call.prepend(stored)
        first = x, *Layer()
        if before and not _mutates_between(before[0].node, call):
            shape = [*insert_shape(x)[:-1], insert_shape(before[0].x)[-1]]
            first = insert(graph, aten.reshape.default, before[0].x, shape), *before[0].layer
            unused += before[1]
        operands = *first, *norm, *linear.layer, value(x).dtype, group_name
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
    """With the nodes from `normed` to it, which nothing else reads."""
    path, readers = [normed], set()
    for node in path:
        path += (user for user in node.users if is_call(user, *STEPS) and user not in path)
        readers |= {user for user in node.users if user not in path}
    if len(readers) != 1 or not (linear := _read_linear(*readers)):
        return None
    if value(linear.node).dtype != value(normed).dtype or not same_last_size(linear.x, normed):
        return None
    if scales := linear.layer.x_scales:
        fits, scales = quantises(normed, linear.x, scales), unchanged(scales)
        layer = linear.layer._replace(x_scales=scales if is_stored(scales) else None)
    else:
        fits, layer = unchanged(linear.x) is normed, linear.layer
    return (linear._replace(layer=layer), [*path, linear.node]) if fits else None


def _linear_before(x: Any) -> tuple[Linear, list[Node]] | None:
    path = [x]
    while is_call(path[-1], *RESHAPES):
        path.append(path[-1].args[0])
    linear = _read_linear(path[-1])
    readers = [user for node in path for user in node.users if not is_call(user, aten.sym_size.int)]
    is_private = len(readers) == len(path)
    return (linear, path) if linear and is_private and same_last_size(linear.node, x) else None


def _read_linear(node: Node) -> Linear | None:
    """As `F.linear` or `torch._scaled_mm` is traced, with a weight that is not computed."""
    given: Any = node.args
    if is_call(node, aten.mm.default, aten.addmm.default):
        bias, x, transposed = given if len(given) == 3 else (None, given[0], given[1])
        layer = Layer(bias=bias)
    elif is_call(node, aten._scaled_mm.default):
        x, transposed, x_scales, weight_scales = given[:4]
        bias, fast_accum = next(iter(given[4:]), None), given[7:] == (True,)
        if not _has_fiars_format(x, transposed, x_scales, weight_scales):
            return None
        layer = Layer(None, bias, x_scales, _stored(weight_scales), fast_accum)
    else:
        return None
    if not (is_call(transposed, aten.permute.default) and list(transposed.args[1]) == [1, 0]):
        return None
    weight = transposed.args[0]
    if not (is_stored(weight) and value(node).is_contiguous()):
        return None
    if bias and not (is_stored(bias) and value(bias).dtype == value(node).dtype):
        return None
    fits = bias is None or has_shape(bias, value(weight).shape[:1])
    return Linear(node, x, layer._replace(weight=weight)) if fits else None


def _has_fiars_format(x: Node, transposed: Node, x_scales: Node, weight_scales: Node) -> bool:
    """e4m3, with one float32 scale each, or one for each token and each channel."""
    shapes = {x_scales: (value(x).shape[0], 1), weight_scales: (1, value(transposed).shape[1])}
    return (
        value(x).dtype == value(transposed).dtype == FP8
        and _stored(weight_scales) is not None
        and all(
            value(scales).dtype == torch.float32
            and (has_shape(scales, shape) or is_one_number(scales))
            for scales, shape in shapes.items()
        )
    )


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

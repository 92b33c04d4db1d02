"""Finds the weight that the GPU will read next, once a norm is done."""

from typing import Any

from torch.fx import Node

from fiar.fusion.nodes import RESHAPES, aten, is_call, is_collective, is_stored

# Where each has its two matrices.
_GEMMS: dict[Any, slice] = {
    aten.mm.default: slice(0, 2),
    aten.bmm.default: slice(0, 2),
    aten.addmm.default: slice(1, 3),
    aten._int_mm.default: slice(0, 2),
    aten._scaled_mm.default: slice(0, 2),
}
_VIEWS = *RESHAPES, aten.permute.default, aten.expand.default


def find_next_weight(normed: Node) -> Node | None:
    """Of the first GEMM that depends on `normed`, if it is stored as a dense input of the graph."""
    dependents, node = {normed}, normed.next
    while node.op != "output" and not is_collective(node):
        if not dependents.isdisjoint(node.all_input_nodes):
            if node.target in _GEMMS:
                matrices = node.args[_GEMMS[node.target]]
                weights = (_stored(each) for each in matrices if each not in dependents)
                return next(weights, None)
            dependents.add(node)
        node = node.next
    return None


def _stored(matrix: Any) -> Node | None:
    while is_call(matrix, *_VIEWS):
        matrix = matrix.args[0]
    return matrix if is_stored(matrix) else None

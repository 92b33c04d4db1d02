"""Reads and adds nodes of a graph of ATen operators."""

import os
import re
from typing import Any

import torch
from torch._higher_order_ops.effects import with_effects
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg

from fiar.patterns.operand import DTYPES

aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default
SUM = torch.ops._c10d_functional.all_reduce.default
WAIT = torch.ops._c10d_functional.wait_tensor.default
RESHAPES = (
    aten.reshape.default,
    aten.view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
_COLLECTIVE_NAMESPACES = "_c10d_functional", "_dtensor", "c10d", "fiar", "symm_mem"
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Unfusable(Exception):
    """Says why, and which line of the model wrote the node that is in the way."""

    def __init__(self, reason: str, node: Node) -> None:
        frames = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
        places = [
            f" ({os.path.basename(path)}:{line})"
            for path, line in frames
            if not path.startswith(_TORCH_FOLDER)
        ]
        super().__init__(reason + "".join(places[-1:]))


def value(node: Node) -> Any:
    """The fake tensor that says what the node computes."""
    return node.meta.get("val")


def describe(node: Node) -> str:
    if node.op == "output":
        return "the graph's output"
    return str(getattr(node.target, "overloadpacket", node.target))


def is_call(node: Any, *targets: Any) -> bool:
    """Keyword arguments, such as an addition's alpha, make it another operation."""
    return isinstance(node, Node) and node.target in targets and not node.kwargs


def is_collective(node: Node) -> bool:
    in_namespace = getattr(node.target, "namespace", None) in _COLLECTIVE_NAMESPACES
    return (in_namespace and node.target is not WAIT) or node.target is with_effects


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_stored(node: Node) -> bool:
    """A dense input of the graph. Inductor may copy any other layout for an operator."""
    is_input = node.op in ("placeholder", "get_attr") and value(node) is not None
    return is_input and value(node).is_contiguous()


def has_shape(node: Any, shape: Any) -> bool:
    tensor = value(node) if isinstance(node, Node) else None
    return isinstance(tensor, torch.Tensor) and statically_known_true(sym_eq(tensor.shape, shape))


def same_last_size(first: Node, second: Node) -> bool:
    return has_shape(first, (*value(first).shape[:-1], value(second).shape[-1]))


def is_one_number(node: Node) -> bool:
    return has_shape(node, [1] * value(node).ndim)


def other_operand(node: Node, operand: Node) -> Any:
    return node.args[1] if node.args[0] is operand else node.args[0]


def before_widening(node: Any) -> Any:
    widens = is_call(node, CAST) and value(node).dtype == torch.float32
    return node.args[0] if widens and value(node.args[0]).dtype in DTYPES else node


def insert(graph: Graph, target: Any, *arguments: Any, **options: Any) -> Node:
    node = graph.call_function(target, arguments, options)
    with V.fake_mode:
        node.meta["val"] = target(*map_arg(arguments, value), **options)
    return node


def replace(old: Node, new: Node) -> None:
    """`new` takes over the fake tensor, by whose storage Inductor knows the views of `old`."""
    new.meta["val"] = value(old)
    old.replace_all_uses_with(new)


def insert_cast(node: Node, dtype: torch.dtype) -> Node:
    return node if value(node).dtype == dtype else insert(node.graph, CAST, node, dtype)


def insert_shape(node: Node) -> list[int | Node]:
    return [
        size if isinstance(size, int) else insert(node.graph, aten.sym_size.int, node, axis)
        for axis, size in enumerate(value(node).shape)
    ]

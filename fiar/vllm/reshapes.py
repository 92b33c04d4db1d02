"""Moves reshapes from between an all-reduce and its norm, where they hide it from vLLM's pass.

Models of the Transformers backend write them: experts, for one, work on a flattened batch.
"""

from typing import Any

import torch
from torch import fx

from fiar.vllm import worker

_RESHAPES = (torch.ops.aten.reshape.default, torch.ops.aten.view.default)


def clear_reshapes(original: Any, canonicalisation: Any, graph: fx.Graph) -> None:
    """Before vLLM joins each residual add with its norm. The graph has no mutations yet."""
    if worker.workspace() and not worker.attachment().config.parallel_config.use_ubatching:
        _move_reshapes(graph)
    original(graph)


def _move_reshapes(graph: fx.Graph) -> None:
    all_reduce = torch.ops.vllm.all_reduce.default
    for node in list(graph.nodes):
        if _keeps_rows(node) and _source(node).target == all_reduce:
            if len(_source(node).users) == 1:
                _swap_with_source(graph, node)
        elif node.target == torch.ops.vllm_ir.rms_norm.default and _keeps_rows(_source(node)):
            added = _source(_source(node))
            summed = any(addend.target == all_reduce for addend in added.all_input_nodes)
            if added.target == torch.ops.aten.add.Tensor and summed:
                _swap_with_source(graph, node)


def _source(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def _keeps_rows(node: fx.Node) -> bool:
    if node.target not in _RESHAPES:
        return False
    before, after = _source(node).meta["val"].shape[-1:], node.meta["val"].shape[-1:]
    return all(isinstance(size, int) for size in (*before, *after)) and before == after


def _swap_with_source(graph: fx.Graph, outer: fx.Node) -> None:
    """outer(inner(x)) becomes inner(outer(x))."""
    inner = _source(outer)
    with graph.inserting_before(outer):
        swapped = _repeat_on(graph, inner, _repeat_on(graph, outer, _source(inner)))
    outer.replace_all_uses_with(swapped)
    graph.erase_node(outer)
    if not inner.users:
        graph.erase_node(inner)


def _repeat_on(graph: fx.Graph, call: fx.Node, x: fx.Node) -> fx.Node:
    function: Any = call.target
    node = graph.call_function(function, (x, *call.args[1:]), call.kwargs)
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda argument: argument.meta["val"])
    with x.meta["val"].fake_mode:
        node.meta["val"] = function(*args, **kwargs)
    return node

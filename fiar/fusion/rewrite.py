"""Replaces a graph's functional all-reduces, with the norms that they feed, by fiar's operators."""

import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from fiar.allreduce import AllReduce
from fiar.eager.redirection import why_unsupported
from fiar.fusion.linears import find_next_weight, join_linears
from fiar.fusion.matches import Match, match_sum
from fiar.fusion.nodes import (
    CAST,
    RESHAPES,
    SUM,
    WAIT,
    Unfusable,
    aten,
    has_shape,
    insert,
    insert_cast,
    insert_shape,
    is_call,
    replace,
    value,
)
from fiar.fusion.operators import GROUP_SUM, GROUP_SUM_RMSNORM, registered_name


@dataclass(frozen=True)
class Report:
    """What became of one graph's all-reduces."""

    fused: int = 0  # into one call with their norm
    lone: int = 0  # moved to fiar, with no norm
    left: tuple[str, ...] = ()  # the reason for each that was not touched
    unfused: tuple[str, ...] = field(default=(), compare=False)  # the reason for each lone one
    prefetched: int = 0  # fused calls that were given the next weight
    linear: int = 0  # fused calls that also run the linear layers beside them

    def __str__(self) -> str:
        parts = [f"{self.fused} all-reduces fused with RMSNorm, {self.lone} alone"]
        if self.linear:
            parts.append(f"{self.linear} joined to linear layers")
        if self.prefetched:
            parts.append(f"{self.prefetched} prefetch a weight")
        for fate, reasons in ("unfused", self.unfused), ("left", sorted(self.left)):
            parts += (f"{count} {fate}: {why}" for why, count in Counter(reasons).items())
        return "; ".join(parts)


def find_sums(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=SUM)


def rewrite(graph: Graph, ar: AllReduce, prefetch: bool) -> Report:
    left = {node: why for node in find_sums(graph) if (why := _why_left(ar, node))}
    ours = sorted(node for node in find_sums(graph) if node not in left)
    # fiar's calls are ordered by their stream, so its results need no wait.
    for wait in sorted(graph.find_nodes(op="call_function", target=WAIT)):
        if (awaited := wait.args[0]) in ours:
            replace(wait, awaited)
            graph.erase_node(wait)
    unfused, calls = [], []
    for total in ours:
        # Each call takes its sum's place, so the collectives keep their order.
        with graph.inserting_before(total):
            try:
                match = match_sum(total)
            except Unfusable as refusal:
                unfused.append(str(refusal))
                replace(total, insert(graph, GROUP_SUM, total.args[0], total.args[2]))
                graph.erase_node(total)
                continue
            next_weight = find_next_weight(match.norm.result) if prefetch else None
            calls.append((_fuse(match, next_weight), next_weight))
    hints = [next_weight for call, next_weight in calls if not join_linears(call)]
    counts = sum(hint is not None for hint in hints), len(calls) - len(hints)
    return Report(len(calls), len(unfused), tuple(left.values()), tuple(unfused), *counts)


def _why_left(ar: AllReduce, total: Node) -> str | None:
    _, operation, group_name = total.args
    if group_name != registered_name(ar.group):
        return "another group"
    return why_unsupported(ar, value(total)) if operation == "sum" else "not a sum"


def _fuse(match: Match, next_weight: Node | None) -> Node:
    total, norm = match.path[0], match.norm
    graph, group_name = total.graph, total.args[2]
    for node in filter(None, (*match.late_inputs, next_weight)):
        if node > total:
            total.prepend(node)
    x, residual, residual_shape = _insert_operands(match)
    weight = norm.weight or _insert_ones(x)
    eps = (0.0, norm.eps) if isinstance(norm.eps, Node) else (norm.eps, None)
    operands = x, weight, residual, *eps, norm.weight_bias, next_weight, group_name
    call = insert(graph, GROUP_SUM_RMSNORM, *operands)

    normed, added = (insert(graph, operator.getitem, call, index) for index in (0, 1))
    replace(norm.result, normed)
    if not has_shape(added, value(match.new_residual).shape):
        added = insert(graph, aten.reshape.default, added, residual_shape)
    replaced = _replace_residual(match.new_residual, added)
    for node in sorted({*match.path, *norm.nodes, *replaced}, reverse=True):
        if not node.users:
            graph.erase_node(node)
    return call


def _insert_operands(match: Match) -> tuple[Node, Node | None, list[int | Node]]:
    """x and the residual, both shaped as the norm reads them; the new residual's shape."""
    total: Any = match.path[0]
    graph, x, residual = total.graph, total.args[0], None
    for node in match.path:
        if is_call(node, *RESHAPES):
            target = aten.reshape.default if node.target is aten.view.default else node.target
            x = insert(graph, target, x, *node.args[1:])
            residual = residual and insert(graph, target, residual, *node.args[1:])
        elif node is match.new_residual:
            shape = insert_shape(x)
            residual = match.residual and insert_cast(match.residual, value(x).dtype)
            if residual and not has_shape(residual, value(x).shape):
                residual = insert(graph, aten.expand.default, residual, shape)
    return x, residual, shape


def _insert_ones(x: Node) -> Node:
    """The gain of a norm that has none."""
    like = {"dtype": value(x).dtype, "device": value(x).device}
    return insert(x.graph, aten.full.default, insert_shape(x)[-1:], 1, **like)


def _replace_residual(old: Node, added: Node) -> list[Node]:
    """Gives the nodes that may now be unused."""
    dtype = value(added).dtype
    if value(old).dtype == dtype:
        replace(old, added)
        return []
    # The model added in fp32. Each cast back is a tensor of its own, so `added` can be only one.
    roundings = [user for user in old.users if is_call(user, CAST) and value(user).dtype == dtype]
    replace(old, widened := insert_cast(added, value(old).dtype))
    for rounding in roundings[:1]:
        replace(rounding, added)
    return [widened, *roundings]

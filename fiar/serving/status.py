"""What an operator sees: the start-up line, the route counts and a worker's health."""

from collections import Counter, defaultdict
from typing import Any

from fiar.allreduce import AllReduce
from fiar.capacity import format_bytes
from fiar.serving.demands import Workload
from fiar.serving.workspace import WorkspaceProxy


def start_up_line(allreduce: AllReduce, deployment: Workload, fuser: str) -> str:
    sizes = ", ".join(map(_describe_size, _hidden_sizes(allreduce, deployment)))
    bound = deployment.fusion_token_bound()
    return (
        f"backend {allreduce.backend}, {allreduce.world_size} ranks, "
        f"allocation {format_bytes(allreduce.allocation_bytes)} a rank; usable tokens: {sizes}; "
        + (f"{fuser} fuses up to {bound} tokens" if bound else "the fusion pass is off")
        + f"; multicast is {'live' if allreduce.multicast else 'off'}"
    )


def _describe_size(size: dict[str, Any]) -> str:
    usable, planned = size["usable_tokens"], size["planned_tokens"]
    text = f"{usable} at width {size['hidden']} ({' and '.join(size['sources'])})"
    return f"{text} of {planned} planned" if usable < planned else text


def stats(workspace: WorkspaceProxy, deployment: Workload) -> dict[str, Any]:
    allreduce = workspace.allreduce
    return {
        "backend": allreduce.backend,
        "allocation_bytes": allreduce.allocation_bytes,
        "buffer_bytes": allreduce.buffer_bytes,
        "chosen_by": allreduce.routing_table.source,
        "routes": allreduce.routing_table.routes(),
        "fusion_tokens": deployment.fusion_token_bound(),
        "widths": _hidden_sizes(allreduce, deployment),
        "calls": _calls(workspace),
        "collectives": stats_by_collective(workspace),
    }


def health(workspace: WorkspaceProxy) -> dict[str, Any]:
    """Totals since the workspace was made. It waits for no call."""
    allreduce, supervisor = workspace.allreduce, workspace.supervisor
    return {
        "rank": allreduce.rank,
        "hosts": supervisor.hosts,
        "backends": {
            name: {"allocation_bytes": backend.allocation_bytes, "multicast": backend.multicast}
            for name, backend in workspace.backends.items()
        },
        "traffic": workspace.traffic.totals(),
        "waited_s": allreduce.waited_s(),
        "timeout_s": allreduce.timeout_s,
        "missed_deadlines": int(supervisor.failure is not None),
    }


def _calls(workspace: WorkspaceProxy) -> list[dict[str, Any]]:
    counts: Counter[tuple[int, str, str, str]] = Counter()
    for kind, count in workspace.traffic.calls_made().items():
        if kind.route:
            counts[kind.hidden, kind.pattern, kind.backend, kind.route] += count
    keys = "hidden", "pattern", "backend", "route", "count"
    return [dict(zip(keys, (*kind, counts[kind]), strict=True)) for kind in sorted(counts)]


def stats_by_collective(workspace: WorkspaceProxy) -> dict[str, dict[str, int]]:
    """By kind, how many ran on fiar's backends and how many on the engine's own kernels."""
    counts: dict[str, dict[str, int]] = defaultdict(lambda: {"taken": 0, "left": 0})
    for kind, count in workspace.traffic.calls_made().items():
        side = "taken" if kind.backend in workspace.backends else "left"
        counts[kind.collective][side] += count
    return dict(sorted(counts.items()))


def _hidden_sizes(allreduce: AllReduce, deployment: Workload) -> list[dict[str, Any]]:
    by_hidden = defaultdict(list)
    for demand in deployment.demands():
        by_hidden[demand.hidden].append(demand)
    return [
        {
            "hidden": hidden,
            "sources": [demand.source for demand in demands],
            "planned_tokens": max(demand.max_tokens for demand in demands),
            "usable_tokens": allreduce.usable_tokens(hidden, demands[0].dtype),
        }
        for hidden, demands in by_hidden.items()
    ]

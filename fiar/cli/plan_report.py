"""The report of `fiar plan`, as its JSON document."""

from types import SimpleNamespace
from typing import Any

from fiar.capacity import Layout, format_bytes
from fiar.cli.output import range_pairs
from fiar.cli.plan_backends import PlannedBackend, PlannedBackends
from fiar.deployment.demands import Caller, Deployment, Workload
from fiar.deployment.gpus import GpuModel
from fiar.deployment.vllm.releases import RELEASES, TESTED_RELEASES, Release
from fiar.deployment.vllm.server import VllmServer, batch_limits
from fiar.deployment.vllm.stock import Hazard
from fiar.deployment.vllm.verdict import judge


def report_of_one_rank(flags: SimpleNamespace, release: Release, gpu: GpuModel) -> dict[str, Any]:
    """Every key, as it is where nothing is all-reduced."""
    requests, tokens = batch_limits(flags, release, gpu)
    return {
        "engine": "vLLM",
        "model": flags.model,
        "draft": None,
        "method": None,
        "num_speculative_tokens": 0,
        "tp": 1,
        "nodes": 1,
        "max_num_seqs": requests,
        "max_num_batched_tokens": tokens,
        "vllm_version": release.name,
        "notes": ["At TP 1 there is no all-reduce to plan, so no config was read."],
        **fiar_section(None, PlannedBackends([], None, [])),
        "fusion_tokens": None,
        "fused_by": None,
        "stock": [],
    }


def build_report(
    server: VllmServer,
    release: Release,
    backends: PlannedBackends,
    stock: VllmServer,
    granularity_bytes: int | None,
) -> dict[str, Any]:
    """`stock` is the server as it would run without fiar."""
    deployment = server.deployment(release)
    notes, drafter = server.notes() + backends.notes, server.speculation.drafter
    if deployment.limits.largest_bytes is None:
        notes.append(
            f"vLLM has no fused all-reduce at TP {server.tp} on this GPU, so no size limit of its "
            f"own. The plan covers inputs up to {format_bytes(deployment.cutoff_bytes())}. "
            "With VLLM_ALLREDUCE_USE_FLASHINFER off, the plugin allocates nothing."
        )
    fusion_tokens, fused_by = (
        _fusion(server, release, deployment) if backends.candidates else (None, None)
    )
    return {
        "engine": "vLLM",
        "model": server.target.model,
        "draft": drafter.model if drafter else None,
        "method": deployment.method,
        "num_speculative_tokens": deployment.num_speculative_tokens,
        "tp": deployment.tp,
        "nodes": server.nodes,
        "max_num_seqs": deployment.max_num_seqs,
        "max_num_batched_tokens": deployment.max_num_batched_tokens,
        "vllm_version": release.name,
        "notes": notes,
        **fiar_section(deployment, backends),
        "fusion_tokens": fusion_tokens,
        "fused_by": fused_by,
        "stock": [
            _stock(stock, RELEASES[name], granularity_bytes or Layout.granularity_bytes)
            for name in sorted({*TESTED_RELEASES, release.name})
        ],
    }


def _fusion(
    server: VllmServer, release: Release, deployment: Deployment
) -> tuple[int | None, str | None]:
    if bound := deployment.fusion_token_bound():
        return bound, "pass"
    tokens = deployment.hand_written_token_bound(deployment.target.hidden)
    if tokens and server.fuses_by_hand(release):
        return min(tokens, deployment.max_num_batched_tokens), "model"
    return None, None


def fiar_section(deployment: Workload | None, backends: PlannedBackends) -> dict[str, Any]:
    candidates = [
        {
            "backend": plan.layout.backend,
            "buffer_bytes": plan.buffer_bytes,
            "allocation_bytes": plan.allocation_bytes,
            "capped": plan.capped,
        }
        for plan in (each.plan for each in backends.candidates)
    ]
    first: dict[str, Any] = {
        "backend": None,
        "buffer_bytes": 0,
        "allocation_bytes": 0,
        "capped": False,
    }
    demands = []
    if deployment and candidates:
        first = candidates[0]
        demands = [_demand(each, backends.candidates[0]) for each in deployment.callers()]
    return {
        "demands": demands,
        **first,
        "max_workspace_bytes": backends.cap_bytes,
        "candidates": candidates,
    }


def _demand(caller: Caller, backend: PlannedBackend) -> dict[str, Any]:
    demand = caller.demand
    reach = min(demand.max_tokens, caller.max_tokens)
    routes = [
        {"tokens": [span[0], span[-1]], "route": route.kind, "reason": route.reason}
        for span, route in backend.router.spans(demand.hidden, demand.dtype, reach)
    ]
    if reach < caller.max_tokens:
        tokens = [reach + 1, caller.max_tokens]
        routes.append(
            {"tokens": tokens, "route": "collective", "reason": "past vLLM's size limits"}
        )
    return {
        "source": demand.source,
        "hidden": demand.hidden,
        "max_tokens": demand.max_tokens,
        "dtype": demand.dtype,
        "decode_tokens": list(caller.decode_tokens),
        "graph_tokens": list(caller.graph_tokens),
        "usable_tokens": backend.plan.capacity.usable_tokens(demand.hidden, demand.dtype),
        "routes": routes,
    }


def _stock(server: VllmServer, release: Release, granularity_bytes: int) -> dict[str, Any]:
    verdict = judge(server, release, granularity_bytes)
    return {
        "vllm_version": release.name,
        "verdict": verdict.summary,
        "compiled": server.is_compiled(release),
        "backend": verdict.backend,
        "buffer_bytes": verdict.buffer_bytes,
        "refusal": verdict.refusal,
        "hazards": [_hazard(each) for each in verdict.hazards],
        "unknown": list(verdict.unknown),
    }


def _hazard(hazard: Hazard) -> dict[str, Any]:
    caller = hazard.caller
    return {
        "effect": hazard.effect,
        "source": caller.source,
        "hidden": caller.hidden,
        "path": hazard.path,
        "tokens": range_pairs(hazard.tokens),
        "graph_tokens": [n for n in caller.graph_tokens if any(n in s for s in hazard.tokens)],
        "when": ", ".join(hazard.conditions) or "always",
        "backend": hazard.backend,
        "created_for": list(hazard.start.made_for),
        "buffer_bytes": hazard.buffer_bytes,
    }

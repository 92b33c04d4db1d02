"""The verdict on one release without fiar: what goes wrong, and what the planner cannot tell."""

from collections.abc import Iterator
from typing import Any

from fiar.capacity import LAYOUTS, element_bytes
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.serving import vllm_releases as releases
from fiar.tools.plan.vllm.server import EAGER_SWITCH, VllmServer
from fiar.tools.plan.vllm.stock import StockVllm

_FALLBACK = "on trtllm, which vLLM takes where a host has no multicast"
_CONDITIONS = {
    "first": "",
    "restart": "on a restart from the compile cache",
    "markov": "if the Markov head is all-reduced, as it is up to 0.26",
    "hand-written": "if a hand-written fused call comes first",
}


def judge(server: VllmServer, granularity_bytes: int) -> dict[str, Any]:
    """An entry of the report's `stock`."""
    backend = "trtllm" if server.backend == "trtllm" else "mnnvl"
    stock = StockVllm(server, backend, granularity_bytes)
    buffer_bytes, allocation_bytes, refusal = None, 0, None
    if starts := stock.starts():
        buffer_bytes = stock.buffer_bytes(starts[0])
        layout = LAYOUTS[backend](server.tp, granularity_bytes)
        allocation_bytes = layout.allocation_bytes(buffer_bytes - buffer_bytes % 32)
        if backend == "trtllm" and server.nodes > 1:
            refusal = f"vLLM refuses trtllm across hosts, and this group spans {server.nodes}"

    hazards = _hazards(server, backend, granularity_bytes)
    if server.backend == "auto" and server.nodes == 1:
        known = {(h["source"], h["path"]) for h in hazards if h["effect"] == "crash"}
        hazards += [
            hazard
            for hazard in _hazards(server, "trtllm", granularity_bytes, _FALLBACK)
            if hazard["effect"] == "crash" and (hazard["source"], hazard["path"]) not in known
        ]
    unknown = list(_unknown(stock))
    # A fault depends on the driver's allocation unit, so it is never certain.
    fatal = {(h["effect"], h["when"]) for h in hazards if h["effect"] in ("crash", "fault")}
    verdict = "may crash" if fatal else "unknown" if unknown else "no crash"
    return {
        "vllm_version": server.release.name,
        "verdict": "crash" if refusal or ("crash", "always") in fatal else verdict,
        "compiled": server.is_compiled,
        "backend": backend,
        "buffer_bytes": buffer_bytes,
        "allocation_bytes": allocation_bytes,
        "refusal": refusal,
        "hazards": hazards,
        "unknown": unknown,
    }


def _hazards(
    server: VllmServer, backend: str, granularity_bytes: int, condition: str = ""
) -> list[dict[str, Any]]:
    """Each once, under the most ordinary start that has it."""
    variants = {"": server}
    if not (server.command.variable(EAGER_SWITCH) or server.release.eager_by_default):
        variants[f"with {EAGER_SWITCH}=1"] = server.with_variables({EAGER_SWITCH: "1"})
    distinct: dict[object, dict[str, Any]] = {}
    for switch, variant in variants.items():
        stock = StockVllm(variant, backend, granularity_bytes)
        for hazard in stock.hazards():
            caller, spans = hazard.caller, hazard.tokens
            conditions = filter(None, [condition, switch, _CONDITIONS[hazard.start.order]])
            entry = {
                "effect": hazard.effect,
                "source": caller.source,
                "hidden": caller.hidden,
                "path": hazard.path,
                "tokens": [[span[0], span[-1]] for span in spans],
                "graph_tokens": [
                    n for n in caller.graph_tokens if any(n in span for span in spans)
                ],
                "when": ", ".join(conditions) or "always",
                "backend": backend,
                "created_for": list(hazard.start.made_for),
                "buffer_bytes": stock.buffer_bytes(hazard.start),
            }
            distinct.setdefault((hazard.effect, caller.source, hazard.path, spans), entry)
    return list(distinct.values())


def _unknown(stock: StockVllm) -> Iterator[str]:
    server, deployment = stock.server, stock.deployment
    yield from server.gaps
    if stock.release.name not in releases.TESTED_RELEASES:
        yield f"the planner is tested against {', '.join(releases.TESTED_RELEASES)} only"
    row_bytes = [caller.hidden * element_bytes(deployment.dtype) for caller in deployment.callers()]
    unmodelled = {
        "a model with all-reduce code of its own": server.is_one_of(releases.OWN_ALL_REDUCE),
        "specialised decoding (--monokernel)": server.is_specialised,
        "fuse_allreduce_rms under VLLM_BATCH_INVARIANT": (
            deployment.batch_invariant and server.compilation.fuses
        ),
    }
    if stock.starts():
        unmodelled |= dict.fromkeys(server.other_traffic(), True) | {
            "micro-batches on one workspace": server.has_microbatches,
            "hosts with no NVLink between them": server.nodes > 1 and not server.gpu.has_fabric,
            f"a row that is no multiple of {VECTOR_BYTES} bytes": any(
                size % VECTOR_BYTES for size in row_bytes
            ),
        }
    if cases := [case for case, holds in unmodelled.items() if holds]:
        yield f"the planner cannot judge {', or '.join(cases)}"

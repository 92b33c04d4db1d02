"""Where vLLM without fiar crashes or loses fusion.

Stock vLLM has one workspace, sized by whichever caller comes first. So each way of starting is
played through to the workspace that it leaves, and every caller is then checked against that.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from fiar.capacity import LAYOUTS, Capacity, MnnvlLayout, element_bytes
from fiar.capacity.buffer import merge_ranges
from fiar.capacity.layouts import VECTOR_BYTES
from fiar.capacity.units import round_down
from fiar.output import range_pairs
from fiar.serving import vllm_releases as releases
from fiar.serving.demands import MARKOV_SOURCE, STANDALONE, Caller, SizeLimits
from fiar.tools.plan.vllm import EAGER_SWITCH, VllmServer

# The capacity error; a misaligned address in the kernel; no fusion; another all-reduce.
Effect = Literal["crash", "fault", "unfused", "bypass"]
CallPath = Literal["fused", "eager", "hand-written"]
Order = Literal["first", "restart", "markov", "hand-written"]
CreatedFor = tuple[int, int]  # tokens, hidden
_FALLBACK = "on trtllm, which vLLM takes where a host has no multicast"
_CONDITIONS = {
    "first": "",
    "restart": "on a restart from the compile cache",
    "markov": "if the Markov head is all-reduced, as it is up to 0.26",
    "hand-written": "if a hand-written fused call comes first",
}


@dataclass(frozen=True)
class Start:
    """One order of callers, and what it leaves behind."""

    order: Order
    made_for: CreatedFor
    eager_tokens: int  # the eager path's limit, which it works out once, for the first caller


@dataclass(frozen=True)
class Hazard:
    effect: Effect
    caller: Caller
    path: CallPath
    tokens: tuple[range, ...]
    start: Start


class StockVllm:
    """One release's all-reduce decisions for one server, on FlashInfer's mnnvl or trtllm."""

    def __init__(self, server: VllmServer, backend: str, granularity_bytes: int) -> None:
        self.server, self.release, self.deployment = server, server.release, server.deployment()
        self.backend, self._granularity_bytes = backend, granularity_bytes
        self._limits = SizeLimits() if self.deployment.batch_invariant else self.deployment.limits
        self._callers = self.deployment.callers()

    def hazards(self) -> Iterator[Hazard]:
        for start in self.starts():
            for caller in self.callers(start.order):
                for effect, path, tokens in self._failures(start, caller):
                    if spans := tuple(merge_ranges(tokens)):
                        yield Hazard(effect, caller, path, spans, start)

    def callers(self, order: Order) -> list[Caller]:
        left_out = None if order == "markov" else MARKOV_SOURCE
        return [caller for caller in self._callers if caller.source != left_out]

    def starts(self) -> list[Start]:
        if self._limits.largest_bytes is None:
            return []
        target, starts = self._callers[0], []
        first = self._replay("first")
        if bound := self._pass_tokens(target):  # the pass is built before anything runs
            made_for = self._grown(bound, self._pass_hidden(target))
            starts.append(Start("first", made_for, first.eager_tokens if first else 0))
            if first and not self.server.switch("VLLM_DISABLE_COMPILE_CACHE"):
                starts.append(replace(first, order="restart"))
        elif first:
            starts.append(first)
        # Later releases replicate the Markov embedding, and check before they launch.
        if not self.release.checks_capacity and (markov := self._replay("markov")):
            starts.append(markov)
        if tokens := self._within(self._limits.helper_bytes, target.hidden):
            made_for = self._grown(tokens, target.hidden)
            starts.append(Start("hand-written", made_for, first.eager_tokens if first else 0))
        return starts

    def buffer_bytes(self, start: Start) -> int:
        tokens, hidden = start.made_for
        layout, dtype = self._layout, self.deployment.dtype
        row_bytes = hidden * element_bytes(dtype)
        if self.backend == "trtllm":  # it takes what it was asked for, and has no slack
            return tokens * row_bytes * layout.world_size
        oneshot_tokens = min(tokens, Capacity(layout, 0).crossover_tokens(hidden, dtype))
        allocation_bytes = layout.allocation_bytes(
            max(
                layout.required_bytes("oneshot", oneshot_tokens, row_bytes),
                layout.required_bytes("twoshot", tokens, row_bytes),
            )
        )
        share_bytes = (allocation_bytes - layout.reserved_bytes) // layout.buffers
        return round_down(share_bytes, self.release.buffer_alignment_bytes)

    def fused_tokens(self, caller: Caller) -> int:
        """The pass fuses whole compile ranges: those that end within its bound."""
        given = [end for end in self.server.sizes("compile_ranges_endpoints") or () if end > 1]
        wanted = map(self._wanted_fused_tokens, self._callers)
        ends = 0, self.deployment.max_num_batched_tokens, *given, *wanted
        return max(end for end in ends if end <= self._pass_tokens(caller))

    @property
    def _layout(self) -> MnnvlLayout:
        return MnnvlLayout(self.deployment.tp, self._granularity_bytes)

    def _within(self, size_bytes: int | None, hidden: int) -> int:
        return self.deployment.tokens_within(size_bytes or 0, hidden)

    def _config_hidden(self, caller: Caller) -> int:
        """Only a standalone drafter is compiled under a config with its own hidden size."""
        has_own = caller.source == "drafter" and self.deployment.method == STANDALONE
        return caller.hidden if has_own else self.deployment.target.hidden

    def _pass_hidden(self, caller: Caller) -> int:
        drafter = self.deployment.active_drafter
        widened = drafter.hidden if drafter and self.release.pass_takes_widest_model else 0
        return max(self._config_hidden(caller), widened)

    def _bound(self, caller: Caller, hidden: int) -> int:
        if caller.source not in ("target", "drafter"):
            return 0
        tokens = self._within(self._limits.fusion_bytes, hidden)
        return min(tokens, self.deployment.max_num_batched_tokens)

    def _pass_tokens(self, caller: Caller) -> int:
        return self._bound(caller, self._pass_hidden(caller))

    def _wanted_fused_tokens(self, caller: Caller) -> int:
        """Where the config ends a compile range for fusion."""
        return self._bound(caller, self._config_hidden(caller))

    def _grown(self, tokens: int, hidden: int) -> CreatedFor:
        """With the eager path on, every request is raised to its tuned limit, if it has one."""
        tuned_bytes = self.server.tuned_eager_bytes
        return max(tokens, self._within(self._limits.eager_bytes and tuned_bytes, hidden)), hidden

    def warm_up_calls(self, order: Order) -> list[tuple[Caller, int]]:
        """Each caller's largest batch, as when vLLM profiles memory; then smaller ones."""
        callers = self.callers(order)
        calls = [(caller, caller.max_tokens) for caller in callers]
        for caller in callers:
            eager_tokens = self._within(self._limits.eager_bytes, caller.hidden)
            tokens = min(max(self.fused_tokens(caller), eager_tokens), caller.max_tokens)
            calls += [(caller, tokens)] if tokens else []
        return calls

    def _replay(self, order: Order) -> Start | None:
        """The start in which no pass is built, so the first call that gets through sizes it."""
        made_for, eager_tokens = None, 0
        for caller, tokens in self.warm_up_calls(order):
            admitted = self._within(self._limits.eager_bytes, caller.hidden)
            if tokens <= self.fused_tokens(caller):
                made_for = made_for or self._grown(self._pass_tokens(caller), caller.hidden)
            elif tokens <= admitted or not self.release.checks_capacity:
                eager_tokens = eager_tokens or admitted
                if tokens <= eager_tokens:
                    made_for = made_for or self._grown(eager_tokens, caller.hidden)
        return Start(order, made_for, eager_tokens) if made_for else None

    def _failures(
        self, start: Start, caller: Caller
    ) -> Iterator[tuple[Effect, CallPath, list[range]]]:
        def up_to(first: int, last: int) -> range:
            return range(first, min(last, caller.max_tokens) + 1)

        fused = self.fused_tokens(caller)
        yield from self._launches(start, caller, "fused", up_to(1, fused))
        yield "unfused", "fused", [up_to(fused + 1, self._wanted_fused_tokens(caller))]

        admitted = self._within(self._limits.eager_bytes, caller.hidden)
        sent = start.eager_tokens
        if self.release.checks_capacity:
            sent = min(sent, admitted)
        yield from self._launches(start, caller, "eager", up_to(fused + 1, sent))
        yield "bypass", "eager", [up_to(max(fused, sent) + 1, admitted)]

        if start.order == "hand-written" and self._limits.fusion_bytes is None:
            tokens = up_to(1, self._within(self._limits.helper_bytes, caller.hidden))
            yield from self._launches(start, caller, "hand-written", tokens)

    def _launches(
        self, start: Start, caller: Caller, path: CallPath, tokens: range
    ) -> Iterator[tuple[Effect, CallPath, list[range]]]:
        buffer_bytes, shape = self.buffer_bytes(start), (caller.hidden, self.deployment.dtype)
        if self.backend == "trtllm":
            tokens_made_for = self._within(buffer_bytes // self.server.tp, caller.hidden)
            admitted = working = [range(1, tokens_made_for + 1)]
        else:
            aligned_bytes = round_down(buffer_bytes, self._layout.buffer_alignment_bytes)
            admitted = Capacity(self._layout, aligned_bytes).auto_tokens(*shape)
            working = Capacity(self._layout, buffer_bytes).auto_tokens(*shape)
        refused = _without(tokens, admitted)
        if path == "fused" or not self.release.checks_capacity:
            yield "crash", path, refused
        else:
            yield "bypass" if path == "eager" else "unfused", path, refused
        yield "fault", path, _without(tokens, [*refused, *working])


def _without(span: range, others: Iterable[range]) -> list[range]:
    pieces, start = [], span.start
    for other in merge_ranges(others):
        pieces.append(range(start, min(other.start, span.stop)))
        start = max(start, other.stop)
    return [*pieces, range(start, span.stop)]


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
                "tokens": range_pairs(spans),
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
            deployment.batch_invariant and server.has_pass("fuse_allreduce_rms")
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

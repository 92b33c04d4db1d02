"""Where vLLM without fiar crashes or loses fusion.

Stock vLLM has one workspace, sized by whichever caller comes first. So each way of starting is
played through to the workspace that it leaves, and every caller is then checked against that.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from fiar.capacity import Capacity, MnnvlLayout, element_bytes
from fiar.capacity.buffer import merge_ranges
from fiar.capacity.units import round_down
from fiar.serving.demands import MARKOV_SOURCE, STANDALONE, Caller, SizeLimits
from fiar.tools.plan.vllm.server import VllmServer

# The capacity error; a misaligned address in the kernel; no fusion; another all-reduce.
Effect = Literal["crash", "fault", "unfused", "bypass"]
CallPath = Literal["fused", "eager", "hand-written"]
Order = Literal["first", "restart", "markov", "hand-written"]
CreatedFor = tuple[int, int]  # tokens, hidden


@dataclass(frozen=True)
class Start:
    """One order of callers, and what it leaves behind."""

    order: Order
    made_for: CreatedFor
    eager_tokens: int  # the eager path's limit, which it works out once, at the first width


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
        return [each for each in self._callers if order == "markov" or each.source != MARKOV_SOURCE]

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
        most = self.deployment.max_num_batched_tokens
        ends = {
            most,
            *(
                end
                for end in self.server.compilation.sizes("compile_ranges_endpoints") or ()
                if end > 1
            ),
        }
        ends |= {self._wanted_fused_tokens(each) for each in self._callers}
        return max(end for end in {0, *ends} if end <= self._pass_tokens(caller))

    @property
    def _layout(self) -> MnnvlLayout:
        return MnnvlLayout(self.deployment.tp, self._granularity_bytes)

    def _within(self, size_bytes: int | None, hidden: int) -> int:
        return self.deployment.tokens_within(size_bytes or 0, hidden)

    def _config_hidden(self, caller: Caller) -> int:
        """Only a standalone drafter is compiled under a config with its own width."""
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
        calls = [(each, each.max_tokens) for each in callers]
        for each in callers:
            eager_tokens = self._within(self._limits.eager_bytes, each.hidden)
            tokens = min(max(self.fused_tokens(each), eager_tokens), each.max_tokens)
            calls += [(each, tokens)] if tokens else []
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
            admitted = working = [
                range(1, self._within(buffer_bytes // self.server.tp, shape[0]) + 1)
            ]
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

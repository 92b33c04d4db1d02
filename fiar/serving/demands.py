"""From a vLLM deployment to its demands and its fusion bound. Both follow from the config alone.

The vLLM plugin fills a `Deployment` from a `VllmConfig`, and `fiar plan` fills one from files and
flags, so the two cannot disagree about the allocation.
"""

from dataclasses import asdict, dataclass
from typing import Protocol

from fiar.attention.padding import Dispatcher
from fiar.capacity import DEFAULT_CUTOFF_BYTES, Demand, element_bytes
from fiar.capacity.units import MIB
from fiar.serving.hidden_sizes import HiddenSizes

# The largest input at which fiar's fused kernel is measured, and still ahead of FlashInfer's.
WIDE_FUSION_BYTES = 32 * MIB
STANDALONE = "draft_model"
MARKOV_SOURCE = "drafter Markov head"
# Methods whose proposer runs no tensor-parallel layers, so it all-reduces nothing.
METHODS_WITHOUT_ALL_REDUCE = frozenset(
    (
        "ngram",
        "ngram_gpu",
        "suffix",
        "medusa",
        "mlp_speculator",
        "extract_hidden_states",
        "custom_class",
    )
)
# The padding role of a drafter's first pass. EAGLE, MTP and unknown methods are "eagle".
_FIRST_PASS_ROLES = {
    STANDALONE: "standalone",
    "dflash": "dflash",
    "dfly": "dflash",
    "dspark": "dspark",
}


class Workload(Protocol):
    """What code that is shared between engines asks of a deployment."""

    @property
    def tp(self) -> int: ...
    @property
    def batch_invariant(self) -> bool: ...
    def callers(self) -> list["Caller"]: ...
    def demands(self) -> list[Demand]: ...
    def cutoff_bytes(self) -> int: ...
    def fusion_token_bound(self) -> int | None: ...


@dataclass(frozen=True)
class SizeLimits:
    """The largest input that each of vLLM's paths sends to FlashInfer. None: the path is off."""

    fusion_bytes: int | None = None  # the fusion pass: PassConfig.flashinfer_max_size(tp)
    helper_bytes: int | None = None  # hand-written fused callers: vLLM's default for that limit
    eager_bytes: int | None = None  # FlashInferAllReduce.max_workspace_size

    @property
    def largest_bytes(self) -> int | None:
        return max(self.fusion_bytes or 0, self.helper_bytes or 0, self.eager_bytes or 0) or None


@dataclass(frozen=True)
class GraphSettings:
    """The arguments of the same names of `padding.Dispatcher`. Sizes default to vLLM's."""

    rules: str = "0.35"
    capability: str = "10.0"
    cudagraph_mode: str = "FULL_AND_PIECEWISE"
    capture_sizes: tuple[int, ...] | None = None
    prefill_token_sizes: tuple[int, ...] | None = None
    decode_request_sizes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Caller:
    """One source of all-reduces. All its token counts are after padding."""

    source: str
    hidden: int
    graph_tokens: tuple[int, ...]  # the counts that CUDA graphs replay
    decode_tokens: tuple[int, ...]  # a decode step of max_num_seqs requests, for each kind of pass
    max_tokens: int  # the most that it ever has, a prefill included
    demand: Demand  # the part of that which vLLM's size limits let through


@dataclass(frozen=True)
class Deployment:
    """A vLLM server, as far as its all-reduces go.

    `dtype` is the target's, which a drafter runs in too. `drafter` is None without speculation,
    and for a drafter that is not tensor-parallel; one in the target's file has the target's sizes.
    """

    tp: int
    dtype: str
    target: HiddenSizes
    limits: SizeLimits
    max_num_seqs: int
    max_num_batched_tokens: int
    drafter: HiddenSizes | None = None
    method: str | None = None
    num_speculative_tokens: int = 0
    graphs: GraphSettings = GraphSettings()
    widens_fusion: bool = False  # no fusion limit was given, so the plugin raises vLLM's default
    batch_invariant: bool = False  # VLLM_BATCH_INVARIANT

    @property
    def active_drafter(self) -> HiddenSizes | None:
        """The drafter, if it all-reduces."""
        idle = not self.num_speculative_tokens or self.method in METHODS_WITHOUT_ALL_REDUCE
        return None if idle else self.drafter

    def tokens_within(self, size_bytes: int, hidden: int) -> int:
        return size_bytes // (hidden * element_bytes(self.dtype))

    def fusion_token_bound(self) -> int | None:
        """The pass's bound for target and drafter alike, or None if the pass takes no token.

        It is at least what stock vLLM fuses for either: a wider drafter never lowers that, and a
        narrower standalone drafter, which vLLM compiles under a config of its own, raises it.
        """
        hidden, drafter = self.target.hidden, self.active_drafter
        if drafter and self.method == STANDALONE:
            hidden = min(hidden, drafter.hidden)
        tokens = self.tokens_within(self.limits.fusion_bytes or 0, hidden)
        if self.limits.fusion_bytes and self.widens_fusion:
            if self.batch_invariant:
                return self.max_num_batched_tokens
            widest = max(self.target.hidden, drafter.hidden if drafter else 0)
            tokens = max(tokens, self.tokens_within(WIDE_FUSION_BYTES, widest))
        if self.batch_invariant and tokens < self.max_num_batched_tokens:
            return None  # a row's bits would depend on which side of the bound its batch falls
        return min(tokens, self.max_num_batched_tokens) or None

    def hand_written_token_bound(self, hidden: int) -> int:
        """The most tokens that a model's own code may fuse at this hidden size."""
        size_bytes = self.limits.helper_bytes or 0
        # Not at a latent size: there Kimi K3 keeps this many rows of zeros in every layer.
        sizes = [model.hidden for model in (self.target, self.active_drafter) if model]
        is_widened = bool(size_bytes) and self.widens_fusion and hidden in sizes
        if self.batch_invariant:  # every batch or none
            return self.max_num_batched_tokens if is_widened else 0
        if is_widened:
            size_bytes = max(size_bytes, WIDE_FUSION_BYTES)
        return self.tokens_within(size_bytes, hidden)

    def cutoff_bytes(self) -> int:
        """The router's cutoff. vLLM sends fiar no larger input."""
        drafter = self.active_drafter
        fused_elements = (self.fusion_token_bound() or 0) * (drafter.hidden if drafter else 0)
        return max(self._limit_bytes, fused_elements * element_bytes(self.dtype))

    def demands(self) -> list[Demand]:
        return [caller.demand for caller in self.callers()]

    def callers(self) -> list[Caller]:
        callers = self._model_callers("target", self.target, ["target"], 0)
        if drafter := self.active_drafter:
            roles = [_FIRST_PASS_ROLES.get(self.method or "", "eagle")]
            if roles[0] in ("eagle", "standalone") and self.num_speculative_tokens > 1:
                roles.append("draft_step")
            bound = self.fusion_token_bound() or 0
            callers += self._model_callers("drafter", drafter, roles, bound)
            if drafter.markov and self.method == "dspark":
                callers.append(self._markov_caller(callers[-1], drafter.markov))
        return callers

    @property
    def _limit_bytes(self) -> int:
        size_bytes = self.limits.largest_bytes or DEFAULT_CUTOFF_BYTES
        return max(size_bytes, WIDE_FUSION_BYTES) if self.widens_fusion else size_bytes

    def _model_callers(
        self, name: str, sizes: HiddenSizes, roles: list[str], fused_tokens: int
    ) -> list[Caller]:
        passes = [self._dispatcher(role) for role in roles]
        graphs = tuple(
            sorted({tokens for dispatcher in passes for tokens in dispatcher.graph_tokens})
        )
        decode = tuple(self._full_decode_tokens(dispatcher) for dispatcher in passes)
        most = max(self.max_num_batched_tokens, *graphs, *decode)

        def caller(source: str, hidden: int, at_least: int = 0) -> Caller:
            tokens = max(min(most, self.tokens_within(self._limit_bytes, hidden)), at_least, 1)
            demand = Demand(hidden, tokens, self.dtype, source)
            return Caller(source, hidden, graphs, decode, most, demand)

        if sizes.has_encoder:  # it can send anything that the eager path admits
            eager_tokens = self.tokens_within(self.limits.eager_bytes or 0, sizes.hidden)
            fused_tokens = max(fused_tokens, eager_tokens)
        return [
            caller(name, sizes.hidden, fused_tokens),
            *(caller(f"{name} {label}", hidden) for label, hidden in sizes.others),
        ]

    def _markov_caller(self, drafter: Caller, hidden: int) -> Caller:
        def requests(counts: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(sorted({-(-count // self.num_speculative_tokens) for count in counts}))

        graphs, decode = requests(drafter.graph_tokens), requests(drafter.decode_tokens)
        most = max(self.max_num_seqs, *graphs, *decode)
        tokens = max(min(most, self.tokens_within(self._limit_bytes, hidden)), 1)
        demand = Demand(hidden, tokens, self.dtype, MARKOV_SOURCE)
        return Caller(demand.source, hidden, graphs, decode, most, demand)

    def _dispatcher(self, role: str) -> Dispatcher:
        return Dispatcher(
            self.max_num_seqs,
            self.num_speculative_tokens,
            role=role,
            max_num_batched_tokens=self.max_num_batched_tokens,
            **asdict(self.graphs),
        )

    def _full_decode_tokens(self, dispatcher: Dispatcher) -> int:
        scheduled = self.max_num_batched_tokens // (self.num_speculative_tokens + 1)
        requests, query_len = max(min(self.max_num_seqs, scheduled), 1), dispatcher.query_len
        return dispatcher.dispatch(requests, requests * query_len, query_len).tokens

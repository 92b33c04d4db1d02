"""From the bytes that an mnnvl call needed, back to the shapes that need exactly those."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

from fiar.capacity import Capacity, MnnvlLayout, Router, Strategy, element_bytes
from fiar.capacity.layouts import VECTOR_BYTES

STRATEGY_WORDS = {"oneshot": "one-shot", "twoshot": "two-shot", None: "either"}
MAX_GUESSED_HIDDEN = 32768
# Only for the order of the list.
_USUAL_HIDDEN = (7168, 8192, 6144, 5120, 4096, 16384, 12288, 3584, 3072, 2880, 2560, 2048, 1024)


@dataclass(frozen=True)
class Candidate:
    """A call that gives the message. `forced`: AUTO would have picked the other strategy."""

    tp: int | None
    hidden: int
    dtype: str
    strategy: Strategy | None
    tokens: range
    forced: bool = False


@dataclass(frozen=True)
class Flags:
    """What the user says. It outranks the log."""

    tp: int | None = None
    hidden_sizes: tuple[int, ...] = ()
    dtype: str | None = None


@dataclass(frozen=True)
class Logged(Flags):
    """What the log says about the run in which an error came."""

    min_tp: int = 1  # from the names of the workers that failed
    created_for: str | None = None  # TOKENSxHIDDEN


@lru_cache(maxsize=64)
def mnnvl_candidates(
    required_bytes: int, world_sizes: tuple[int, ...], hidden_sizes: tuple[int, ...], dtype: str
) -> tuple[Candidate, ...]:
    """The likeliest first. With no `hidden_sizes`, it tries multiples of 64, then all others."""
    layouts = [MnnvlLayout(tp) for tp in world_sizes if tp in MnnvlLayout.world_sizes]
    item_bytes = element_bytes(dtype)
    steps = 64, VECTOR_BYTES // item_bytes
    given = list(dict.fromkeys(hidden_sizes))
    for tried in [given] if given else [range(n, MAX_GUESSED_HIDDEN + 1, n) for n in steps]:
        found = [
            candidate
            for hidden in tried
            if required_bytes and required_bytes % hidden == 0
            for layout in layouts
            if required_bytes % (hidden * item_bytes * layout.world_size) == 0  # either strategy
            for candidate in _solve(layout, required_bytes, hidden, dtype, hidden * item_bytes)
        ]
        if found:
            return tuple(sorted(found, key=_likelihood))
    return ()


@lru_cache(maxsize=4096)
def _crossover_tokens(world_size: int, hidden: int, dtype: str) -> int:
    return Capacity(MnnvlLayout(world_size), 0).crossover_tokens(hidden, dtype)


def _solve(
    layout: MnnvlLayout, needed: int, hidden: int, dtype: str, row_bytes: int
) -> Iterator[Candidate]:
    tp = layout.world_size
    crossover = _crossover_tokens(tp, hidden, dtype)
    tokens = needed // (row_bytes * tp)
    if layout.required_bytes("oneshot", tokens, row_bytes) == needed:
        yield Candidate(tp, hidden, dtype, "oneshot", range(tokens, tokens + 1), tokens > crossover)
    last = needed // (2 * row_bytes)
    if layout.required_bytes("twoshot", last, row_bytes) == needed:
        span = range(last - tp + 1, last + 1)
        yield Candidate(tp, hidden, dtype, "twoshot", span, last <= crossover)


def _likelihood(candidate: Candidate) -> tuple[object, ...]:
    hidden, tp = candidate.hidden, candidate.tp or 0
    usual = _USUAL_HIDDEN.index(hidden) if hidden in _USUAL_HIDDEN else len(_USUAL_HIDDEN)
    return candidate.forced, usual, abs(tp - 8), -hidden


def narrow(required_bytes: int, flags: Flags, logged: Logged) -> tuple[list[Candidate], list[str]]:
    """Flags always hold. What the log says is dropped where it would leave no shape at all."""
    every_tp = list(MnnvlLayout.world_sizes)
    tps: list[tuple[list[int], str]] = [(every_tp, "")]
    if logged.min_tp > 2:
        note = f"The workers' names show at least {logged.min_tp} ranks."
        tps.insert(0, ([tp for tp in every_tp if tp >= logged.min_tp], note))
    if logged.tp:
        tps.insert(0, ([logged.tp], f"The log says TP {logged.tp}."))
    if flags.tp:
        clash = logged.tp not in (None, flags.tp)
        tps = [([flags.tp], f"The log says TP {logged.tp}, not {flags.tp}." if clash else "")]
    hidden_sizes = [(flags.hidden_sizes, "")]
    if logged.hidden_sizes and not flags.hidden_sizes:
        hidden_sizes.insert(0, (logged.hidden_sizes, "The hidden size is from the log."))
    dtypes = (
        [(flags.dtype, "")]
        if flags.dtype
        else [
            (logged.dtype, f"The log says {logged.dtype}.")
            if logged.dtype
            else ("bfloat16", "Assumed bfloat16; float16 gives the same shapes."),
            ("float32", "No 16-bit shape gives these bytes, so float32 was assumed."),
        ]
    )
    for (tp, tp_note), (hidden, hidden_note), (dtype, dtype_note) in product(
        tps, hidden_sizes, dtypes
    ):
        if found := mnnvl_candidates(required_bytes, tuple(tp), tuple(hidden), dtype):
            return list(found), list(filter(None, [tp_note, hidden_note, dtype_note]))
    advice = (
        " A drafter has its own hidden size: try without --hidden." if flags.hidden_sizes else ""
    )
    if flags.tp and flags.tp not in every_tp:
        advice = f" mnnvl takes {MnnvlLayout.world_sizes_text} ranks."
    which = " that the flags allow" if flags != Flags() else ""
    return [], [f"No shape{which} needs exactly {required_bytes} bytes.{advice}"]


def describe_call(call: Candidate, capacity: Capacity, logged: Logged) -> str:
    tokens = _spans([call.tokens])
    text = (
        f"{tokens} token{'s' * (tokens != '1')} of hidden size {call.hidden} on {call.tp} ranks, "
        f"{STRATEGY_WORDS[call.strategy]}"
    )
    auto = capacity.auto_tokens(call.hidden, call.dtype)
    if call.forced and any(call.tokens[-1] in span for span in auto):
        text += ", forced by the caller on a workspace that was sized for AUTO."
    else:
        # A workspace made for n tokens of this hidden size takes all of 1 to n.
        most = auto[0][-1] if auto and auto[0].start == 1 else 0
        text += ", forced by the caller" * call.forced
        text += ", on a workspace made for something narrower"
        if logged.created_for:
            text += f" or shorter: the log shows it created for {logged.created_for}."
        else:
            text += f" (or for at most {most} tokens of this hidden size)." if most else "."
        text += " The first caller fixes its size, and a call gets one of its three buffers."
    return f"{text} At this hidden size AUTO fits {_spans(auto)} tokens."


def describe_route(call: Candidate, capacity: Capacity) -> str:
    route = Router(capacity).route(call.tokens[-1], call.hidden, call.dtype)
    if route.strategy is None:
        return " On this very buffer the call would take the fallback."
    how = f"in {route.chunks} chunks" if route.chunks > 1 else STRATEGY_WORDS[route.strategy]
    return f" On this very buffer the call would go {how}."


def _spans(spans: list[range]) -> str:
    return ", ".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans) or "no"

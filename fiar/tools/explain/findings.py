"""From the numbers in a capacity error back to the call that failed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from fiar.capacity import Capacity, MnnvlLayout, Router, Strategy, element_bytes
from fiar.output import ROUTE_NAMES, format_pairs, range_pairs
from fiar.tools.explain.known_failures import Engine
from fiar.tools.explain.scan import CapacityError, Scan

_GUESSED_HIDDEN_SIZES = range(64, 32768 + 1, 64)
# Only for the order of the list.
_USUAL_HIDDEN = (7168, 8192, 6144, 5120, 4096, 16384, 12288, 3584, 3072, 2880, 2560, 2048, 1024)
_FINDINGS_WITH_EVERY_CANDIDATE = 10
_CANDIDATES_OF_THE_REST = 2
_FIRST_CALLER = "The first caller fixes its size, and a call gets one of its three buffers."


class Flags(NamedTuple):
    """What the user says. It outranks the log."""

    tp: int | None = None
    hidden_sizes: Sequence[int] = ()
    dtype: str | None = None
    engine: Engine | None = None


class Candidate(NamedTuple):
    """A call that gives the message. `forced`: AUTO would have picked the other strategy."""

    tp: int | None
    hidden: int
    dtype: str
    tokens: tuple[int, int]  # the first and the last
    strategy: Strategy | None = None
    forced: bool = False


@dataclass
class _Finding:
    cause: str
    remedy: str
    buffer_bytes: int | None = None
    required_bytes: int | None = None
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what narrowed the candidates, or was assumed


def explain_capacity_errors(scan: Scan, flags: Flags) -> Iterator[dict[str, Any]]:
    """The report's `findings`."""
    errors = sorted(scan.capacity_errors.values(), key=lambda error: error.first.line)
    for index, error in enumerate(errors):
        finding = _work_back(error, scan, flags)
        if error.known.role == "notice":
            finding.cause += " FlashInfer only warned: the caller asked first, and could fall back."
        left_out = len(finding.candidates) - _CANDIDATES_OF_THE_REST
        if index >= _FINDINGS_WITH_EVERY_CANDIDATE and left_out > 0:
            del finding.candidates[_CANDIDATES_OF_THE_REST:]
            finding.notes.append(f"{left_out} less likely shapes are left out.")
        yield {
            "kind": error.known.name,
            "line": error.first.line,
            "count": error.count,
            "workers": sorted(error.workers, key=lambda name: (len(name), name)),
            **vars(finding),
            "candidates": [call._asdict() for call in finding.candidates],
        }


def _work_back(error: CapacityError, scan: Scan, flags: Flags) -> _Finding:
    # One file can hold several runs: a setting's last value counts, or else its first after.
    logged = scan.first_settings | error.settings
    tp = flags.tp or int(logged.get("tp", 0)) or None
    dtype = flags.dtype or logged.get("dtype", "bfloat16")
    finding = _Finding(error.known.cause, error.known.full_remedy(error.first.places, flags.engine))
    if not flags.dtype and error.known.name in ("mnnvl", "trtllm", "vllm_assertion"):
        assumed = "Assumed bfloat16; float16 gives the same shapes."
        finding.notes.append(f"The log says {dtype}." if "dtype" in logged else assumed)

    match error.known.name, [int(text) if text.isdecimal() else text for text in error.fields]:
        case "mnnvl", [int(buffer_bytes), int(required_bytes)]:
            finding.buffer_bytes, finding.required_bytes = buffer_bytes, required_bytes
            finding.candidates = mnnvl_candidates(required_bytes, flags, dtype, scan.hidden_sizes)
            _narrow(finding, flags, logged, scan.hidden_sizes, error.workers)
            if required_bytes <= buffer_bytes:
                finding.cause = "These numbers would fit, so the log is garbled."
            elif len({(call.tp, call.hidden) for call in finding.candidates}) == 1:
                finding.cause = _describe_call(finding.candidates[0], buffer_bytes, logged)
            elif finding.candidates:
                finding.cause += f" {_FIRST_CALLER} --tp and --hidden narrow the list."
        case "trtllm", [int(tokens), int(hidden), int(made_tokens), int(made_hidden)]:
            finding.buffer_bytes = made_tokens * made_hidden * element_bytes(dtype)
            finding.required_bytes = tokens * hidden * element_bytes(dtype)
            finding.candidates = [Candidate(tp, hidden, dtype, (tokens, tokens))]
            finding.cause += (
                f" It was made for {made_tokens}x{made_hidden}, so at hidden size {hidden} it "
                f"takes {made_tokens * made_hidden // max(hidden, 1)} tokens."
            )
        case "vllm_assertion", [int(size_bytes), int(bound), int(hidden), int(item_bytes)]:
            if element_bytes(dtype) != item_bytes:
                dtype, finding.notes = "float32" if item_bytes == 4 else "bfloat16", []
            tokens = size_bytes // max(hidden * item_bytes, 1)
            finding.buffer_bytes, finding.required_bytes = bound * hidden * item_bytes, size_bytes
            finding.candidates = [Candidate(tp, hidden, dtype, (tokens, tokens))]
        case "attention", [str(name), int(size_bytes), _, int(available_bytes)]:
            finding.buffer_bytes, finding.required_bytes = available_bytes, size_bytes
            # The planner keeps partial results in the float workspace, and indices in the other.
            if not name.endswith(("tmp_v", "tmp_s", "partial_o", "partial_lse")):
                finding.remedy = (
                    "This is the planner's index buffer, which the engines have no setting for: "
                    "run smaller batches, or give FlashInfer a larger int_workspace_buffer."
                )
    return finding


def mnnvl_candidates(
    required_bytes: int, flags: Flags, dtype: str, logged_hidden_sizes: set[int]
) -> list[Candidate]:
    """The calls that `flags` allow and that need exactly these bytes, the likeliest first."""
    layouts = [MnnvlLayout(tp) for tp in MnnvlLayout.world_sizes if flags.tp in (None, tp)]
    hidden_sizes = set(flags.hidden_sizes) or {*_GUESSED_HIDDEN_SIZES, *logged_hidden_sizes}
    dividing = [hidden for hidden in hidden_sizes - {0} if required_bytes % hidden == 0]
    calls = []
    for hidden, layout in product(dividing, layouts):
        tp, row_bytes = layout.world_size, hidden * element_bytes(dtype)
        oneshot, twoshot = required_bytes // (row_bytes * tp), required_bytes // (2 * row_bytes)
        spans: dict[Strategy, tuple[int, int]] = {
            "oneshot": (oneshot, oneshot),
            "twoshot": (twoshot - tp + 1, twoshot),
        }
        for strategy, (first, last) in spans.items():
            if last and layout.required_bytes(strategy, last, row_bytes) == required_bytes:
                forced = Capacity(layout, 0).preferred(last, hidden, dtype) != strategy
                calls.append(Candidate(tp, hidden, dtype, (first, last), strategy, forced))
    return sorted(calls, key=_likelihood)


def _likelihood(call: Candidate) -> tuple[object, ...]:
    usual = (*_USUAL_HIDDEN, call.hidden).index(call.hidden)
    return call.forced, usual, abs((call.tp or 0) - 8), -call.hidden


def _narrow(
    finding: _Finding,
    flags: Flags,
    logged: dict[str, str],
    hidden_sizes: set[int],
    workers: set[str],
) -> None:
    """By what the log says, unless that would leave no shape at all."""

    def keep(calls: list[Candidate], note: str) -> None:
        if calls and len(calls) < len(finding.candidates):
            finding.candidates = calls
            finding.notes.append(note)

    tp = int(logged.get("tp", 0))
    ranks = max(map(int, re.findall(r"TP(\d{1,3})", " ".join(workers))), default=0) + 1
    keep([call for call in finding.candidates if call.tp == tp], f"The log says TP {tp}.")
    keep(
        [call for call in finding.candidates if (call.tp or 0) >= ranks],
        f"The workers' names show at least {ranks} ranks.",
    )
    if not flags.hidden_sizes:
        calls = [call for call in finding.candidates if call.hidden in hidden_sizes]
        keep(calls, "The hidden size is from the log.")
    if tp and flags.tp not in (None, tp):
        finding.notes.append(f"The log says TP {tp}, not {flags.tp}.")
    if not finding.candidates:
        finding.notes = [
            f"No shape needs exactly these bytes. mnnvl takes {MnnvlLayout.world_sizes_text} "
            "ranks, and a drafter has its own hidden size: try without --hidden, --tp or --dtype."
        ]


def _describe_call(call: Candidate, buffer_bytes: int, logged: dict[str, str]) -> str:
    assert call.tp and call.strategy
    capacity = Capacity(MnnvlLayout(call.tp), buffer_bytes // 32 * 32)
    auto = capacity.auto_tokens(call.hidden, call.dtype)
    if call.forced and any(call.tokens[-1] in span for span in auto):
        why = "forced by the caller on a workspace that was sized for AUTO."
    else:
        why = f"on a workspace made for something narrower or for fewer tokens. {_FIRST_CALLER}"
    if "rows" in logged:
        why += " The log shows it created for {rows}x{columns}.".format_map(logged)
    route = Router(capacity).route(call.tokens[-1], call.hidden, call.dtype)
    return (
        f"{format_pairs([call.tokens])} tokens of hidden size {call.hidden} on {call.tp} ranks, "
        f"{ROUTE_NAMES[call.strategy]}, {why} At this hidden size AUTO fits "
        f"{format_pairs(range_pairs(auto))} tokens. On this buffer, fiar's route would be "
        f"{ROUTE_NAMES[route.kind]}."
    )

"""From each capacity error in a log to its cause and its remedies."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fiar.capacity import Capacity, MnnvlLayout, element_bytes
from fiar.capacity.units import MIB, round_up
from fiar.tools.explain import mnnvl
from fiar.tools.explain.known_failures import SWITCHES, Engine
from fiar.tools.explain.mnnvl import Candidate, Flags, Logged
from fiar.tools.explain.scan import CapacityError, Scan

_FINDINGS_WITH_EVERY_CANDIDATE = 10
_CANDIDATES_OF_THE_REST = 2
_VLLM_ATTENTION_BYTES = 394 * MIB
_ONLY_A_WARNING = " FlashInfer only warned: the caller asked first, and could fall back."
_PLUGIN = (
    "Start vLLM with FIAR_VLLM=1. The workspace is then planned for every hidden size before the "
    "first call (`fiar plan` shows it), and a call that does not fit takes another route."
)
_FUSION_OFF = """-cc '{"pass_config": {"fuse_allreduce_rms": false}}'"""
_EAGER = (
    "set VLLM_ALLREDUCE_USE_FLASHINFER=0, or run vLLM 0.29 or later, whose eager all-reduce checks "
    "the capacity first."
)
_FUSED = (
    f"switch the fusion pass off with {_FUSION_OFF}, at some cost in speed. If only restarts fail, "
    "VLLM_DISABLE_COMPILE_CACHE=1 is enough."
)


@dataclass(frozen=True)
class Finding:
    error: CapacityError
    title: str
    buffer_bytes: int | None
    required_bytes: int | None
    cause: str
    with_fiar: str  # empty where fiar has nothing to offer
    without_fiar: str
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what narrowed the candidates, or was assumed
    command: str = "fiar plan -- YOUR_VLLM_COMMAND"

    @property
    def remedy(self) -> str:
        if not self.with_fiar:
            return self.without_fiar
        return f"Without fiar: {self.without_fiar} With fiar: {self.with_fiar}"


def explain_capacity_errors(scan: Scan, flags: Flags, engine: Engine | None) -> list[Finding]:
    findings: list[Finding] = []
    for error in sorted(scan.capacity_errors.values(), key=lambda error: error.first.line):
        finding = _EXPLAINERS[error.kind](error, flags, _logged(error, scan))
        left_out = len(finding.candidates) - _CANDIDATES_OF_THE_REST
        if len(findings) >= _FINDINGS_WITH_EVERY_CANDIDATE and left_out > 0:
            del finding.candidates[_CANDIDATES_OF_THE_REST:]
            finding.notes.append(f"{left_out} less likely shapes are left out.")
        findings.append(_for_sglang(finding) if engine == "sglang" else finding)
    return findings


def _logged(error: CapacityError, scan: Scan) -> Logged:
    """One file can hold several runs: a setting's last value counts, or else its first after."""
    settings = scan.first_settings | error.settings
    ranks = re.findall(r"TP(\d{1,3})", " ".join(error.workers))
    return Logged(
        tp=int(settings["tp"]) if "tp" in settings else None,
        hidden_sizes=tuple(sorted(scan.hidden_sizes - {0})),
        dtype=settings.get("dtype"),
        min_tp=max(map(int, ranks), default=0) + 1,
        created_for="{rows}x{columns}".format_map(settings) if "rows" in settings else None,
    )


def _in_stock_vllm(error: CapacityError) -> str:
    places = error.first.places
    if "vllm_eager" in places:
        return f"The traceback shows vLLM's eager all-reduce: {_EAGER}"
    if {"vllm_fused", "vllm_model"} <= places:
        return (
            "The traceback shows a model's hand-written fused call, which has no switch. Run vLLM "
            "0.35, where such calls check the capacity first."
        )
    if "vllm_fused" in places:
        return f"The traceback shows vLLM's fused op, which no release guards: {_FUSED}"
    return f"In vLLM, if the eager all-reduce raised it, {_EAGER} If the fused op did, {_FUSED}"


def _for_sglang(finding: Finding) -> Finding:
    if finding.error.kind == "attention":
        remedy = (
            "In SGLang, raise SGLANG_FLASHINFER_WORKSPACE_SIZE (in bytes), or lower "
            "--max-running-requests or --chunked-prefill-size."
        )
        command = "printenv SGLANG_FLASHINFER_WORKSPACE_SIZE"
    else:
        remedy = f"In SGLang, {SWITCHES['flashinfer']['sglang']}, at some cost in speed."
        if finding.error.is_warning:
            remedy = "SGLang asked first, and makes a larger workspace or goes on without it."
        command = "fiar capacity --help"
    return replace(finding, with_fiar="", without_fiar=remedy, command=command)


def _stated_call(tokens: int, hidden: int, dtype: str, tp: int | None) -> list[Candidate]:
    """These limits are the same under both strategies, so the strategy stays open."""
    return [Candidate(tp, hidden, dtype, None, range(tokens, tokens + 1))]


def _mnnvl(error: CapacityError, flags: Flags, logged: Logged) -> Finding:
    buffer_bytes, required_bytes = map(int, error.fields)
    candidates, notes = mnnvl.narrow(required_bytes, flags, logged)
    with_fiar, without_fiar = _PLUGIN, _in_stock_vllm(error)
    # The list can hold a forced twin of a call, but the cause is told for one shape only.
    shapes = {(call.tp, call.hidden) for call in candidates}
    if required_bytes <= buffer_bytes:
        cause = "These numbers would fit, so FlashInfer did not print them: the log is garbled."
    elif len(shapes) == 1:
        call = candidates[0]
        assert call.tp
        capacity = Capacity(MnnvlLayout(call.tp), buffer_bytes // 32 * 32)
        cause = mnnvl.describe_call(call, capacity, logged)
        with_fiar += mnnvl.describe_route(call, capacity)
        if not error.first.places & {"vllm_eager", "vllm_fused"}:
            without_fiar += (
                " Calling FlashInfer yourself: create the workspace with hidden_dim="
                f"{call.hidden} and max_token_num of at least {call.tokens[-1]}"
                + (", and leave the strategy to AUTO." if call.forced else ".")
            )
    else:
        cause = (
            "The workspace was made for something narrower or for fewer tokens, or the caller "
            "forced a strategy. The first caller fixes its size, and a call gets one of its three "
            "buffers."
        )
        missing = [
            name
            for name, given in (("--tp", flags.tp), ("--hidden", flags.hidden_sizes))
            if not given
        ]
        if candidates and missing:
            notes.append(f"Give {' and '.join(missing)} to narrow the list.")
    return Finding(
        error,
        "FlashInfer's mnnvl workspace is too small for a call",
        buffer_bytes,
        required_bytes,
        cause,
        with_fiar,
        without_fiar,
        candidates,
        notes,
    )


def _trtllm(error: CapacityError, flags: Flags, logged: Logged) -> Finding:
    tokens, hidden, made_tokens, made_hidden = map(int, error.fields)
    known = flags.dtype or logged.dtype
    dtype = known or "bfloat16"
    fitting = made_tokens * made_hidden // max(hidden, 1)
    what = "something narrower" if made_hidden < hidden else "fewer tokens"
    in_vllm = _in_stock_vllm(error)
    if error.is_warning:
        in_vllm = "vLLM goes on with another all-reduce, which only costs speed."
    return Finding(
        error,
        "FlashInfer's trtllm workspace is too small for a call",
        buffer_bytes=made_tokens * made_hidden * element_bytes(dtype),
        required_bytes=tokens * hidden * element_bytes(dtype),
        cause=(
            f"{tokens} tokens of hidden size {hidden}, on a workspace made for {what}: "
            f"{made_tokens}x{made_hidden}. At this hidden size it takes {fitting} tokens."
            + (_ONLY_A_WARNING if error.is_warning else "")
        ),
        with_fiar=_PLUGIN,
        without_fiar=(
            f"{in_vllm} Calling FlashInfer yourself: create the workspace with "
            f"max_token_num * hidden_dim of at least {tokens * hidden}."
        ),
        candidates=_stated_call(tokens, hidden, dtype, flags.tp or logged.tp),
        notes=[] if known else ["Assumed bfloat16 for the byte counts."],
    )


def _trtllm_dtype(error: CapacityError, flags: Flags, logged: Logged) -> Finding:
    is_fp32, dtype = error.fields
    made_for = "float32" if is_fp32 == "true" else "a 16-bit dtype"
    return Finding(
        error,
        "FlashInfer's trtllm workspace does not take a call's dtype",
        buffer_bytes=None,
        required_bytes=None,
        cause=(
            f"A {dtype} call, on a workspace made for {made_for}. It serves either float32 or the "
            "16-bit dtypes, whatever the size." + _ONLY_A_WARNING * error.is_warning
        ),
        with_fiar="Start vLLM with FIAR_VLLM=1. A call of the other dtype takes another route.",
        without_fiar=(
            "Set VLLM_FLASHINFER_ALLREDUCE_BACKEND=mnnvl if the GPUs have multicast, or else "
            "VLLM_ALLREDUCE_USE_FLASHINFER=0. Calling FlashInfer yourself: keep a second workspace."
        ),
    )


def _assertion(error: CapacityError, flags: Flags, logged: Logged) -> Finding:
    size_bytes, bound, hidden, item_bytes = map(int, error.fields)
    tokens = size_bytes // max(hidden * item_bytes, 1)
    known = flags.dtype or logged.dtype
    if known and element_bytes(known) != item_bytes:
        known = None
    dtype = known or ("float32" if item_bytes == 4 else "bfloat16")
    return Finding(
        error,
        "vLLM's fused all-reduce got more tokens than its own bound",
        buffer_bytes=bound * hidden * item_bytes,
        required_bytes=size_bytes,
        cause=(
            f"{tokens} tokens of hidden size {hidden} reached a fused op compiled for at most "
            f"{bound}. That bound is part of the graph, and FlashInfer was never asked: the graph "
            "was compiled for other limits, or its input has more rows than the batch has tokens."
        ),
        with_fiar=(
            "Start vLLM with FIAR_VLLM=1. One bound then sets the compile ranges and the op alike, "
            "and it is part of the compile cache's key."
        ),
        without_fiar=(
            "Start with VLLM_DISABLE_COMPILE_CACHE=1, in case the graph is stale. Otherwise switch "
            f"the fusion pass off with {_FUSION_OFF}."
        ),
        candidates=_stated_call(tokens, hidden, dtype, flags.tp or logged.tp),
        notes=[] if known or item_bytes == 4 else ["Assumed bfloat16; it may be float16."],
    )


def _attention(error: CapacityError, flags: Flags, logged: Logged) -> Finding:
    name, size, _, available = error.fields
    missing_bytes = max(int(size) - int(available), 0)
    suggested = round_up(_VLLM_ATTENTION_BYTES + 2 * missing_bytes, MIB)
    # The planner keeps partial results in the float workspace, and indices in the other one.
    if name.endswith(("tmp_v", "tmp_s", "partial_o", "partial_lse")):
        remedy = (
            "In vLLM, raise VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE from its default of "
            f"{_VLLM_ATTENTION_BYTES}, to {suggested} for a start, or lower --max-num-seqs or "
            "--max-num-batched-tokens. Calling FlashInfer yourself: give the wrapper a larger "
            "float_workspace_buffer."
        )
    else:
        remedy = (
            "This is the planner's index buffer, which vLLM has no setting for: lower "
            "--max-num-seqs or --max-num-batched-tokens. Calling FlashInfer yourself: pass a "
            "larger int_workspace_buffer to reset_workspace_buffer."
        )
    return Finding(
        error,
        "FlashInfer's attention workspace overflowed. This is not the all-reduce",
        buffer_bytes=int(available),
        required_bytes=int(size),
        cause=(
            f"Planning attention needed {size} bytes for {name}, and {available} were left in its "
            "workspace. No all-reduce setting bears on it."
        ),
        with_fiar="The same: fiar's vLLM plugin leaves attention's workspace alone.",
        without_fiar=remedy,
        command="printenv VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE",
    )


_EXPLAINERS: dict[str, Callable[[CapacityError, Flags, Logged], Finding]] = {
    "mnnvl": _mnnvl,
    "trtllm": _trtllm,
    "trtllm_dtype": _trtllm_dtype,
    "vllm_assertion": _assertion,
    "attention": _attention,
}

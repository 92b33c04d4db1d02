"""Tells a log's root cause from the failures that follow from it."""

from dataclasses import dataclass, replace

from fiar.tools.explain.findings import Finding, explain_capacity_errors
from fiar.tools.explain.known_failures import SWITCHES, SYNTAX, Engine, KnownFailure
from fiar.tools.explain.log import Log
from fiar.tools.explain.mnnvl import Flags
from fiar.tools.explain.scan import MAX_CAPACITY_ERRORS, Failure, Quote, Scan


@dataclass(frozen=True)
class Cause:
    known: KnownFailure
    evidence: list[Quote]  # the first is where it first showed
    remedy: str
    survived: bool  # the server came up afterwards
    effects: list[Failure]

    @property
    def rank(self) -> int | None:
        origins = [quote.origin for quote in self.evidence]
        ranks = [origin.rank for origin in origins] + [origin.gpu for origin in origins]
        return next((rank for rank in ranks if rank is not None), None)

    @property
    def host(self) -> str | None:
        own = (quote.origin for quote in self.evidence if quote.origin.rank in (None, self.rank))
        return next((origin.host for origin in own if origin.host), None)


@dataclass(frozen=True)
class Diagnosis:
    causes: list[Cause]  # the root cause first
    findings: list[Finding]  # the capacity errors, in full
    engine: Engine | None
    lines: int
    notes: list[str]


def diagnose(log: Log, flags: Flags, engine: Engine | None = None) -> Diagnosis:
    """Reads `log`. `flags` and `engine` are what the user says, which outranks the log."""
    scan = Scan(log)
    engine = engine or scan.engine
    findings = explain_capacity_errors(scan, flags, engine)
    causes = _find_causes(scan, findings, engine)
    notes = []
    if log.damage:
        notes.append(f"Only the first {log.lines} lines could be read: {log.damage}.")
    if count := scan.uncounted_errors:
        notes.append(f"{count} messages past the first {MAX_CAPACITY_ERRORS} kinds are left out.")
    if SYNTAX["mnnvl"] in scan.patterns and all(found.error.kind != "mnnvl" for found in findings):
        notes.append(
            "The log has the words of FlashInfer's mnnvl error, but not its two byte counts: the "
            "line may be cut short."
        )
    return Diagnosis(causes, findings, engine, log.lines, notes + _loose_ends(scan, causes))


def _find_causes(scan: Scan, findings: list[Finding], engine: Engine | None) -> list[Cause]:
    """What came before the server was last up explains nothing after it."""
    failures = [*scan.failures.values(), *_capacity_failures(findings)]
    failures.sort(key=lambda failure: failure.first.line)
    if all(found.first.time_s or found.known.role in ("echo", "hint") for found in failures):
        failures.sort(key=lambda failure: failure.first.time_s or float("inf"))
    causes = []
    for survived in False, True:
        run = [failure for failure in failures if scan.was_survived(failure) == survived]
        roots = _roots(run)
        if not survived:
            roots += _reasons_for_a_hang(scan, run, roots)
            roots = roots or _having(run, "notice")[:1]
        effects = [
            failure
            for failure in run
            if failure not in roots and failure.known.role not in ("notice", "hint")
        ]
        for kind in dict.fromkeys(root.known.kind for root in roots):
            alike = [root for root in roots if root.known.kind == kind]
            clearest = min(alike, key=lambda root: root.known.is_vague)
            evidence = [root.first for root in alike]
            remedy = _remedy(clearest, engine)
            causes.append(Cause(clearest.known, evidence, remedy, survived, effects))
            effects = []
    return causes


def _having(failures: list[Failure], *roles: str) -> list[Failure]:
    return [failure for failure in failures if failure.known.role in roles]


def _roots(run: list[Failure]) -> list[Failure]:
    hardware = _having(run, "hardware")
    own = [found for found in _having(run, "cause", "warning") if found.known.kind != "timeout"]
    raised = [found for found in own if not found.only_warned]
    warned = [
        found for found in own if found.only_warned and (found.known.outlasts_start or not raised)
    ]
    # A suspect that comes after another cause is taken for its effect.
    ahead = [found for found in run if found in raised + warned or found.known.role == "suspect"]
    suspect = [] if hardware else _having(ahead[:1], "suspect")
    last_resort = _having(run, "symptom") or _having(run, "warning")
    return hardware + suspect + raised + warned or last_resort[:1]


def _reasons_for_a_hang(scan: Scan, run: list[Failure], roots: list[Failure]) -> list[Failure]:
    """A hang shows as a timeout, or as a log that stops in a step of start-up with no error."""
    timed_out = roots and roots[0].known.kind == "timeout"
    just_stops = scan.step and not (roots or scan.unknown or _having(run, "echo"))
    if not (timed_out or just_stops):
        return []
    return [*filter(None, [scan.step]), *_having(run, "hint")]


def _capacity_failures(findings: list[Finding]) -> list[Failure]:
    """One for each kind of message, however many sets of numbers it came with."""
    failures: dict[tuple[str, bool], Failure] = {}
    for finding in findings:
        error = finding.error
        known = KnownFailure(
            error.kind,
            role="notice" if error.is_warning else "cause",
            kind="capacity",
            cause=f"{finding.title}.",
            remedy=finding.remedy,
            command=finding.command,
        )
        first = Failure(known, replace(error.first, text=finding.title), 0, error.is_warning)
        failure = failures.setdefault((error.kind, error.is_warning), first)
        failure.last_line = max(failure.last_line, error.last_line)
    return list(failures.values())


def _remedy(failure: Failure, engine: Engine | None) -> str:
    """With the settings of the log's engine, or of both if the log does not show which it is."""
    known, sentences = failure.known, [failure.known.remedy]
    shown = next((place for place in SWITCHES if place in failure.first.places), None)
    purpose = known.switch_off or (shown and "To do without the all-reduce that failed")
    switches = SWITCHES[shown or "flashinfer"]
    for name, own in ("vLLM", known.vllm), ("SGLang", known.sglang):
        if engine not in (None, name.lower()):
            continue
        if own:
            sentences.append(f"In {name}, {own}")
        if purpose:
            sentences.append(f"{purpose} in {name}, {switches[name.lower()]}.")
    return " ".join(sentences)


def _loose_ends(scan: Scan, causes: list[Cause]) -> list[str]:
    notes = [
        f"The server went on after the warning at line {warning.first.line}: {warning.first.text}"
        for warning in scan.overcome.values()
    ]
    root = next((cause for cause in causes if not cause.survived), None)
    echoes = _having(list(scan.failures.values()), "echo")
    if (unknown := scan.unknown) and not root:
        notes.append(f"Line {unknown.line} has an error of another kind: {unknown.text}")
    elif unknown and root and root.known.role in ("symptom", "warning"):
        if unknown.line < root.evidence[0].line:
            notes.append(
                f"An error of another kind came first, at line {unknown.line}, and may be the real "
                f"cause: {unknown.text}"
            )
    elif echoes and not causes:
        notes.append(
            f"Line {echoes[0].first.line} shows a failure but not its cause, which may be in "
            f"another rank's log, or need NCCL_DEBUG=WARN: {echoes[0].first.text}"
        )
    if (step := scan.step) and all(cause.known is not step.known for cause in causes):
        notes.append(
            f"The step of start-up at line {step.first.line} never ended: {step.first.text}"
        )
    return notes

"""Tells a log's root cause from the failures that follow from it."""

from collections.abc import Iterator
from typing import Any

from fiar.tools.explain.findings import Flags, explain_capacity_errors
from fiar.tools.explain.known_failures import SYNTAX, Engine
from fiar.tools.explain.log import Log
from fiar.tools.explain.scan import MAX_CAPACITY_ERRORS, Failure, Scan


def diagnose(log: Log, flags: Flags) -> dict[str, Any]:
    """Reads `log`, and returns the report that docs/explain.md describes."""
    scan = Scan(log)
    flags = flags._replace(engine=flags.engine or scan.engine)
    findings = list(explain_capacity_errors(scan, flags))
    groups = list(_find_causes(scan))
    notes = []
    if log.damage:
        notes.append(f"Only the first {log.lines} lines could be read: {log.damage}.")
    if count := scan.uncounted_errors:
        notes.append(f"{count} messages past the first {MAX_CAPACITY_ERRORS} kinds are left out.")
    if SYNTAX["mnnvl"] in scan.patterns and all(found["kind"] != "mnnvl" for found in findings):
        notes.append("FlashInfer's mnnvl error lacks its byte counts: the line may be cut short.")
    return {
        "causes": [_describe(scan, alike, effects, flags.engine) for alike, effects in groups],
        "findings": findings,
        "engine": flags.engine,
        "lines": log.lines,
        "notes": [*notes, *_loose_ends(scan, [root for alike, _ in groups for root in alike])],
    }


def _find_causes(scan: Scan) -> Iterator[tuple[list[Failure], list[Failure]]]:
    """The failures of each kind of cause, with their effects. The root cause is first.

    What came before the server was last up explains nothing after it.
    """
    failures = sorted(scan.failures.values(), key=lambda failure: failure.first.line)
    if all(found.first.time_s or found.known.role in ("echo", "hint") for found in failures):
        failures.sort(key=lambda failure: failure.first.time_s or float("inf"))
    for survived in False, True:
        run = [failure for failure in failures if scan.was_survived(failure) == survived]
        roots = _roots(run)
        if not survived:
            roots += _reasons_for_a_hang(scan, run, roots)
            roots = roots or _having(run, "notice")[:1]
        effects = [found for found in run if found not in roots + _having(run, "notice", "hint")]
        for kind in dict.fromkeys(root.known.kind for root in roots):
            yield [root for root in roots if root.known.kind == kind], effects
            effects = []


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


def _describe(
    scan: Scan, alike: list[Failure], effects: list[Failure], engine: Engine | None
) -> dict[str, Any]:
    clearest = min(alike, key=lambda failure: failure.known.is_vague)
    known, origins = clearest.known, [failure.first.origin for failure in alike]
    ranks = [origin.rank for origin in origins] + [origin.gpu for origin in origins]
    rank = next((rank for rank in ranks if rank is not None), None)
    hosts = (origin.host for origin in origins if origin.rank in (None, rank))
    return {
        "kind": known.kind,
        "name": known.name,
        "confidence": known.confidence,
        "rank": rank,
        "host": next(filter(None, hosts), None),
        "line": alike[0].first.line,
        "cause": known.cause,
        "remedy": known.full_remedy(clearest.first.places, engine),
        "command": known.command,
        "survived": scan.was_survived(clearest),
        "evidence": [_quoted(failure) for failure in alike],
        "effects": [
            {"kind": effect.known.kind, "ranks": sorted(effect.ranks), **_quoted(effect)}
            for effect in effects
        ],
    }


def _quoted(failure: Failure) -> dict[str, Any]:
    return {"line": failure.first.line, "text": failure.first.text}


def _loose_ends(scan: Scan, causes: list[Failure]) -> Iterator[str]:
    for first in (warning.first for warning in scan.overcome.values()):
        yield f"The server went on after the warning at line {first.line}: {first.text}"
    root = next((cause for cause in causes if not scan.was_survived(cause)), None)
    echoes = _having(list(scan.failures.values()), "echo")
    if (unknown := scan.unknown) and not root:
        yield f"Line {unknown.line} has an error of another kind: {unknown.text}"
    elif unknown and root and root.known.role in ("symptom", "warning"):
        if unknown.line < root.first.line:
            yield (
                f"An error of another kind came first, at line {unknown.line}, and may be the real "
                f"cause: {unknown.text}"
            )
    elif echoes and not causes:
        yield (
            f"Line {echoes[0].first.line} shows a failure but not its cause, which may be in "
            f"another rank's log, or need NCCL_DEBUG=WARN: {echoes[0].first.text}"
        )
    if (step := scan.step) and step not in causes:
        yield f"The step of start-up at line {step.first.line} never ended: {step.first.text}"

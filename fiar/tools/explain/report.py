"""What `fiar explain` prints, for people and as JSON."""

from typing import Any

import click

from fiar.errors import name_ranks
from fiar.tools.explain.causes import Cause, Diagnosis
from fiar.tools.explain.findings import Finding
from fiar.tools.explain.mnnvl import STRATEGY_WORDS
from fiar.tools.output import format_pairs, paragraph, print_table

_FINDINGS_LISTED = 50
_FINDINGS_IN_FULL = 5
_CANDIDATES_SHOWN = 12


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "causes": list(map(_cause_json, diagnosis.causes)),
        "findings": list(map(_finding_json, diagnosis.findings)),
        "engine": diagnosis.engine,
        "lines": diagnosis.lines,
        "notes": diagnosis.notes,
    }


def _cause_json(cause: Cause) -> dict[str, Any]:
    return {
        "kind": cause.known.kind,
        "name": cause.known.name,
        "confidence": cause.known.confidence,
        "rank": cause.rank,
        "host": cause.host,
        "line": cause.evidence[0].line,
        "cause": cause.known.cause,
        "remedy": cause.remedy,
        "command": cause.known.command,
        "survived": cause.survived,
        "evidence": [{"line": each.line, "text": each.text} for each in cause.evidence],
        "effects": [
            {
                "kind": each.known.kind,
                "line": each.first.line,
                "ranks": sorted(each.ranks),
                "text": each.first.text,
            }
            for each in cause.effects
        ],
    }


def _finding_json(finding: Finding) -> dict[str, Any]:
    error = finding.error
    return {
        "kind": error.kind,
        "line": error.first.line,
        "count": error.count,
        "workers": sorted(error.workers, key=lambda name: (len(name), name)),
        "buffer_bytes": finding.buffer_bytes,
        "required_bytes": finding.required_bytes,
        "candidates": [
            vars(each) | {"tokens": [each.tokens[0], each.tokens[-1]]}
            for each in finding.candidates
        ],
        "cause": finding.cause,
        "remedy": finding.remedy,
        "notes": finding.notes,
    }


def print_for_people(diagnosis: Diagnosis, name: str) -> None:
    log = f"{name} ({_counted(diagnosis.lines, 'line')})"
    detailed = {each.error.kind for each in diagnosis.findings}
    others = [each for each in diagnosis.causes if each.known.name not in detailed]
    if count := len(diagnosis.findings) + len(others):
        paragraph(f"{_counted(count, 'error')} found in {log}.")
    else:
        paragraph(f"No capacity error found in {log}, and no other failure that fiar knows.")
    for note in diagnosis.notes:
        paragraph(note, "Note: ", "  ")
    for index, cause in enumerate(diagnosis.causes):
        _print_cause(cause, "Also" if index else "Root cause", in_full=cause in others)
    _print_findings(diagnosis.findings)


def _print_cause(cause: Cause, heading: str, in_full: bool) -> None:
    known = cause.known
    where = f"line {cause.evidence[0].line}"
    where += f", rank {cause.rank}" * (cause.rank is not None)
    where += f", host {cause.host}" * (cause.host is not None)
    click.echo()
    paragraph(
        f"{heading}: {known.kind} ({known.confidence}), first at {where}."
        + " The server came up afterwards." * cause.survived
    )
    if in_full:
        for quote in cause.evidence:
            paragraph(quote.text, f"  {quote.line}: ", "    ")
        paragraph(known.cause, "Why: ", "  ")
        paragraph(cause.remedy, "Remedy: ", "  ")
    paragraph(known.command, "Run next: ", "  ")
    if cause.effects:
        click.echo("Following from it:")
    for effect in cause.effects:
        ranks = f" on {name_ranks(effect.ranks)}" if effect.ranks else ""
        text = f"{effect.known.kind}{ranks}: {effect.first.text}"
        paragraph(text, f"  {effect.first.line}: ", "    ")


def _print_findings(findings: list[Finding]) -> None:
    # A flood of one kind must not push another kind out of sight.
    shown: list[str] = []
    rest = []
    for finding in findings:
        if len(shown) < _FINDINGS_IN_FULL or finding.error.kind not in shown:
            shown.append(finding.error.kind)
            _print_finding(finding)
        else:
            rest.append(finding)
    if rest:
        click.echo("\nMore of the same kinds (--json has more on each)\n")
        keys = ("line", "kind", "count", "buffer_bytes", "required_bytes")
        listed = map(_finding_json, rest[:_FINDINGS_LISTED])
        rows = [[each[key] or "-" for key in keys] for each in listed]
        print_table([key.replace("_", " ") for key in keys], rows)
    if len(rest) > _FINDINGS_LISTED:
        click.echo(f"and {len(rest) - _FINDINGS_LISTED} more")


def _print_finding(finding: Finding) -> None:
    error = finding.error
    workers = f" from {_counted(len(error.workers), 'worker')}" if error.workers else ""
    click.echo()
    paragraph(
        f"Line {error.first.line}: {finding.title} ({_counted(error.count, 'time')}{workers})."
    )
    if finding.required_bytes is not None:
        click.echo(
            f"The call needed {finding.required_bytes} bytes, and had {finding.buffer_bytes}."
        )
    if finding.candidates:
        click.echo()
        print_table(
            ["tp", "hidden", "dtype", "strategy", "tokens"],
            [
                [
                    each.tp or "-",
                    each.hidden,
                    each.dtype,
                    STRATEGY_WORDS[each.strategy] + (", if forced" if each.forced else ""),
                    format_pairs([[each.tokens[0], each.tokens[-1]]]),
                ]
                for each in finding.candidates[:_CANDIDATES_SHOWN]
            ],
        )
    if (more := len(finding.candidates) - _CANDIDATES_SHOWN) > 0:
        click.echo(f"and {more} less likely, which --json lists")
    click.echo()
    for label, text in (
        ("Note: ", " ".join(finding.notes)),
        ("Cause: ", finding.cause),
        ("Without fiar: " if finding.with_fiar else "Remedy: ", finding.without_fiar),
        ("With fiar: ", finding.with_fiar),
    ):
        if text:
            paragraph(text, label, "  ")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

"""`fiar explain`: why a server failed, from its log, and what to do about it."""

import os
from typing import Any

import click

from fiar.errors import UsageError, name_ranks
from fiar.output import ROUTE_NAMES, counted, format_pairs, paragraph, print_json, print_table
from fiar.serving.config_files import load_config
from fiar.serving.hidden_sizes import read_hidden_sizes
from fiar.tools.explain.causes import diagnose
from fiar.tools.explain.findings import Flags
from fiar.tools.explain.known_failures import Engine
from fiar.tools.explain.log import Log
from fiar.tools.options import COUNT, DTYPE, json_option

_FINDINGS_SHOWN = 5
_CANDIDATES_SHOWN = 12


@click.command(
    "explain",
    epilog="\b\nExamples:\n"
    "  fiar explain server.log --tp 8 --hidden 7168\n"
    "  kubectl logs vllm-0 --previous | fiar explain - --model ./target --model ./drafter",
)
@click.argument("log")
@click.option("--tp", "-tp", "--tensor-parallel-size", "tp", type=COUNT, help="World size.")
@click.option("--hidden", type=COUNT, multiple=True, help="A hidden size. May be repeated.")
@click.option("--model", metavar="MODEL", multiple=True, help="Take hidden sizes from its config.")
@click.option("--dtype", type=DTYPE, help="bf16, fp16 or fp32.  [default: the log's, or bf16]")
@click.option(
    "--engine",
    type=click.Choice(["vllm", "sglang"], case_sensitive=False),
    help="Whose settings the remedies name.  [default: the log's]",
)
@json_option
def command(
    log: str,
    tp: int | None,
    hidden: tuple[int, ...],
    model: tuple[str, ...],
    dtype: str | None,
    engine: Engine | None,
    as_json: bool,
) -> None:
    """Find the root cause of a failure in a log, and its remedy. Needs no GPU.

    LOG is a file, which may be compressed, or - for standard input.
    """
    for config in map(load_config, model):
        sizes = read_hidden_sizes(config.values, config.file)
        hidden += tuple(filter(None, [sizes.hidden, *dict(sizes.others).values(), sizes.markov]))
    name = "standard input" if log == "-" else log
    try:
        with click.open_file(os.path.expanduser(log), "rb") as stream:
            report = diagnose(Log(stream, name), Flags(tp, hidden, dtype, engine))
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    if as_json:
        print_json(report)
    else:
        _print_for_people(report, f"{name} ({counted(report['lines'], 'line')})")


def _print_for_people(report: dict[str, Any], log: str) -> None:
    findings = report["findings"]
    kinds = {finding["kind"] for finding in findings}
    others = [cause for cause in report["causes"] if cause["name"] not in kinds]
    if count := len(findings) + len(others):
        paragraph(f"{counted(count, 'error')} found in {log}.")
    else:
        paragraph(f"No capacity error found in {log}, and no other failure that fiar knows.")
    for note in report["notes"]:
        paragraph(note, "Note: ", "  ")
    for index, cause in enumerate(report["causes"]):
        _print_cause(cause, "Also" if index else "Root cause", in_full=cause in others)
    shown: list[str] = []
    for finding in findings:
        # A flood of one kind must not push another kind out of sight.
        if len(shown) < _FINDINGS_SHOWN or finding["kind"] not in shown:
            shown.append(finding["kind"])
            _print_finding(finding)
    if more := len(findings) - len(shown):
        click.echo(f"\nand {more} more of the same kinds, which --json lists")


def _print_cause(cause: dict[str, Any], heading: str, in_full: bool) -> None:
    keys = (key for key in ("line", "rank", "host") if cause[key] is not None)
    where = ", ".join(f"{key} {cause[key]}" for key in keys)
    survived = " The server came up afterwards." if cause["survived"] else ""
    click.echo()
    paragraph(f"{heading}: {cause['kind']} ({cause['confidence']}), first at {where}.{survived}")
    if in_full:
        for quote in cause["evidence"]:
            paragraph(quote["text"], f"  {quote['line']}: ", "    ")
        paragraph(cause["cause"], "Why: ", "  ")
        paragraph(cause["remedy"], "Remedy: ", "  ")
    paragraph(cause["command"], "Run next: ", "  ")
    if cause["effects"]:
        click.echo("Following from it:")
    for effect in cause["effects"]:
        ranks = f" on {name_ranks(effect['ranks'])}" if effect["ranks"] else ""
        paragraph(f"{effect['kind']}{ranks}: {effect['text']}", f"  {effect['line']}: ", "    ")


def _print_finding(finding: dict[str, Any]) -> None:
    workers = f" from {counted(len(finding['workers']), 'worker')}" if finding["workers"] else ""
    times = counted(finding["count"], "time")
    click.echo(f"\nLine {finding['line']}: {finding['kind']} ({times}{workers}).")
    if finding["required_bytes"] is not None:
        click.echo("It needed {required_bytes} bytes, and had {buffer_bytes}.".format_map(finding))
    rows = []
    for call in finding["candidates"][:_CANDIDATES_SHOWN]:
        strategy = ROUTE_NAMES.get(call["strategy"], "either") + ", if forced" * call["forced"]
        tokens = format_pairs([call["tokens"]])
        rows.append([call["tp"] or "-", call["hidden"], call["dtype"], strategy, tokens])
    if rows:
        print_table(["tp", "hidden", "dtype", "strategy", "tokens"], rows)
    if more := len(finding["candidates"]) - len(rows):
        click.echo(f"and {more} less likely, which --json lists")
    for note in finding["notes"]:
        paragraph(note, "Note: ", "  ")
    paragraph(finding["cause"], "Why: ", "  ")
    paragraph(finding["remedy"], "Remedy: ", "  ")

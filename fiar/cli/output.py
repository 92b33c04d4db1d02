"""Tables, JSON and CSV. Text from users is never taken for markup, escapes or a formula."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import click

ONE_RANK_NOTE = "One rank sends nothing. Give --nproc, or run this under a launcher."


def printable(text: str) -> str:
    """`text` with the characters that would steer a terminal spelled out."""
    return re.sub(
        "[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text
    )


def range_pairs(ranges: Iterable[range]) -> list[list[int]]:
    """Inclusive [first, last] pairs, as the JSON output has them."""
    return [[span[0], span[-1]] for span in ranges if span]


def format_pairs(pairs: Iterable[Sequence[int]]) -> str:
    """'1-6, 10-24', or 'none'."""
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in pairs) or "none"


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2))


def print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: cell(value) for key, value in row.items()} for row in rows)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of numbers are set flush right. Cells wrap on a narrow terminal, never in a pipe."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        numeric = all(re.fullmatch(r"[\d.]*|\d+\.\d+x|-", str(row[index])) for row in rows)
        table.add_column(Text(header), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))

"""Prose, tables and JSON. Text from users is never taken for markup or escapes."""

import json
import re
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import click

ONE_RANK_NOTE = "One rank sends nothing. Give --nproc, or run this under a launcher."
ROUTE_NAMES = {
    "oneshot": "one-shot",
    "twoshot": "two-shot",
    "chunked": "chunks",
    "collective": "the fallback",
}
# Controls, format characters (the bidirectional ones among them), surrogates and line separators.
_UNPRINTABLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: str) -> str:
    """`text` with the characters that would steer a terminal or reorder a line spelled out."""

    def spell(match: re.Match[str]) -> str:
        is_unprintable = unicodedata.category(match[0]) in _UNPRINTABLE_CATEGORIES
        return ascii(match[0])[1:-1] if is_unprintable else match[0]

    return re.sub(r"[^\t\n -~]", spell, text)


def paragraph(text: str, first: str = "", rest: str = "") -> None:
    """Prints `text`, indented by `first` and `rest`. It wraps on a terminal, never in a pipe."""
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(
        printable(text),
        max(width, 40),
        initial_indent=printable(first),
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    click.echo("\n".join(lines))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def range_pairs(ranges: Iterable[range]) -> list[list[int]]:
    """Inclusive [first, last] pairs, as the JSON output has them."""
    return [[span[0], span[-1]] for span in ranges if span]


def format_pairs(pairs: Iterable[Sequence[int]]) -> str:
    """'1-6, 10-24', or 'none'."""
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in pairs) or "none"


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, commented: bool = False
) -> None:
    """Columns of numbers are set flush right. Cells wrap on a narrow terminal, never in a pipe.

    With `commented`, as in nccl-tests, the header's lines start with '#' and no cell wraps.
    """
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[printable(str(cell)) for cell in row] for row in rows]
    table = Table(box=None if commented else box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        is_numeric = all(re.fullmatch(r"[-+]?[\d.]*[x%]?", row[index]) for row in cells)
        justify: Literal["left", "right"] = "right" if is_numeric else "left"
        table.add_column(Text(printable(header)), justify=justify, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    console = Console(width=None if sys.stdout.isatty() and not commented else 10_000)
    with console.capture() as captured:
        console.print(table)
    lines = captured.get().splitlines()
    for index, line in enumerate(lines):
        margin = "# " if index < len(lines) - len(cells) else "  "
        click.echo((margin + line if commented else line).rstrip())

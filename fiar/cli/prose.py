"""Running text for the commands that explain things."""

import shutil
import sys
import textwrap

import click

from fiar.cli.output import printable


def paragraph(text: str, first: str = "", rest: str = "") -> None:
    """Wraps on a terminal, never in a pipe."""
    width = min(shutil.get_terminal_size().columns, 100) if sys.stdout.isatty() else sys.maxsize
    lines = textwrap.wrap(
        printable(text),
        max(width, 40),
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )
    click.echo("\n".join(lines))

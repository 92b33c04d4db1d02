"""Option types that the commands share."""

import re
from collections.abc import Callable
from typing import Any

import click

from fiar.capacity import BACKEND_NAMES, dtype_name, parse_bytes
from fiar.capacity.units import MAX_TIMEOUT_S
from fiar.errors import UsageError

MAX_COUNT = 1 << 31
MAX_LOCAL_RANKS = 256
MAX_HIDDEN = 1 << 17


class Parsed(click.ParamType):
    """Adapts a function that raises UsageError, so that click names the option."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except UsageError as error:
            self.fail(str(error), param, ctx)


def parse_count(text: str) -> int:
    """A positive whole number, with or without thousands separators."""
    match = re.fullmatch(r"\s*(\d{1,3}([,_]\d{3}){1,3}|\d{1,12})\s*", text, re.ASCII)
    count = int(re.sub("[,_]", "", match[1])) if match else 0
    if not 1 <= count <= MAX_COUNT:
        raise UsageError(f"expected one whole number from 1 to {MAX_COUNT}, not {text!r:.60}")
    return count


def _parse_hidden(text: str) -> int:
    if (hidden := parse_count(text)) > MAX_HIDDEN:
        raise UsageError(f"at most {MAX_HIDDEN}")
    return hidden


COUNT = Parsed("n", parse_count)
SIZE = Parsed("size", parse_bytes)
DTYPE = Parsed("dtype", dtype_name)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
hidden_option = click.option(
    "--hidden", type=Parsed("n", _parse_hidden), default=7168, show_default=True, help="The width."
)
dtype_option = click.option(
    "--dtype", type=DTYPE, default="bfloat16", show_default=True, help="bf16, fp16 or fp32."
)


class ListCommand(click.Command):
    """A command whose `multiple=True` options also take several values in a row: --tp 4 8."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lists = {
            flag
            for param in self.params
            if isinstance(param, click.Option) and param.multiple
            for flag in param.opts
        }
        spread: list[str] = []
        flag = None
        for arg in args:
            if re.match(r"-\D", arg):
                flag = arg.partition("=")[0]
            elif flag in lists and spread[-1] != flag:
                spread.append(flag)
            spread.append(arg)
        return super().parse_args(ctx, spread)


def rank_options(function: Callable[..., None]) -> Callable[..., None]:
    """The options of commands that run on several ranks."""
    for option in (
        click.option(
            "--timeout",
            "timeout_s",
            type=click.FloatRange(0, MAX_TIMEOUT_S, min_open=True),
            default=600,
            show_default=True,
            help="Seconds to wait for another rank.",
        ),
        click.option(
            "--device",
            type=click.Choice(["cuda", "cpu"], case_sensitive=False),
            help="Where the tensors are.  [default: cuda, if there is a GPU]",
        ),
        click.option(
            "--nproc",
            type=click.IntRange(1, MAX_LOCAL_RANKS),
            help="Start this many ranks on this host.  [default: the launcher's ranks, or one]",
        ),
    ):
        function = option(function)
    return function


backend_option = click.option(
    "--backend",
    type=click.Choice(["auto", *BACKEND_NAMES], case_sensitive=False),
    default="auto",
    show_default=True,
)

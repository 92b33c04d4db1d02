"""Option types that the commands share."""

import os
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from fiar.capacity import BACKEND_NAMES, dtype_name, parse_bytes
from fiar.capacity.units import MAX_TIMEOUT_S, parse_count
from fiar.errors import UsageError
from fiar.files import require_writable

MAX_LOCAL_RANKS = 256
MAX_HIDDEN = 1 << 17
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


class Parsed(click.ParamType):
    """Adapts a function that raises ValueError, so that click names the option."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _plot_path(path: str) -> Path:
    """The suffix check also keeps a typo from overwriting a config."""
    if os.path.splitext(path)[1].lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"the file must end in {', '.join(_PLOT_SUFFIXES)}, not {path!r:.200}")
    return Path(os.path.expanduser(path))


def require_drawable(path: Path) -> None:
    """For before minutes of measuring, not after."""
    require_writable(path)
    if not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib", remedy="Install fiar's plot extra")


PLOT_FILE = Parsed("file", _plot_path)
COUNT = Parsed("n", parse_count)
SIZE = Parsed("size", parse_bytes)
DTYPE = Parsed("dtype", dtype_name)
SECONDS = click.FloatRange(0, MAX_TIMEOUT_S)
TIMEOUT = click.FloatRange(0, MAX_TIMEOUT_S, min_open=True)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
hidden_option = click.option(
    "--hidden",
    type=Parsed("n", partial(parse_count, maximum=MAX_HIDDEN)),
    default=7168,
    show_default=True,
    help="The hidden size.",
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
            type=TIMEOUT,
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

"""Finds the commands, and turns errors into messages and exit statuses."""

import importlib
import pkgutil
from typing import Any

import click

from fiar import __version__
from fiar.errors import FiarError, UsageError
from fiar.output import printable
from fiar.tools import commands

EXIT_FAILED, EXIT_BAD_INPUT = 1, 2


class _Commands(click.Group):
    """Imports only the command that is asked for, which keeps start-up short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(commands.__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return importlib.import_module(f"{commands.__name__}.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(printable(error.format_message()), error.ctx) from None
        except FiarError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(EXIT_BAD_INPUT if isinstance(error, UsageError) else EXIT_FAILED)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  fiar capacity --tp 8 --hidden 7168 --created-for 73x512",
)
@click.version_option(__version__, prog_name="fiar")
def main() -> None:
    """Capacity-safe fused all-reduce + RMSNorm for tensor-parallel decoding."""

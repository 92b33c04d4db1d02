"""`fiar explain`: why a server failed, from its log, and what to do about it."""

import os

import click

from fiar.errors import UsageError
from fiar.serving.config_files import load_config
from fiar.serving.widths import read_widths
from fiar.tools.explain import report as explain_report
from fiar.tools.explain.causes import diagnose
from fiar.tools.explain.known_failures import Engine
from fiar.tools.explain.log import Log
from fiar.tools.explain.mnnvl import Flags
from fiar.tools.options import COUNT, DTYPE, json_option
from fiar.tools.output import print_json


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
    widths = [*hidden, *(width for each in model for width in _model_widths(each))]
    name = "standard input" if log == "-" else log
    try:
        with click.open_file(os.path.expanduser(log), "rb") as stream:
            diagnosis = diagnose(Log(stream, name), Flags(tp, tuple(widths), dtype), engine)
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from None
    if as_json:
        print_json(explain_report.as_json(diagnosis))
    else:
        explain_report.print_for_people(diagnosis, name)


def _model_widths(model: str) -> list[int]:
    config = load_config(model)
    widths = read_widths(config.values, config.file)
    return list(filter(None, [widths.hidden, *dict(widths.others).values(), widths.markov]))

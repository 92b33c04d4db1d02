"""`fiar report`: verifies and times every backend, into one file to attach to a bug."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import click

from fiar.bench.sweep import DEFAULT_TOKENS, Sweep
from fiar.capacity import BACKEND_NAMES
from fiar.capacity.units import MIB
from fiar.errors import UsageError
from fiar.files import read_file
from fiar.output import ONE_RANK_NOTE, print_table, printable
from fiar.tools.bench_table import title
from fiar.tools.options import PLOT_FILE, SECONDS, hidden_option, rank_options, require_drawable

_SOLO_TOKENS = (*DEFAULT_TOKENS, 1024, 2048)
_MAX_REPORT_BYTES = 16 * MIB
_SIGNS_OF_DAMAGE = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError


@click.command(
    "report",
    epilog="\b\nExamples:\n  fiar report --nproc 4 report.json\n"
    "  launch/mpirun.sh gb01,gb02 4 fiar report report.json\n"
    "  fiar report --redraw --plot times.png report.json",
)
@click.argument("path", metavar="FILE", type=click.Path(dir_okay=False, path_type=Path))
@rank_options
@hidden_option
@click.option(
    "--soak",
    "soak_s",
    type=SECONDS,
    default=20,
    show_default=True,
    help="Seconds of mixed calls with random delays, for each backend.",
)
@click.option(
    "--solo",
    is_flag=True,
    help="For one GPU, Hopper or later: the times of `bench --method solo --pdl`. "
    "The GPU backends take two ranks, so they are listed as not usable.",
)
@click.option("--plot", type=PLOT_FILE, help="Draw the times. Each host needs the plot extra.")
@click.option("--redraw", is_flag=True, help="Run nothing: draw --plot from FILE as it is.")
def command(
    path: Path,
    nproc: int | None,
    device: str | None,
    timeout_s: float,
    hidden: int,
    soak_s: float,
    solo: bool,
    plot: Path | None,
    redraw: bool,
) -> None:
    """Set up, check, soak and time every backend on these ranks, and save the results as JSON.

    FILE is replaced. It will hold host names, GPU UUIDs and software versions.
    """
    if solo and (hidden % 64 or hidden > 32768):
        raise UsageError("--solo needs a --hidden that is a multiple of 64, up to 32768")
    if plot:
        if plot.resolve() == path.resolve():
            raise UsageError("--plot would replace FILE. Give it another name")
        require_drawable(plot)
    if redraw:
        if not plot:
            raise UsageError("--redraw goes with --plot")
        _redraw(path, plot)
        return
    from fiar.tools.check.acceptance import run_report
    from fiar.tools.ranks import run_on_ranks

    tokens = _SOLO_TOKENS if solo else DEFAULT_TOKENS
    sweep = Sweep(tokens, (hidden,), "bfloat16", pdl=solo, timeout_s=timeout_s)
    job = partial(
        run_report, path=path, backends=BACKEND_NAMES, sweep=sweep, soak_s=soak_s, solo=solo
    )
    report, should_print = run_on_ranks(job, nproc, device, timeout_s)
    if should_print:
        rows = [_summary(report, verdict) for verdict in report["doctor"]["backends"]]
        print_table(["backend", "result"], rows)
        wrong = [row["wrong"] for row in report["bench"]["rows"]]
        click.echo(f"The bench found {sum(wrong)} wrong in {len(wrong)} timed rows.")
        if len(report["doctor"]["ranks"]) == 1:
            click.echo(report["bench"]["note"] if solo else ONE_RANK_NOTE)
        click.echo(f"\n{'OK' if report['ok'] else 'FAILED'}. Saved {printable(str(path))}")
        if plot:
            _draw(report["bench"], plot)
    if not report["ok"]:
        raise SystemExit(1)


def _summary(report: dict[str, Any], verdict: dict[str, Any]) -> tuple[str, str]:
    name = verdict["name"]
    if not verdict["usable"]:
        return name, f"not usable: {verdict['reason']}"
    wrong, soak = sum(row["wrong"] for row in report["check"][name]["rows"]), report["soak"][name]
    return name, f"{wrong} wrong in the check, {soak['wrong']} in {soak['calls']} mixed calls"


def _redraw(path: Path, plot: Path) -> None:
    contents = read_file(path, str(path), _MAX_REPORT_BYTES)
    try:
        report = json.loads(contents)
        if step := report["unfinished"]:
            raise UsageError(f"{path} has no times to draw: it stopped in {step}")
        _draw({"pattern": "norm", **report["bench"]}, plot)  # 0.1.0 wrote no pattern
    except UsageError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise UsageError(f"{path} is damaged, or not from fiar report: {error!r:.100}") from error


def _draw(bench: dict[str, Any], plot: Path) -> None:
    from fiar.tools.plots import draw_bench, save

    save(draw_bench(bench, title(bench)), plot)

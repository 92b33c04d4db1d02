"""`fiar check`: proves that a job's ranks get right answers."""

from functools import partial
from typing import Any

import click

from fiar.capacity import format_bytes
from fiar.capacity.units import DTYPE_NAMES
from fiar.distributed import launchers
from fiar.errors import PeerError, SetupError
from fiar.output import ONE_RANK_NOTE, counted, print_json, print_table, printable
from fiar.tools.options import (
    DTYPE,
    SECONDS,
    SIZE,
    ListCommand,
    backend_option,
    hidden_option,
    json_option,
    rank_options,
)


@click.command(
    "check",
    cls=ListCommand,
    epilog="\b\nExamples:\n  fiar check --nproc 8\n  srun fiar check --soak 300\n"
    "  torchrun --nproc-per-node 4 -m fiar check --backend mnnvl",
)
@rank_options
@backend_option
@hidden_option
@click.option(
    "--dtype", "dtypes", type=DTYPE, multiple=True, default=DTYPE_NAMES, help="[default: all three]"
)
@click.option("--max-workspace", "max_workspace_bytes", type=SIZE, help="A cap, such as 2MiB.")
@click.option(
    "--soak",
    "soak_s",
    type=SECONDS,
    help="Then this many seconds of every pattern, with delays, PDL, graphs and two streams.",
)
@json_option
def command(nproc: int | None, device: str | None, as_json: bool, **settings: Any) -> None:
    """Run the fused all-reduce + RMSNorm, check every element, and time it."""
    from fiar.tools.check.selfcheck import run_check
    from fiar.tools.ranks import run_on_ranks

    job = partial(run_check, **settings)
    try:
        report, should_print = run_on_ranks(job, nproc, device, settings["timeout_s"])
    except (SetupError, PeerError) as error:
        launch = launchers.detect()
        if as_json and (launch is None or launch.rank == 0):
            size = nproc or (launch.size if launch else 1)
            print_json({"ok": False, "world_size": size, "backend": None, "error": str(error)})
        raise
    if should_print:
        (print_json if as_json else _print_for_people)(report)
    if not report["ok"]:
        raise SystemExit(1)


def _print_for_people(report: dict[str, Any]) -> None:
    ranks = counted(report["world_size"], "rank")
    click.echo(
        f"{ranks} on {report['device']}, backend {report['backend']}, "
        f"{format_bytes(report['allocation_bytes'])} of workspace per rank, "
        f"multicast {'live' if report['multicast'] else 'off'}"
    )
    for name, reason in report["passed_over"].items():
        click.echo(f"Not {name}: {printable(reason)}")
    click.echo()
    keys = ("tokens", "hidden", "dtype", "route", "time_us", "wrong")
    rows = [["-" if row[key] is None else row[key] for key in keys] for row in report["rows"]]
    print_table(["tokens", "hidden", "dtype", "route", "time (us)", "#wrong"], rows)
    click.echo()
    if not any(row["time_us"] for row in report["rows"]):
        click.echo("Not timed: the ranks take turns on one GPU. Use `fiar bench --method solo`.")
    if slowest := report["slowest"]:
        click.echo(
            f"Slowest: rank {slowest['rank']} on {printable(slowest['host'])}, "
            f"{slowest['lag_us']:g} us behind the others after the same work."
        )
    if soak := report["soak"]:
        click.echo(f"Soak: {soak['calls']} calls, {soak['replayed']} of them in graphs.")
        for case, count in soak["wrong_by_case"].items():
            click.echo(f"  {case}: {count} wrong")
    if report["world_size"] == 1:
        click.echo(ONE_RANK_NOTE)
    click.echo("OK" if report["ok"] else "FAILED: some elements are wrong")

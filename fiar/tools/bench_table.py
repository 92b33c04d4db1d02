"""`fiar bench` for people. As in nccl-tests, every line but the data starts with '#'."""

from collections.abc import Sequence
from typing import Any

import click

from fiar import output
from fiar.bench.sweep import HALVES

_CALL_HEADERS = (
    "tokens,hidden,mode,implementation,strategy,time\n(us),algbw\n(GB/s),busbw\n(GB/s),#wrong,"
    "slowest\n(rank),ratio,spread\n(us)"
)
_LAYER_HEADERS = (
    "model,tokens,implementation,strategy,wire\n(us),time\n(us),added\n(us),spread\n(us),"
    "HBM\n(%),#wrong"
)


def title(report: dict[str, Any]) -> str:
    extras = ", PDL" * report["pdl"] + ", with GEMMs" * report["gemm"]
    devices = " and ".join(report["topology"]["devices"])
    dtype = report["rows"][0]["dtype"]
    steps = {"norm": " + RMSNorm", "sum": ""}.get(report["pattern"], f" + {report['pattern']}")
    call = HALVES.get(report["pattern"], f"All-reduce{steps}")
    return f"{call}, {report['world_size']} ranks, {devices}, {dtype}{extras}"


def print_table(report: dict[str, Any]) -> None:
    is_layer, skipped = report["method"] == "layer", report["skipped"]
    pairs = [entry.values() for entry in skipped] if is_layer else skipped.items()
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    notes = [
        title(report),
        versions,
        report["note"],
        *(f"Not {name}: {why}" for name, why in pairs),
    ]
    for line in filter(None, notes):
        click.echo("# " + output.printable(line).replace("\n", "\n# "))
    (_print_layers if is_layer else _print_calls)(report["rows"])


def _print_calls(rows: Sequence[dict[str, Any]]) -> None:
    first_us: dict[tuple[Any, ...], float] = {}
    cells = []
    for row in rows:
        size = row["tokens"], row["hidden"], row["mode"]
        ratio = row["time_us"] / first_us.setdefault(size, row["time_us"])
        figures = (f"{row[key]:.2f}" for key in ("time_us", "algbw_gb_s", "busbw_gb_s"))
        names = row["implementation"], row["strategy"] or "-"
        checks = row["wrong"], row.get("slowest_rank", "-")
        cells.append([*size, *names, *figures, *checks, f"{ratio:.2f}x", f"{row['spread_us']:.2f}"])
    output.print_table(_CALL_HEADERS.split(","), cells, commented=True)
    click.echo("# ratio: the time over that of the first implementation at the same size")


def _print_layers(rows: Sequence[dict[str, Any]]) -> None:
    cells = []
    for row in rows:
        names = (row[key] or "-" for key in ("model", "tokens", "implementation", "strategy"))
        figures = (f"{row[key]:.2f}" for key in ("wire_us", "time_us", "added_us", "spread_us"))
        cells.append([*names, *figures, f"{row['hbm_share']:.0%}", row["wrong"]])
    output.print_table(_LAYER_HEADERS.split(","), cells, commented=True)

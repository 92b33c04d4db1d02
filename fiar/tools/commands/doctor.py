"""`fiar doctor`: what each rank has, and which backends it can use."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from fiar.capacity import BACKEND_NAMES
from fiar.errors import name_ranks
from fiar.output import ONE_RANK_NOTE, print_json, print_table, printable
from fiar.tools.options import ListCommand, json_option, rank_options

_TITLES = {"flashinfer": "FlashInfer", "vllm": "vLLM", "cxx": "C++"}


@click.command(
    "doctor",
    cls=ListCommand,
    epilog="\b\nExamples:\n  fiar doctor --nproc 4\n  srun fiar doctor --backend mnnvl cuda",
)
@rank_options
@click.option(
    "--backend",
    "backends",
    type=click.Choice(BACKEND_NAMES, case_sensitive=False),
    multiple=True,
    default=BACKEND_NAMES,
    help="Try only these. FlashInfer's can take minutes to compile.  [default: all]",
)
@json_option
def command(
    nproc: int | None, device: str | None, timeout_s: float, backends: Sequence[str], as_json: bool
) -> None:
    """Show each rank's hardware and versions, and set up each backend to see if it works.

    Fails if none of the backends that it tries is usable.
    """
    from fiar.tools.check.doctor import diagnose
    from fiar.tools.ranks import run_on_ranks

    job = partial(diagnose, backends=[*dict.fromkeys(backends)], timeout_s=timeout_s)
    report, should_print = run_on_ranks(job, nproc, device, timeout_s)
    if should_print:
        (print_json if as_json else _print_for_people)(report)
    if not any(backend["usable"] for backend in report["backends"]):
        raise SystemExit(1)


def _print_for_people(report: dict[str, Any]) -> None:
    ranks, disagreements = report["ranks"], report["disagreements"]
    titles = {name: _TITLES.get(name, name) for name in ranks[0]["versions"]}
    rows = []
    for entry in ranks:
        versions = [
            (entry["versions"].get(name) or "none")
            + " *" * (entry["rank"] in disagreements.get(name, ()))
            for name in titles
        ]
        rows.append([entry["rank"], entry["host"], *_gpu_cells(entry["gpu"]), *versions])
    print_table(["rank", "host", "GPU", "NVLink domain", *titles.values()], rows)
    for name, odd in disagreements.items():
        click.echo(f"* {titles[name]} differs on {name_ranks(odd)}")
    for engine in report["engines"]:
        click.echo(printable(engine["summary"]))
    click.echo()
    for backend in report["backends"]:
        if backend["usable"]:
            multicast = f", multicast {'live' if backend['multicast'] else 'off'}"
            # NCCL does not tell.
            is_known = ranks[0]["gpu"] is not None and backend["name"] != "collective"
            click.echo(f"{backend['name']:<11} usable{multicast * is_known}")
        else:
            click.echo(f"{backend['name']:<11} not usable: {printable(backend['reason'])}")
            click.echo(f"{'':<11} remedy: {printable(backend['remedy'])}")
    if report["p2p_off"]:
        click.echo(f"\n{report['p2p_off']}, so a GPU backend serves only if it is named.")
    if report["auto"]:
        is_timed = ranks[0]["gpu"] is not None and report["auto"] != "collective"
        proviso = " unless its timing finds a faster one" * is_timed
        click.echo(f"\nbackend='auto' picks {report['auto']}{proviso}.")
    if len(ranks) == 1:
        click.echo(ONE_RANK_NOTE)


def _gpu_cells(gpu: dict[str, Any] | None) -> list[str]:
    if gpu is None:
        return ["none", "none"]
    domain = gpu["nvlink_domain"] or gpu["fabric_fault"] or "none"
    if gpu["nvlink_domain"] and not gpu["imex_channel"]:
        domain += " (no IMEX channel)"
    return [f"{gpu['name']} {gpu['uuid'][:12]}", domain]

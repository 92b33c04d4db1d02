"""`fiar plan`: the workspace that a server needs, from its command and its model's config."""

import os
from dataclasses import replace
from typing import Any

import click

from fiar.capacity import LAYOUTS
from fiar.cli.options import SIZE, Parsed, json_option
from fiar.cli.output import print_json, printable
from fiar.cli.plan_backends import PlannedBackends, plan_backends
from fiar.cli.plan_options import RELEASE, PlanCommand
from fiar.cli.plan_plot import save_plot
from fiar.cli.plan_report import build_report, report_of_one_rank
from fiar.cli.plan_sglang import plan_sglang
from fiar.cli.plan_text import print_report
from fiar.cli.plot_file import check_plot_path
from fiar.deployment.gpus import GPUS, GpuModel
from fiar.deployment.server_command import ServerCommand, find_server_command
from fiar.deployment.sglang.server import read_server
from fiar.deployment.vllm.arguments import ServeArguments, read_arguments
from fiar.deployment.vllm.loading import load_server
from fiar.deployment.vllm.releases import Release
from fiar.deployment.vllm.variables import NAMES
from fiar.errors import UsageError


@click.command(
    "plan",
    cls=PlanCommand,
    epilog="\b\nExamples:\n"
    "  fiar plan --gpu h200 -- vllm serve Qwen/Qwen3-32B -tp 8 --max-num-seqs 256 --port 9000\n"
    '  fiar plan -- "$(cat start.sh)"\n'
    "  fiar plan ./target --draft ./eagle3 --tp 8 --num-speculative-tokens 3 --plot plan.png",
)
@click.option("--gpu", type=click.Choice(list(GPUS), False), default="gb200", show_default=True)
@click.option("--vllm-version", type=RELEASE, default="0.35", show_default=True, help="From 0.27.")
@click.option(
    "--backend",
    type=click.Choice([name for name in LAYOUTS if name != "host"], False),
    help="In place of FIAR_BACKEND. trtllm is then stock vLLM's too.",
)
@click.option("--max-workspace", "cap_bytes", type=SIZE, help="In place of FIAR_MAX_WORKSPACE.")
@click.option(
    "--eager-flashinfer/--no-eager-flashinfer",
    default=None,
    help="In place of VLLM_ALLREDUCE_USE_FLASHINFER.",
)
@click.option("--granularity", type=SIZE, help="The driver's allocation unit.  [default: 2MiB]")
@click.option("--plot", type=Parsed("file", check_plot_path), help="Draw a .png, .svg or .pdf.")
@json_option
def command(
    overrides: list[str],
    pasted: list[str],
    gpu: str,
    vllm_version: Release,
    backend: str | None,
    cap_bytes: int | None,
    eager_flashinfer: bool | None,
    granularity: int | None,
    plot: str | None,
    as_json: bool,
) -> None:
    """Plan a vLLM or SGLang server's workspace, and show where stock vLLM fails. Needs no GPU.

    COMMAND is the server's, as you would run it. It is read, never run. MODEL is a folder, a config
    file or a Hugging Face name. It and the options from --model on override COMMAND's.
    """
    started = (
        find_server_command(pasted, os.environ) if pasted else ServerCommand(None, (), os.environ)
    )
    stand_ins = {
        "FIAR_BACKEND": backend,
        "FIAR_MAX_WORKSPACE": cap_bytes,
        NAMES["eager_flashinfer"]: eager_flashinfer,
    }
    given = {name: str(value) for name, value in stand_ins.items() if value is not None}
    started = replace(started, variables={**started.variables, **given})
    if started.engine == "sglang":
        server = read_server(started, overrides)
        _say_ignored(server.ignored)
        report, backends = plan_sglang(server, GPUS[gpu], granularity)
    else:
        arguments = read_arguments(started, overrides)
        _require_a_server(arguments, is_pasted=bool(pasted))
        _say_ignored(arguments.ignored)
        report, backends = _plan_vllm(
            started, arguments, vllm_version, GPUS[gpu], backend, granularity
        )
        report["notes"] += arguments.notes
    report = {"gpu": gpu, **report}
    if plot:
        if not report["demands"]:
            raise UsageError("there is no workspace to plot")
        save_plot(plot, report, backends.candidates[0].plan)
    if as_json:
        print_json(report)
    else:
        print_report(report)


def _plan_vllm(
    started: ServerCommand,
    arguments: ServeArguments,
    release: Release,
    gpu: GpuModel,
    backend: str | None,
    granularity_bytes: int | None,
) -> tuple[dict[str, Any], PlannedBackends]:
    if (arguments.flags.tensor_parallel_size or 1) == 1:
        return report_of_one_rank(arguments.flags, release, gpu), PlannedBackends([], None, [])
    stock = server = load_server(started, arguments, gpu)
    backends = plan_backends(server, server.deployment(release), started, granularity_bytes)
    if backend == "trtllm":
        stock = replace(server, variables=replace(server.variables, backend=backend))
    report = build_report(server, release, backends, stock, granularity_bytes)
    return report, backends


def _say_ignored(flags: tuple[str, ...]) -> None:
    if flags:
        click.echo(f"Ignored: {printable(' '.join(flags))}", err=True)


def _require_a_server(arguments: ServeArguments, *, is_pasted: bool) -> None:
    tp = arguments.flags.tensor_parallel_size
    if not arguments.flags.model:
        raise UsageError("no model is named", remedy="Give MODEL, or a vllm serve command after --")
    if tp is None and not is_pasted:
        raise UsageError("the world size is missing", remedy="Give --tp")
    if tp == 1 and not is_pasted:
        raise UsageError("with --tp 1 there is no all-reduce to plan")

"""`fiar plan`: the workspace that a server needs, from its command and its model's config."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import click

from fiar.capacity import LAYOUTS
from fiar.errors import UsageError
from fiar.serving.gpus import GPUS
from fiar.serving.vllm_releases import RELEASES, Release
from fiar.tools.options import COUNT, PLOT_FILE, SIZE, Parsed, json_option
from fiar.tools.output import print_json, printable
from fiar.tools.plan import sglang
from fiar.tools.plan.flags import Arguments, read_arguments
from fiar.tools.plan.launch import find_servers
from fiar.tools.plan.plot import save_plot
from fiar.tools.plan.report import Report
from fiar.tools.plan.server_command import ServerCommand
from fiar.tools.plan.text import print_report
from fiar.tools.plan.vllm import flags as vllm
from fiar.tools.plan.vllm.server import BACKEND, EAGER_SWITCH

_FLAGS = {"vLLM": vllm.FLAGS, "SGLang": sglang.FLAGS}


class _PlanCommand(click.Command):
    """Click reads fiar's options. The callback gets the rest as `overrides` and `pasted`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        takes_value = {
            name: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for name in (*option.opts, *option.secondary_opts)
        }
        own, overrides, words = [], [], iter(args)
        for word in iter(lambda: next(words, "--"), "--"):
            name, equals, value = word.partition("=")
            if (name := name.replace("_", "-")) in takes_value:
                own += [name + equals + value, *islice(words, takes_value[name] and not equals)]
            else:
                overrides.append(word)
        pasted = list(words)
        if pasted[-1:] == ["--json"]:  # no server has this flag
            own.append(pasted.pop())
        super().parse_args(ctx, own)
        ctx.params.update(overrides=overrides, pasted=pasted)
        return []


def _read_release(text: str) -> Release:
    name = ".".join(text.strip().lower().removeprefix("v").split(".")[:2])
    if name not in RELEASES:
        raise UsageError(f"expected {min(RELEASES)} to {max(RELEASES)}, not {text!r:.60}")
    return RELEASES[name]


@click.command(
    "plan",
    cls=_PlanCommand,
    options_metavar="[OPTIONS] [MODEL] [SERVER FLAGS] [-- COMMAND...]",
    epilog="\b\nExamples:\n"
    "  fiar plan --gpu h200 -- vllm serve Qwen/Qwen3-32B -tp 8 --max-num-seqs 256 --port 9000\n"
    '  fiar plan --server 2 -- "$(cat deployment.yaml)"\n'
    "  fiar plan ./target --draft ./eagle3 --tp 8 --num-speculative-tokens 3 --plot plan.png",
)
@click.option("--gpu", type=click.Choice(list(GPUS), False), help="[default: a recipe's, or gb200]")
@click.option(
    "--vllm-version",
    "release",
    type=Parsed("version", _read_release),
    help="From 0.27.  [default: the image's, else the installed one, else the newest]",
)
@click.option("--server", type=COUNT, help="Which one.  [default: the first that all-reduces]")
@click.option(
    "--backend",
    type=click.Choice([name for name in LAYOUTS if name != "host"], False),
    help="In place of FIAR_BACKEND. trtllm is then stock vLLM's too.",
)
@click.option("--max-workspace", "cap_bytes", type=SIZE, help="In place of FIAR_MAX_WORKSPACE.")
@click.option(
    "--eager-flashinfer/--no-eager-flashinfer", "eager", default=None, help=f"As {EAGER_SWITCH}."
)
@click.option("--granularity", type=SIZE, default="2MiB", help="The driver's allocation unit.")
@click.option("--plot", type=PLOT_FILE, help="Draw a .png, .svg or .pdf.")
@json_option
def command(
    overrides: list[str],
    pasted: list[str],
    gpu: str | None,
    release: Release | None,
    server: int | None,
    backend: str | None,
    cap_bytes: int | None,
    eager: bool | None,
    granularity: int,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Plan a vLLM or SGLang server's workspace, and show where stock vLLM fails. Needs no GPU.

    COMMAND is the server's command, or the text of a script or a manifest. It is read, never run.
    MODEL is a folder, a config file or a Hugging Face name. It and the server's own flags, such as
    --tp, override COMMAND's.
    """
    servers = [ServerCommand((), os.environ, "vLLM")]
    if pasted:
        servers = find_servers(pasted, os.environ)
    number = server or _first_with_all_reduce(servers, overrides)
    if number > len(servers):
        raise UsageError(f"--server is {number}, but the command starts {len(servers)}")
    options = {"FIAR_BACKEND": backend, "FIAR_MAX_WORKSPACE": cap_bytes, EAGER_SWITCH: eager}
    variables = {name: str(value) for name, value in options.items() if value is not None}
    chosen = servers[number - 1].with_variables(variables)
    arguments = _read(chosen, overrides)
    if not arguments.flags.model:
        raise UsageError("no model is named", remedy="Give MODEL, or the server's command after --")
    if not pasted and (arguments.flags.tensor_parallel_size or 1) == 1:
        raise UsageError("one rank has no all-reduce to plan", remedy="Give --tp of 2 or more")
    if arguments.ignored:
        click.echo(f"Ignored: {printable(' '.join(arguments.ignored))}", err=True)

    gpu = gpu or (chosen.gpu if chosen.gpu in GPUS else "gb200")
    report = Report(chosen, arguments, GPUS[gpu], granularity)
    if len(servers) > 1:
        listed = "; ".join(f"{n}, {_describe(other)}" for n, other in enumerate(servers, 1))
        report.notes.append(f"This is server {number}. --server picks another of: {listed}.")
    if chosen.engine == "SGLang":
        report.add_sglang()
    else:
        release = release or _own_release(chosen, report.notes)
        report.add_vllm(release, {BACKEND: backend} if backend == "trtllm" else {})
    values: dict[str, Any] = {"gpu": gpu, **report.values}
    if plot:
        if not values["demands"]:
            raise UsageError("there are no routes to plot")
        save_plot(plot, values, report.candidates[0].plan)
    (print_json if as_json else print_report)(values)


def _read(server: ServerCommand, overrides: Sequence[str] = ()) -> Arguments:
    if server.engine not in _FLAGS:
        raise UsageError(
            f"the command starts {server.engine}, and fiar serves vLLM and SGLang only"
        )
    return read_arguments(server, _FLAGS[server.engine], overrides)


def _first_with_all_reduce(servers: Sequence[ServerCommand], overrides: Sequence[str]) -> int:
    """Its number, from 1. Failing that, the first with a tensor-parallel group, or the first."""
    best = 0, 1
    for number, server in enumerate(servers, 1):
        if server.engine not in _FLAGS:
            continue
        flags = _read(server, overrides).flags
        is_parallel = (flags.tensor_parallel_size or 1) > 1
        if server.engine == "SGLang" and not sglang.read_options(flags).idle_reason("auto"):
            return number
        if server.engine == "vLLM" and is_parallel and not vllm.shards_tokens(flags):
            return number
        if best[0] < 1 + is_parallel:
            best = 1 + is_parallel, number
    return best[1]


def _describe(server: ServerCommand) -> str:
    text = f"{server.name} on {server.engine}" if server.name else server.engine
    with suppress(UsageError):  # which choosing it will show
        text += f" at TP {_read(server).flags.tensor_parallel_size or 1}"
    return text


def _own_release(server: ServerCommand, notes: list[str]) -> Release:
    version = max(RELEASES)
    if tag := re.search(r"vllm-openai[\w-]*:v(\d+\.\d+)", server.image):
        version = tag[1]
    else:
        with suppress(metadata.PackageNotFoundError):
            version = metadata.version("vllm")
    try:
        return _read_release(version)
    except UsageError:
        notes.append(f"The planner does not know vLLM {version}, and took {max(RELEASES)}.")
        return RELEASES[max(RELEASES)]

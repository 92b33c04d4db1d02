"""`fiar plan`: the workspace that a server needs, from its command and its model's config."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

import click

from fiar.capacity import LAYOUTS, format_bytes
from fiar.capacity.units import MIB
from fiar.errors import UsageError
from fiar.output import (
    ROUTE_NAMES,
    format_pairs,
    paragraph,
    print_json,
    print_table,
    printable,
)
from fiar.serving.gpus import GPUS
from fiar.serving.vllm_releases import RELEASES, Release
from fiar.tools.options import COUNT, PLOT_FILE, SIZE, Parsed, json_option, require_drawable
from fiar.tools.plan import sglang, vllm
from fiar.tools.plan.flags import Arguments, read_arguments
from fiar.tools.plan.launch import find_servers
from fiar.tools.plan.report import Report
from fiar.tools.plan.server_command import ServerCommand
from fiar.tools.plan.vllm import BACKEND, EAGER_SWITCH

_FLAGS = {"vLLM": vllm.FLAGS, "SGLang": sglang.FLAGS}
_FUSION = {
    "pass": "The fusion pass takes up to {} tokens.",
    "model": "The model's own code calls the fused op, up to {} tokens.",
    None: "The fusion pass is off.",
}
_EFFECTS = {
    "crash": "CRASH: the {source}'s {path} call raises FlashInfer's capacity error",
    "fault": "CRASH: the {source}'s {path} call faults on a misaligned address",
    "unfused": "LOST FUSION: the {source} runs unfused",
    "bypass": "SLOWER: the {source}'s {path} call does not use FlashInfer",
}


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
        require_drawable(plot)
        if not (values["demands"] and report.capacity):
            raise UsageError("there are no routes to plot")
        from fiar.tools import plots

        plots.save(plots.draw_plan(values, report.capacity, report.own_stock), plot)
    if as_json:
        print_json(values)
    else:
        _print_for_people(values, report.own_stock)


def _read(server: ServerCommand, overrides: Sequence[str] = ()) -> Arguments:
    if server.engine not in _FLAGS:
        raise UsageError(
            f"the command starts {server.engine}; fiar serves vLLM and SGLang on NVIDIA GPUs only"
        )
    return read_arguments(server, _FLAGS[server.engine], overrides)


def _first_with_all_reduce(servers: Sequence[ServerCommand], overrides: Sequence[str]) -> int:
    """Its number, from 1. Failing that, the first with a tensor-parallel group, or the first."""
    sizes = {}
    for number, server in enumerate(servers, 1):
        if server.engine in _FLAGS:
            flags = _read(server, overrides).flags
            sizes[number] = flags.tensor_parallel_size or 1
            if server.engine == "SGLang" and not sglang.read_options(flags).idle_reason("auto"):
                return number
            if server.engine == "vLLM" and sizes[number] > 1 and not vllm.shards_tokens(flags):
                return number
    return max(sizes, key=lambda number: sizes[number] > 1, default=1)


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


def _print_for_people(report: dict[str, Any], stock: dict[str, Any] | None) -> None:
    engine = f"{report['engine']} {report['vllm_version'] or ''}".strip()
    paragraph(f"{report['model']} on {engine}, {report['gpu'].upper()}, TP {report['tp']}")
    paragraph(f"Memory per GPU: {_memory(report, stock)}.")
    if stock:
        paragraph(f"Stock {engine}: {stock['verdict']}")
        for finding in _findings(stock):
            paragraph(finding, "  ", "    ")
    for note in report["notes"]:
        paragraph(note, "Note: ", "  ")
    if report["demands"] and report["share"] != "none":
        _print_workspace(report)


def _memory(report: dict[str, Any], stock: dict[str, Any] | None) -> str:
    stock_text = f"{stock['allocation_bytes'] / MIB:.0f} MiB with stock" if stock else ""
    first_mib, total_mib = (report[f"{key}allocation_bytes"] / MIB for key in ("", "total_"))
    if report["share"] == "none":
        return f"{stock_text}, and the same with fiar" if stock else "fiar takes none"
    more = f" (at most {total_mib:.0f} MiB in total, if other backends win some sizes)"
    fiar_text = f"{first_mib:.0f} MiB with fiar{more if total_mib > first_mib else ''}"
    return ", ".join(filter(None, [fiar_text, stock_text]))


def _findings(stock: dict[str, Any]) -> Iterator[str]:
    if stock["refusal"]:
        yield f"CRASH: {stock['refusal']}."
    for hazard in stock["hazards"]:
        tokens = format_pairs(hazard["tokens"])
        text = f"{_EFFECTS[hazard['effect']].format(**hazard)} at {tokens} tokens"
        when = "" if hazard["when"] == "always" else f", {hazard['when']}"
        if hazard["effect"] == "fault":
            when += ", if the driver's allocation unit is that of --granularity"
        yield f"{text.replace('CRASH', 'MAY CRASH') if when else text}{when}."
    if stock["unknown"]:
        yield f"Whether it fails otherwise is unknown: {'; '.join(stock['unknown'])}."


def _print_workspace(report: dict[str, Any]) -> None:
    sizes = (f"{c['backend']} {format_bytes(c['allocation_bytes'])}" for c in report["candidates"])
    sentences = [f"Backends, in their order: {', '.join(sizes)}. The routes are the first's."]
    if report["capped"]:
        sentences.append("It is held down by the cap, or by the backend's largest buffer.")
    if requests := report["max_num_seqs"]:
        tokens = report["max_num_batched_tokens"]
        sentences.append(f"A batch has up to {requests} requests and {tokens} tokens.")
    sentences.append(_FUSION[report["fused_by"]].format(report["fusion_tokens"]))
    click.echo()
    paragraph(" ".join(sentences))
    click.echo()
    rows, names = [], ROUTE_NAMES | {"collective": f"{report['engine']}'s own"}
    for demand in report["demands"]:
        decode = " then ".join(map(str, demand["decode_tokens"])) or "-"
        caller = [demand["source"], demand["hidden"], demand["dtype"], decode]
        for route in demand["routes"]:
            tokens = format_pairs([route["tokens"]])
            rows.append([*caller, tokens, names[route["route"]], route["reason"]])
            caller = [""] * len(caller)
    print_table(["caller", "hidden", "dtype", "full decode", "tokens", "route", "reason"], rows)

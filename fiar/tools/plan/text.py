"""The report of `fiar plan`, printed for people."""

from collections.abc import Iterator
from typing import Any

import click

from fiar.capacity import format_bytes
from fiar.capacity.units import MIB
from fiar.tools.output import format_pairs, paragraph, print_table

_ROUTES = {"oneshot": "one-shot", "twoshot": "two-shot", "chunked": "chunks"}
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


def own_stock(report: dict[str, Any]) -> dict[str, Any] | None:
    """The verdict on the server's own release."""
    return next((s for s in report["stock"] if s["vllm_version"] == report["vllm_version"]), None)


def print_report(report: dict[str, Any]) -> None:
    engine, stock = f"{report['engine']} {report['vllm_version'] or ''}".strip(), own_stock(report)
    paragraph(f"{report['model']} on {engine}, {report['gpu'].upper()}, TP {report['tp']}")
    paragraph(f"Memory per GPU: {_memory(report, stock)}.")
    if stock:
        paragraph(f"Stock {engine}: {stock['verdict']}")
        for finding in _findings(stock):
            paragraph(finding, "  ", "    ")
    for note in report["notes"]:
        paragraph(note, "Note: ", "  ")
    if report["demands"]:
        _print_workspace(report)


def _memory(report: dict[str, Any], stock: dict[str, Any] | None) -> str:
    stock_text = f"{stock['allocation_bytes'] / MIB:.0f} MiB with stock" if stock else ""
    first_mib, total_mib = (report[f"{key}allocation_bytes"] / MIB for key in ("", "total_"))
    if not report["backend"]:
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
    rows = []
    for demand in report["demands"]:
        decode = " then ".join(map(str, demand["decode_tokens"])) or "-"
        caller = [demand["source"], demand["hidden"], demand["dtype"], decode]
        for route in demand["routes"]:
            name = _ROUTES.get(route["route"], f"{report['engine']}'s own")
            rows.append([*caller, format_pairs([route["tokens"]]), name, route["reason"]])
            caller = [""] * len(caller)
    print_table(["caller", "hidden", "dtype", "full decode", "tokens", "route", "reason"], rows)

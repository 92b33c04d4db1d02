"""`fiar capacity`: what one buffer takes, where its holes are, and what fiar does in them."""

import csv
import re
import sys
from dataclasses import replace
from itertools import product
from typing import Any

import click

from fiar.capacity import (
    LAYOUTS,
    MAX_CHUNKS,
    Capacity,
    Demand,
    Layout,
    Router,
    TrtllmLayout,
    format_bytes,
    plan_workspace,
)
from fiar.capacity.units import parse_count
from fiar.errors import UsageError
from fiar.output import ROUTE_NAMES, format_pairs, print_json, print_table, range_pairs
from fiar.tools.options import COUNT, SIZE, ListCommand, Parsed, dtype_option, json_option

MAX_ROWS = 1024
_RANGE_KEYS = ("auto", "oneshot", "twoshot", "holes")


def _parse_shape(text: str) -> tuple[int, int]:
    parts = re.split("[xX*\N{MULTIPLICATION SIGN}]", text)
    if len(parts) != 2:
        raise UsageError(f"expected TOKENSxHIDDEN, such as 73x512, not {text!r:.60}")
    return parse_count(parts[0]), parse_count(parts[1])


@click.command(
    "capacity",
    cls=ListCommand,
    epilog="\b\nExamples:\n"
    "  fiar capacity --tp 8 --hidden 7168 --created-for 73x512\n"
    "  fiar capacity --tp 4 8 --hidden 4096 7168 --allocation 2MiB --csv",
)
@click.option("--tp", type=COUNT, multiple=True, required=True, help="One or more world sizes.")
@click.option(
    "--hidden", type=COUNT, multiple=True, required=True, help="One or more hidden sizes."
)
@dtype_option
@click.option("--buffer-bytes", type=SIZE, help="One buffer's size, as in FlashInfer's error.")
@click.option("--allocation", type=SIZE, help="The most that the whole workspace may take.")
@click.option(
    "--created-for",
    type=Parsed("TOKENSxHIDDEN", _parse_shape),
    help="The shape that the workspace was created for.",
)
@click.option("--max-tokens", type=COUNT, help="Plan one workspace for this many tokens.")
@click.option("--backend", type=click.Choice(list(LAYOUTS)), default="mnnvl", show_default=True)
@click.option("--granularity", type=SIZE, help="The driver's allocation unit.  [default: 2MiB]")
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def command(
    tp: tuple[int, ...],
    hidden: tuple[int, ...],
    dtype: str,
    buffer_bytes: int | None,
    allocation: int | None,
    created_for: tuple[int, int] | None,
    max_tokens: int | None,
    backend: str,
    granularity: int | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show the token counts that a workspace takes. Needs no GPU.

    Give the workspace in one of four ways: --buffer-bytes, --allocation, --created-for or
    --max-tokens.
    """
    if sum(size is not None for size in (buffer_bytes, allocation, created_for, max_tokens)) != 1:
        raise click.UsageError(
            "give exactly one of --buffer-bytes, --allocation, --created-for and --max-tokens"
        )
    if as_json and as_csv:
        raise click.UsageError("give --json or --csv, not both")
    if len(tp) * len(hidden) > MAX_ROWS:
        raise click.UsageError(f"--tp and --hidden make more than {MAX_ROWS} rows")

    def workspace_buffer_bytes(layout: Layout) -> int:
        limit = f"{backend}'s limit of {layout.max_request_bytes} bytes a buffer"
        if buffer_bytes:
            if buffer_bytes > layout.granted_bytes(layout.max_request_bytes):
                raise UsageError(f"--buffer-bytes is past {limit}")
            return buffer_bytes
        if allocation:
            if allocation < (smallest := layout.allocation_bytes(1)):
                raise UsageError(
                    f"--allocation is {allocation} bytes, and the smallest {backend} workspace "
                    f"takes {smallest}"
                )
            return min(layout.buffer_bytes(allocation), layout.max_request_bytes)
        shapes = [created_for] if created_for else product([max_tokens or 0], hidden)
        demands = [Demand(hidden_size, tokens, dtype) for tokens, hidden_size in shapes]
        plan = plan_workspace(_stock(layout) if created_for else layout, demands, cutoff_bytes=None)
        if plan.capped:
            raise UsageError(f"{max(demands)} needs more than {limit}")
        return plan.buffer_bytes

    rows = []
    for world_size in tp:
        settings: dict[str, Any] = {"granularity_bytes": granularity} if granularity else {}
        if backend == TrtllmLayout.backend:
            settings["fp32"] = dtype == "float32"
        layout = LAYOUTS[backend](world_size, **settings)
        capacity = Capacity(layout, workspace_buffer_bytes(layout))
        owners = capacity if max_tokens else replace(capacity, layout=_stock(layout))
        rows += [_describe(capacity, owners, hidden_size, dtype) for hidden_size in hidden]
    if as_json:
        print_json(rows)
    elif as_csv:
        writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(map(_flatten, rows))
    else:
        _print_for_people(rows)


def _stock(layout: Layout) -> Layout:
    """As FlashInfer itself sizes and checks the workspace: on trtllm, more strictly than fiar."""
    return replace(layout, tight=False) if isinstance(layout, TrtllmLayout) else layout


def _describe(capacity: Capacity, owners: Capacity, hidden: int, dtype: str) -> dict[str, Any]:
    """`owners` is the same buffer as its creator, FlashInfer or fiar, checks it."""
    usable = capacity.usable_tokens(hidden, dtype)
    auto = owners.auto_tokens(hidden, dtype)
    gap_starts = [1, *(span.stop for span in auto)]
    gap_stops = [*(span.start for span in auto), usable + 1]
    router = Router(capacity)
    spans = router.spans(hidden, dtype, usable * MAX_CHUNKS)
    return {
        "backend": capacity.layout.backend,
        "tp": capacity.layout.world_size,
        "hidden": hidden,
        "dtype": dtype,
        "buffer_bytes": capacity.buffer_bytes,
        "allocation_bytes": capacity.layout.allocation_bytes(capacity.buffer_bytes // 32 * 32),
        "auto": range_pairs(auto),
        "oneshot": range_pairs([capacity.tokens("oneshot", hidden, dtype)]),
        "twoshot": range_pairs([capacity.tokens("twoshot", hidden, dtype)]),
        "holes": range_pairs(map(range, gap_starts, gap_stops)),
        "usable_tokens": usable,
        "routes": [
            {"tokens": [span[0], span[-1]], "route": route.kind, "reason": route.reason}
            for span, route in spans
            if route.launches
        ],
    }


def _route_summary(routes: list[dict[str, Any]]) -> str:
    parts = [f"{format_pairs([span['tokens']])} {ROUTE_NAMES[span['route']]}" for span in routes]
    return ", ".join([*parts, "then the fallback"]) if parts else "the fallback"


def _flatten(row: dict[str, Any]) -> dict[str, Any]:
    # Spreadsheets would read 1-6 as a date.
    ranges = {key: format_pairs(row[key]).replace("-", "..") for key in _RANGE_KEYS}
    return row | ranges | {"routes": _route_summary(row["routes"])}


def _print_for_people(rows: list[dict[str, Any]]) -> None:
    click.echo(f"Tokens that one {rows[0]['backend']} launch takes, {rows[0]['dtype']}\n")
    cells = []
    for row in rows:
        sizes = row["buffer_bytes"], format_bytes(row["allocation_bytes"])
        tokens = format_pairs(row["auto"]), format_pairs(row["holes"]), row["usable_tokens"]
        cells.append([row["tp"], row["hidden"], *sizes, *tokens])
    print_table(["tp", "hidden", "buffer bytes", "allocation", "AUTO", "holes", "usable"], cells)
    click.echo("\nIn a hole, AUTO fails although one launch fits. fiar's routes:\n")
    print_table(
        ["tp", "hidden", "routes"],
        [[row["tp"], row["hidden"], _route_summary(row["routes"])] for row in rows],
    )

"""Times a whole decode step of a real vLLM on one GPU, with FlashInfer's all-reduce and with fiar.

The GPU runs the first of 8 tensor-parallel ranks, on random weights. Its peers' data is put in
place before each step. Both engines are on the GPU at once, and take turns.
"""

import json
import math
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import torch
from rich.console import Console
from rich.table import Table

from benchmarks.decode_step import engine
from benchmarks.decode_step.engine import MAX_TOKENS, MODELS, WEIGHTS, Measurement, Setup

ROUNDS = 3
# Of the final hidden states' norm. FP8 turns a difference of one bf16 rounding into one of its own.
TOLERANCES = dict.fromkeys(WEIGHTS, 0.25) | {"bf16": 0.05}
LEFT_OUT = """\
Left out:
- NVLink. Each hop is a pause of {wire_us:g} us inside fiar's kernel. FlashInfer's cannot pause, so
  the same is added to its time; "at least" adds nothing. Bandwidth is not modelled.
- Ranks that are late, the gather of the logits, and the host's work between steps.
- Peers' data is read from HBM, where real peers would leave it in L2.
- Stock fuses up to 64 tokens here, even where its default limit is lower.
- Two-shot sums come mostly from the peers, in parts that differ between the kernels. So results
  are compared under one-shot, and only checked to be finite under two-shot."""


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", type=click.Choice(list(MODELS)), default="llama-70b")
@click.option("--weights", type=click.Choice(list(WEIGHTS)), default="bf16")
@click.option(
    "--tokens", type=click.IntRange(1, MAX_TOKENS), multiple=True, default=(1, 4, 8, 16, 32, 64)
)
@click.option("--layers", type=click.IntRange(1), help="In place of the model's number.")
@click.option("--wire-us", type=click.FloatRange(0, 1000), default=3.0, help="Of one hop.")
@click.option("--engine-args", type=json.loads, default="{}", metavar="JSON", help="For vllm.LLM.")
@click.option("--output", type=click.File("w", lazy=False), help="For the rows, as JSON.")
def main(
    model: str,
    weights: str,
    tokens: tuple[int, ...],
    layers: int | None,
    wire_us: float,
    engine_args: dict[str, Any],
    output: Any,
) -> None:
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (9, 0):
        raise click.ClickException("this benchmark needs a GPU of capability 9.0 (Hopper) or later")
    layers = layers or MODELS[model]["num_hidden_layers"]
    setup = Setup(model, weights, layers, sorted(set(tokens)), wire_us, engine_args)
    rows = _run(setup)
    title = f"{model} at TP8, {weights}, {layers} layers, on {torch.cuda.get_device_name()}"
    table = Table(*rows[0], title=title, box=None)
    for row in rows:
        table.add_row(*("-" if value is None else str(value) for value in row.values()))
    Console(width=120).print(table)
    click.echo(LEFT_OUT.format(wire_us=wire_us))
    if output:
        json.dump({"title": title, "wire_us": wire_us, "rows": rows}, output, indent=1)
    if wrong := [row["tokens"] for row in rows if not row["correct"]]:
        raise click.ClickException(f"the results are wrong at {wrong} tokens")


def _run(setup: Setup) -> list[dict[str, Any]]:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        pools = {side: stack.enter_context(ProcessPoolExecutor(1, spawn)) for side in engine.SIDES}
        starts = [pools[side].submit(engine.start, side, setup, Path(scratch)) for side in pools]
        for start in starts:
            start.result()
        rows = []
        for tokens in setup.tokens:
            turns = [*pools.values()] * ROUNDS
            measured = [pool.submit(engine.measure, tokens).result() for pool in turns]
            rows.append(summarise(setup, tokens, measured[::2], measured[1::2]))
        return rows


def summarise(
    setup: Setup, tokens: int, stock: list[Measurement], fiar: list[Measurement]
) -> dict[str, Any]:
    """One row, from each side's rounds. The spread is that of the rounds' medians."""
    rounds_us = [[statistics.median(turn.steps_us) for turn in side] for side in (stock, fiar)]
    no_wire_us, fiar_us = map(statistics.median, rounds_us)
    stock_us = no_wire_us + setup.calls * stock[0].hops * setup.wire_us
    spread = max(max(times_us) / min(times_us) - 1 for times_us in rounds_us)
    expected, states = stock[0].states, torch.stack([turn.states for turn in fiar])
    error = ((states - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    is_comparable = stock[0].hops == fiar[0].hops == 1
    return {
        "tokens": tokens,
        "stock, no wire (us)": round(no_wire_us),
        "stock (us)": round(stock_us),
        "fiar (us)": round(fiar_us),
        "speed-up": round(stock_us / fiar_us, 3),
        "at least": round(no_wire_us / fiar_us, 3),
        "spread": round(spread, 3),
        "error": round(error, 4) if is_comparable else None,
        "correct": error < (TOLERANCES[setup.weights] if is_comparable else math.inf),
    }


if __name__ == "__main__":
    main()

"""Throughput and time per token against concurrency, for the two servers."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fiar.errors import UsageError


def plot_comparison(report: dict[str, Any], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4), layout="constrained")
    rate_axes, tpot_axes = figure.subplots(1, 2, sharex=True)
    for side in filter(report.get, ("stock", "fiar")):
        rows = report[side]["rows"]
        concurrencies, rates, tpots_ms = (
            [row[key] for row in rows] for key in ("concurrency", "tokens_per_s", "tpot_ms")
        )
        errors = [row["tokens_per_s"] * row["spread"] / 2 for row in rows]
        rate_axes.errorbar(concurrencies, rates, errors, fmt="o-", capsize=3, label=side)
        tpot_axes.plot(concurrencies, tpots_ms, "o-", label=side)
    ticks = [row["concurrency"] for row in report["stock"]["rows"]]
    for axes, label in (rate_axes, "output tokens/s"), (tpot_axes, "time per output token (ms)"):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set(xlabel="concurrent requests", ylabel=label, ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle(title, fontsize="medium")
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None

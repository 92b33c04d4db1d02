"""The plots of `fiar bench`, `fiar compare` and `fiar plan`. It needs the plot extra."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fiar.capacity import Capacity, format_bytes
from fiar.errors import UsageError
from fiar.output import format_pairs, printable

_POINTS = 1500
_SHADES = {"collective": "0.5", "chunked": "tab:olive"}


def save(figure: Figure, path: Path) -> None:
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def draw_bench(report: dict[str, Any], title: str) -> Figure:
    """Time against tokens: a panel per hidden size and mode, a line per implementation."""
    rows = report["rows"]
    panels = list(dict.fromkeys((row["hidden"], row["mode"]) for row in rows))
    names = list(dict.fromkeys(row["implementation"] for row in rows))
    figure = Figure(figsize=(max(4.2 * len(panels), 7), 4.2), layout="constrained")
    [panel_axes] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    for axes, panel in zip(panel_axes, panels, strict=True):
        for colour, name in enumerate(names):
            points = sorted(
                (row["tokens"], row["time_us"])
                for row in rows
                if (row["hidden"], row["mode"], row["implementation"]) == (*panel, name)
            )
            if points:
                style = ":" if name.startswith("floor") else "o-"
                axes.plot(*zip(*points, strict=True), style, color=f"C{colour}", ms=3, label=name)
        axes.set_xscale("log", base=2)
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.set(title="hidden {}, {}".format(*panel), xlabel="tokens")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    panel_axes[0].set_ylabel("microseconds per call")
    figure.suptitle("\n".join(filter(None, [title, report["note"]])), fontsize="medium")
    return figure


def draw_comparison(report: dict[str, Any], title: str) -> Figure:
    """Throughput and time per token against concurrency, for the two servers."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(title, fontsize="medium")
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
    return figure


def draw_plan(report: dict[str, Any], capacity: Capacity, stock: dict[str, Any] | None) -> Figure:
    """Bytes needed against tokens for each demand, with the buffers and the holes."""
    demands = report["demands"]
    figure = Figure(figsize=(11.5, 0.6 + 3.3 * len(demands)), layout="constrained")
    title = f"{printable(report['model'])[-80:]}, TP {report['tp']}: bytes needed in one buffer"
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("tokens")
    panels = figure.subplots(len(demands), squeeze=False, sharex=True)[:, 0]
    for axes, demand in zip(panels, demands, strict=True):
        _draw_needs(axes, demand, capacity)
        if stock and stock["buffer_bytes"] and stock["backend"] == report["backend"]:
            axes.axhline(stock["buffer_bytes"], color="tab:red", ls="--", label="stock's buffer")
        for hazard in stock["hazards"] if stock else ():
            if hazard["source"] == demand["source"]:
                label = f"stock: {hazard['effect']}"
                _shade(axes, hazard["tokens"], label, color="tab:red", fill=False, hatch="///")
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize="small", frameon=False)
    return figure


def _draw_needs(axes: Axes, demand: dict[str, Any], capacity: Capacity) -> None:
    """What the preferred strategy needs, with a point on each side of the crossover."""
    layout, shape = capacity.layout, (demand["hidden"], demand["dtype"])
    last, crossover = demand["routes"][-1]["tokens"][1], capacity.crossover_tokens(*shape)
    counts = {round(last ** (step / _POINTS)) for step in range(_POINTS + 1)}
    tokens = sorted(n for n in counts | {crossover, crossover + 1} if 1 <= n <= last)
    row_bytes = layout.row_bytes(*shape)
    needs = [layout.required_bytes(capacity.preferred(n, *shape), n, row_bytes) for n in tokens]
    axes.plot(tokens, needs, drawstyle="steps-mid", label="needed")
    axes.axhline(capacity.buffer_bytes, color="tab:green", linewidth=2, label="fiar's buffer")
    for route in demand["routes"]:
        if route["reason"] != "fits":
            label = route["route"] if route["route"] in _SHADES else "hole, other strategy"
            _shade(axes, [route["tokens"]], label, color=_SHADES.get(label, "tab:orange"))
    axes.set_title(f"{demand['source']}: hidden size {shape[0]}, {shape[1]}", loc="left")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:.0f}")
    axes.yaxis.set_major_formatter(lambda value, _: format_bytes(int(value)))
    axes.grid(alpha=0.25)


def _shade(axes: Axes, pairs: list[list[int]], name: str, **style: Any) -> None:
    for index, (first, last) in enumerate(pairs):
        label = None if index else f"{name}: {format_pairs(pairs)}"
        axes.axvspan(first - 0.5, last + 0.5, label=label, alpha=0.3, linewidth=0, **style)

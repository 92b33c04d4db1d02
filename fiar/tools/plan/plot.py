"""`fiar plan --plot`: bytes needed against tokens, with the buffer lines and the holes."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from fiar.capacity import Plan, format_bytes
from fiar.tools.options import require_drawable
from fiar.tools.output import format_pairs, printable
from fiar.tools.plan.text import own_stock

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_POINTS = 1500
_SHADES = {"collective": "0.5", "chunked": "tab:olive"}


def save_plot(path: Path, report: dict[str, Any], plan: Plan) -> None:
    require_drawable(path)
    draw(report, plan).savefig(path, dpi=130)


def draw(report: dict[str, Any], plan: Plan) -> "Figure":
    from matplotlib.figure import Figure

    demands, stock = report["demands"], own_stock(report)
    figure = Figure(figsize=(11.5, 0.6 + 3.3 * len(demands)), layout="constrained")
    title = f"{printable(report['model'])[-80:]}, TP {report['tp']}: bytes needed in one buffer"
    figure.suptitle(title, parse_math=False)
    figure.supxlabel("tokens")
    panels = figure.subplots(len(demands), squeeze=False, sharex=True)[:, 0]
    for axes, demand in zip(panels, demands, strict=True):
        _draw_needs(axes, demand, plan)
        if stock and stock["buffer_bytes"] and stock["backend"] == report["backend"]:
            axes.axhline(stock["buffer_bytes"], color="tab:red", ls="--", label="stock's buffer")
        for hazard in stock["hazards"] if stock else ():
            if hazard["source"] == demand["source"]:
                label = f"stock: {hazard['effect']}"
                _shade(axes, hazard["tokens"], label, color="tab:red", fill=False, hatch="///")
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize="small", frameon=False)
    return figure


def _draw_needs(axes: "Axes", demand: dict[str, Any], plan: Plan) -> None:
    """What the preferred strategy needs, with a point on each side of the crossover."""
    capacity, shape = plan.capacity, (demand["hidden"], demand["dtype"])
    last, crossover = demand["routes"][-1]["tokens"][1], capacity.crossover_tokens(*shape)
    counts = {round(last ** (step / _POINTS)) for step in range(_POINTS + 1)}
    tokens = sorted(n for n in counts | {crossover, crossover + 1} if 1 <= n <= last)
    row_bytes = plan.layout.row_bytes(*shape)
    needs = [
        plan.layout.required_bytes(capacity.preferred(n, *shape), n, row_bytes) for n in tokens
    ]
    axes.plot(tokens, needs, drawstyle="steps-mid", label="needed")
    axes.axhline(plan.buffer_bytes, color="tab:green", linewidth=2, label="fiar's buffer")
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


def _shade(axes: "Axes", pairs: list[list[int]], name: str, **style: Any) -> None:
    for index, (first, last) in enumerate(pairs):
        label = None if index else f"{name}: {format_pairs(pairs)}"
        axes.axvspan(first - 0.5, last + 0.5, label=label, alpha=0.3, linewidth=0, **style)

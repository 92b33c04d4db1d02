"""`fiar plan --plot`: bytes needed against tokens, with the buffer lines and the holes."""

from typing import TYPE_CHECKING, Any

from fiar.capacity import Capacity, Plan, format_bytes
from fiar.cli.output import format_pairs, printable
from fiar.errors import UsageError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_POINTS = 1500
_STOCK_COLOURS = ("tab:red", "tab:purple", "tab:brown")


def save_plot(path: str, report: dict[str, Any], plan: Plan) -> None:
    figure = draw(report, plan)
    try:
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def draw(report: dict[str, Any], plan: Plan) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise UsageError("--plot needs matplotlib: install fiar with its [plot] extra") from None
    demands = report["demands"]
    figure = Figure(figsize=(11.5, 0.6 + 3.3 * len(demands)), layout="constrained")
    title = f"{printable(report['model'])[-80:]}, TP {report['tp']}: bytes needed in one buffer"
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(len(demands), squeeze=False, sharex=True)[:, 0]
    last = max(demand["routes"][-1]["tokens"][1] for demand in demands)
    for axes, demand in zip(panels, demands, strict=True):
        _draw_needs(axes, demand, plan)
        _draw_stock(axes, demand, report)
        axes.set_xlim(0.9, last * 1.1)
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), fontsize="small", frameon=False)
    panels[-1].set_xlabel("tokens")
    return figure


def _draw_needs(axes: "Axes", demand: dict[str, Any], plan: Plan) -> None:
    last = demand["routes"][-1]["tokens"][1]
    axes.plot(*_curve(plan.capacity, demand, last), drawstyle="steps-mid", label="needed")
    label = f"fiar's buffer, {format_bytes(plan.buffer_bytes)}"
    axes.axhline(plan.buffer_bytes, color="tab:green", linewidth=2, label=label)
    for route in demand["routes"]:
        tokens = format_pairs([route["tokens"]])
        if route["route"] == "collective":  # and so is every later route
            first = route["tokens"][0]
            _shade(axes, [[first, last]], f"the engine's own all-reduce: from {first}", "0.5")
            break
        if route["route"] == "chunked":
            _shade(axes, [route["tokens"]], f"fiar sends chunks: {tokens}", "tab:olive")
        elif route["reason"] != "fits":
            _shade(axes, [route["tokens"]], f"hole, fiar swaps strategy: {tokens}", "tab:orange")
    axes.set_title(f"{demand['source']}: width {demand['hidden']}, {demand['dtype']}", loc="left")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:.0f}")
    axes.yaxis.set_major_formatter(lambda value, _: format_bytes(int(value)))
    axes.grid(alpha=0.25)


def _draw_stock(axes: "Axes", demand: dict[str, Any], report: dict[str, Any]) -> None:
    for stock, colour in zip(report["stock"], _STOCK_COLOURS, strict=False):
        name = f"stock {stock['vllm_version']}"
        hazards = [each for each in stock["hazards"] if each["source"] == demand["source"]]
        crashes = [each for each in hazards if each["effect"] == "crash"]
        made = crashes[0] if crashes else stock
        # Only the same backend's buffer compares with the curve.
        if (buffer_bytes := made["buffer_bytes"]) and made["backend"] == report["backend"]:
            label = f"{name}'s buffer, {format_bytes(buffer_bytes)}"
            axes.axhline(buffer_bytes, color=colour, linestyle="--", linewidth=1.2, label=label)
        for each in crashes[:1]:
            verb = "crashes" if each["when"] == "always" else "can crash"
            label = f"{name} {verb}: {format_pairs(each['tokens'])}"
            _shade(axes, each["tokens"], label, colour, fill=False, hatch="///", alpha=0.5)
        for each in [each for each in hazards if each["effect"] == "unfused"][:1]:
            label = f"{name} is unfused: {format_pairs(each['tokens'])}"
            _shade(axes, each["tokens"], label, colour, ymin=0.82, ymax=0.87, alpha=0.6)


def _curve(capacity: Capacity, demand: dict[str, Any], last: int) -> tuple[list[int], list[int]]:
    """What the preferred strategy needs, with a point on each side of the crossover."""
    layout, shape = capacity.layout, (demand["hidden"], demand["dtype"])
    crossover = capacity.crossover_tokens(*shape)
    counts = {round(last ** (step / _POINTS)) for step in range(_POINTS + 1)}
    tokens = sorted(n for n in counts | {crossover, crossover + 1} if 1 <= n <= last)
    row_bytes = layout.row_bytes(*shape)
    return tokens, [
        layout.required_bytes(capacity.preferred(n, *shape), n, row_bytes) for n in tokens
    ]


def _shade(axes: "Axes", pairs: list[list[int]], label: str, colour: str, **style: Any) -> None:
    style.setdefault("alpha", 0.25)
    style.update(color=colour, linewidth=0)
    for index, (first, last) in enumerate(pairs):
        axes.axvspan(first - 0.5, last + 0.5, label=None if index else label, **style)

"""Time against tokens: a panel for each width and mode, a line for each implementation."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fiar.errors import UsageError


def plot_report(report: dict[str, Any], title: str, path: Path) -> None:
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
        axes.set(title="width {}, {}".format(*panel), xlabel="tokens")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    panel_axes[0].set_ylabel("microseconds a call")
    figure.suptitle("\n".join(filter(None, [title, report["note"]])), fontsize="medium")
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None

"""`fiar compare`: the user's own server, without fiar and with it."""

import re
import shlex
import signal
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from fiar.capacity.units import parse_count
from fiar.errors import FiarError, UsageError
from fiar.output import paragraph, print_json, print_table, printable
from fiar.tools.compare.comparison import Comparison
from fiar.tools.compare.load import Load
from fiar.tools.options import (
    COUNT,
    PLOT_FILE,
    TIMEOUT,
    ListCommand,
    Parsed,
    json_option,
    require_drawable,
)

_FORMATS = {"tokens_per_s": ".1f", "spread": ".1%", "tpot_ms": ".2f", "acceptance_length": ".2f"}
_VERDICTS = {
    "faster": "Verdict: faster with fiar.",
    "slower": "Verdict: slower with fiar.",
    "mixed": "Verdict: faster with fiar at some concurrencies, and slower at others.",
    "within noise": "Verdict: the difference is within noise.",
    None: "No verdict: the comparison did not finish.",
}
_OUTPUTS = {
    True: "Greedy outputs agree, ties aside.",
    False: "Greedy outputs DIFFER, and not by a tie.",
    None: "Greedy outputs were not compared.",
}


def _parse_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^\s/]+\S*", text) or urlsplit(text).port == 0:
        raise UsageError(f"expected an address such as http://127.0.0.1:8000, not {text!r:.60}")
    return text.rstrip("/")


@click.command(
    "compare",
    cls=ListCommand,
    context_settings={"allow_interspersed_args": False, "show_default": True},
    epilog="\b\nExamples:\n"
    "  fiar compare -- vllm serve MODEL --tensor-parallel-size 8\n"
    "  fiar compare --concurrency 1 16 --plot compare.png -- ./serve.sh",
)
@click.argument("server", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option(
    "--concurrency",
    type=COUNT,
    multiple=True,
    default=(1, 8, 32),
    help="One or more numbers of requests in flight.",
)
@click.option(
    "--repeats",
    type=Parsed("n", partial(parse_count, minimum=2)),
    default=3,
    help="Runs of the client at each.",
)
@click.option("--input-len", type=COUNT, default=256, help="Tokens per prompt.")
@click.option("--output-len", type=COUNT, default=256, help="Tokens per answer.")
@click.option("--client-args", type=Parsed("text", shlex.split), help="More for the client.")
@click.option(
    "--url",
    type=Parsed("url", _parse_url),
    help="Where the server will listen; one in use is refused.  [default: as it logs]",
)
@click.option(
    "--timeout",
    "timeout_s",
    type=TIMEOUT,
    default=3600,
    help="Seconds for a start, and for a run of the client.",
)
@click.option("--plot", type=PLOT_FILE, help="Draw the result, as .png, .svg or .pdf.")
@json_option
def command(
    server: tuple[str, ...],
    concurrency: tuple[int, ...],
    repeats: int,
    input_len: int,
    output_len: int,
    client_args: list[str] | None,
    url: str | None,
    timeout_s: float,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Measure your server without fiar and with it.

    COMMAND starts vLLM or SGLang, directly or through a launcher.
    """
    if plot:
        require_drawable(plot)
    load = Load(tuple(sorted(set(concurrency))), repeats, input_len, output_len, client_args or [])
    comparison = Comparison(
        Path(tempfile.mkdtemp(prefix="fiar-compare-")),
        progress=lambda text: click.echo(printable(text), err=True),
    )
    # The server has a session of its own, so it would outlive a signal that is not handled here.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            before = signal.signal(number, signal.default_int_handler)
            click.get_current_context().call_on_close(partial(signal.signal, number, before))
    try:
        comparison.measure(server, load, url, timeout_s)
    except KeyboardInterrupt:
        raise FiarError(f"interrupted; what was measured is in {comparison.folder}") from None
    finally:
        report = comparison.report()
        if report["stock"]:
            (print_json if as_json else _print_for_people)(report)
        if plot and report["stock"] and report["stock"]["rows"]:
            from fiar.tools import plots

            plots.save(plots.draw_comparison(report, _VERDICTS[report["verdict"]]), plot)
    if report["outputs_agree"] is False:
        raise FiarError("the two servers' greedy outputs differ")


def _print_for_people(report: dict[str, Any]) -> None:
    runs = {side: report[side] for side in ("stock", "fiar") if report[side]}
    gains = {
        ("fiar", gain["concurrency"]): f"{gain['speedup']:.2f}x, {gain['verdict']}"
        for gain in report["gains"]
    }
    loads, servers = [], []
    for side, run in runs.items():
        kv_cache, share = _figure(run["kv_cache_tokens"], "d"), _figure(run["fiar_share"], ".1%")
        servers.append([side, f"{run['startup_s']:.1f}", kv_cache, share])
        for row in run["rows"]:
            figures = (_figure(row[key], spec) for key, spec in _FORMATS.items())
            against_stock = gains.get((side, row["concurrency"]), "")
            loads.append([row["concurrency"], side, *figures, against_stock])
    print_table(
        ["concurrency", "server", "tokens/s", "spread", "TPOT (ms)", "acceptance", "against stock"],
        sorted(loads, key=lambda cells: cells[0]),
    )
    click.echo()
    print_table(["server", "start-up (s)", "KV cache (tokens)", "collectives on fiar"], servers)
    click.echo(f"\n{_OUTPUTS[report['outputs_agree']]}\n{_VERDICTS[report['verdict']]}")
    paragraph(f"The logs and compare.json are in {report['folder']}")


def _figure(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)

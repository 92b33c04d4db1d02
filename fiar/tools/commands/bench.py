"""`fiar bench`: fiar and its baselines, timed side by side, with every row checked."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from fiar.bench.sweep import DEFAULT_TOKENS, HALVES, MODELS, Sweep, layer_shapes
from fiar.capacity import element_bytes, format_bytes
from fiar.capacity.units import GIB
from fiar.errors import UsageError
from fiar.files import require_writable
from fiar.output import print_json, printable
from fiar.tools.bench_table import print_table, title
from fiar.tools.options import (
    COUNT,
    PLOT_FILE,
    ListCommand,
    backend_option,
    dtype_option,
    json_option,
    rank_options,
    require_drawable,
)

MAX_INPUT_BYTES = GIB
_PROFILE_TOKENS = (*DEFAULT_TOKENS, 512, 1024, 2048)
_LAYER_MODELS, _LAYER_TOKENS = ("llama-70b", "deepseek-v3"), (1, 8, 32, 64)
_HIDDEN, _LOGITS_HIDDEN = 7168, 16032  # the latter is Llama 3's vocabulary over 8 ranks
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(
    "bench",
    cls=ListCommand,
    epilog="\b\nExamples:\n  fiar bench --nproc 2 --tokens 1 8 56\n"
    "  fiar bench --method solo --tp 8 --hidden 4096 7168 --plot solo.png\n"
    "  mpirun -n 8 fiar bench --save-profile rack.json",
)
@rank_options
@click.option("--tokens", type=COUNT, multiple=True, help="[default: 1 2 4 ... 256]")
@click.option(
    "--hidden",
    type=COUNT,
    multiple=True,
    help=f"Hidden sizes.  [default: {_HIDDEN}, and {_LOGITS_HIDDEN} with all_gather_last]",
)
@dtype_option
@backend_option
@click.option(
    "--mode", type=click.Choice(["eager", "graph"]), help="[default: both on a GPU, else eager]"
)
@click.option(
    "--method",
    type=click.Choice(["ranks", "solo", "concurrent", "layer"]),
    default="ranks",
    show_default=True,
    help="Real ranks; or, on one GPU and without the wire, one rank alone or all at once; "
    "or the time that a call adds to a model's layer.",
)
@click.option("--tp", type=COUNT, help="The ranks that one GPU stands for.  [default: 8]")
@click.option("--pdl", is_flag=True, help="Programmatic dependent launch, with early release.")
@click.option("--gemm", is_flag=True, help="With solo: a GEMM before and after each call.")
@click.option(
    "--pattern",
    default="norm",
    show_default=True,
    help=f"norm, sum, {', '.join(HALVES)}; or with solo any: nvfp4, moe+fp8...",
)
@click.option(
    "--model",
    "models",
    multiple=True,
    help=f"With layer: {', '.join(MODELS)}, or any config.json.  [default: llama-70b deepseek-v3]",
)
@click.option(
    "--weights",
    type=click.Choice(["same", "fp8", "fp8-block"]),
    help="With layer on one GPU: in --dtype, or FP8 by channel or by block.  [default: same]",
)
@click.option(
    "--wire-us",
    type=click.FloatRange(0, 100),
    help="With layer on one GPU: the simulated latency of a hop.  [default: 3]",
)
@click.option("--repeats", type=click.IntRange(1, 1000), default=21, show_default=True)
@click.option("--plot", type=PLOT_FILE, help="Also draw the times, as .png, .svg or .pdf.")
@click.option("--save-profile", type=_FILE, help="Find the fastest routes, and save them here.")
@json_option
def command(
    nproc: int | None,
    device: str | None,
    timeout_s: float,
    tokens: tuple[int, ...],
    hidden: tuple[int, ...],
    dtype: str,
    backend: str,
    mode: str | None,
    method: str,
    tp: int | None,
    pdl: bool,
    gemm: bool,
    pattern: str,
    models: tuple[str, ...],
    weights: str | None,
    wire_us: float | None,
    repeats: int,
    plot: Path | None,
    save_profile: Path | None,
    as_json: bool,
) -> None:
    """Time fiar's calls against every baseline that can run here.

    --backend narrows only fiar's rows. For an all-gather or a reduce-scatter, --tokens counts the
    rows per rank.
    """
    if method == "layer":
        if hidden or plot:
            raise UsageError(
                "--method layer takes neither --hidden nor --plot: --model gives the hidden sizes"
            )
        models, tokens = models or _LAYER_MODELS, tokens or _LAYER_TOKENS
        hidden = tuple(layer_shapes(name, 1).hidden for name in models)
    elif models or weights or wire_us is not None:
        raise UsageError("--model, --weights and --wire-us go with --method layer")
    sweep = Sweep(
        tokens=tokens or (_PROFILE_TOKENS if save_profile else DEFAULT_TOKENS),
        hidden=hidden or (_LOGITS_HIDDEN if pattern == "all_gather_last" else _HIDDEN,),
        dtype=dtype,
        modes=(mode,) if mode else ("eager", "graph"),
        backend=backend,
        pdl=pdl,
        gemm=gemm,
        repeats=repeats,
        timeout_s=timeout_s,
        pattern=pattern,
        models=models,
        weights=weights or "same",
        wire_us=3 if wire_us is None else wire_us,
    )
    _refuse_bad_sweep(sweep, method, tp, save_profile)
    if plot:
        require_drawable(plot)
    if save_profile:
        require_writable(save_profile)
    from fiar.bench.concurrent import give_each_stream_a_queue
    from fiar.bench.job import run_bench
    from fiar.tools.ranks import run_on_ranks

    if method == "concurrent":
        give_each_stream_a_queue()
    job = partial(run_bench, sweep=sweep, method=method, tp=tp or 8, for_profile=bool(save_profile))
    report, should_print = run_on_ranks(job, nproc, device, timeout_s)
    is_right = not any(row["wrong"] for row in report["rows"])
    if should_print:
        (print_json if as_json else print_table)(report)
        if plot:
            from fiar.tools.plots import draw_bench, save

            save(draw_bench(report, title(report)), plot)
        if save_profile and is_right:
            _save_profile(report, save_profile)
    if not is_right:
        raise SystemExit(1)


def _refuse_bad_sweep(sweep: Sweep, method: str, tp: int | None, save_profile: Path | None) -> None:
    row_bytes = [hidden * element_bytes(sweep.dtype) for hidden in sweep.hidden]
    one_gpu, is_half = method != "ranks", sweep.pattern in HALVES
    row_unit_bytes = 16 if is_half else 128
    for is_bad, problem in (
        (
            sweep.largest_input_bytes > MAX_INPUT_BYTES,
            f"--tokens and --hidden make an input of more than {format_bytes(MAX_INPUT_BYTES)}",
        ),
        (tp and not one_gpu, "--tp goes with --method solo or concurrent. Real ranks need --nproc"),
        (sweep.gemm and method != "solo", "--gemm goes with --method solo"),
        (
            method == "ranks" and sweep.pattern not in ("norm", "sum", *HALVES),
            f"--pattern must be norm, sum, {', '.join(HALVES)}; --method solo takes others too",
        ),
        (
            method in ("concurrent", "layer") and sweep.pattern != "norm",
            "--pattern goes with --method ranks or solo",
        ),
        (sweep.pattern != "norm" and save_profile, "--pattern does not go with --save-profile"),
        (sweep.pattern != "norm" and sweep.gemm, "--pattern does not go with --gemm"),
        (sweep.pdl and method == "concurrent", "--pdl does not go with --method concurrent"),
        (one_gpu and save_profile, "--save-profile needs real ranks: one GPU leaves out the wire"),
        (one_gpu and "graph" not in sweep.modes, f"--method {method} times graphs only"),
        (
            method in ("solo", "concurrent") and sweep.backend not in ("auto", "cuda"),
            f"--method {method} runs backend cuda",
        ),
        (method == "concurrent" and (tp or 0) > 16, "--method concurrent takes at most --tp 16"),
        (
            one_gpu and any(size % row_unit_bytes or size > 65536 for size in row_bytes),
            f"--method {method} needs rows of a multiple of {row_unit_bytes} bytes, up to 64 KiB",
        ),
    ):
        if is_bad:
            raise UsageError(problem)


def _save_profile(report: dict[str, Any], path: Path) -> None:
    from fiar.capacity.profile import Profile, Tuning, save_profile

    tunings = tuple(Tuning(**fields) for fields in report["tunings"])
    save_profile(Profile(report["topology"], tunings), path)
    click.echo(f"Saved {printable(str(path))}: the fastest is {tunings[0].backend}", err=True)

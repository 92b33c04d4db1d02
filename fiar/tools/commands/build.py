"""`fiar build`: compiles the kernels ahead, as for a container image."""

from itertools import product
from typing import Any

import click

from fiar.capacity import CudaLayout
from fiar.capacity.units import DTYPE_NAMES, parse_capability
from fiar.errors import UsageError
from fiar.kernels.cache import configured_folder
from fiar.output import print_json, printable
from fiar.tools.options import COUNT, DTYPE, ListCommand, Parsed, json_option

_OLDEST_CAPABILITY = (8, 0)  # bfloat16


@click.command(
    "build",
    cls=ListCommand,
    epilog="\b\nExample:\n  fiar build --tp 4 8 --capability 10.0",
)
@click.option("--tp", type=COUNT, multiple=True, help="World sizes to build the GPU kernel for.")
@click.option(
    "--capability",
    "capabilities",
    type=Parsed("x.y", parse_capability),
    multiple=True,
    help="Compute capabilities: 9.0 for Hopper, 10.0 for GB200.  [default: this host's GPUs]",
)
@click.option(
    "--pattern",
    "patterns",
    multiple=True,
    help="Such as nvfp4 or moe+norm, or all. sum and norm are always built.  [default: fp8]",
)
@click.option("--dtype", "dtypes", type=DTYPE, multiple=True, help="[default: all three]")
@click.option("--gemm", is_flag=True, help="Also the GEMM, and the calls that follow it.")
@json_option
def command(
    tp: tuple[int, ...],
    capabilities: tuple[tuple[int, int], ...],
    patterns: tuple[str, ...],
    dtypes: tuple[str, ...],
    gemm: bool,
    as_json: bool,
) -> None:
    """Compile the CPU kernel, and with --tp the GPU kernel, into the cache. It needs no GPU."""
    flags = {"--capability": capabilities, "--pattern": patterns, "--dtype": dtypes, "--gemm": gemm}
    if not tp and (given := next(filter(flags.get, flags), None)):
        raise UsageError(f"{given} goes with --tp: the GPU kernel is built for a world size")
    for world_size in tp:
        CudaLayout(world_size)  # refuses a size that the kernel does not take
    if tp and min(capabilities := capabilities or _local_capabilities()) < _OLDEST_CAPABILITY:
        raise UsageError("--capability must be 8.0 or more")
    from fiar.kernels import loader

    path = loader.build_host()
    if path.parent != configured_folder():  # it went to the temporary folder, which no image keeps
        raise UsageError(f"cannot write to {configured_folder()}. Set FIAR_CACHE_DIR")
    built: list[dict[str, Any]] = [
        {"kernel": "host", "tp": None, "capability": None, "path": str(path)}
    ]
    for (major, minor), world_size in dict.fromkeys(product(capabilities, tp)):
        from fiar.backends.cuda_variants import build_ahead
        from fiar.gemm.kernel import build_gemms

        names = ("sum", "norm", *(patterns or ("fp8",)))
        libraries = build_ahead(world_size, (major, minor), names, dtypes or DTYPE_NAMES, gemm)
        for dtype in (dtypes or DTYPE_NAMES) if gemm else ():
            libraries += build_gemms(world_size, (major, minor), dtype)
        paths = list(map(str, libraries))
        kernel = {"kernel": "cuda", "tp": world_size, "capability": f"{major}.{minor}"}
        built.append({**kernel, "path": paths[0], "paths": paths})
    if as_json:
        print_json(built)
        return
    for entry in built:
        target = f" for TP{entry['tp']} on {entry['capability']}" if entry["tp"] else ""
        more = f" and {len(entry['paths']) - 1} more" if entry["tp"] else ""
        click.echo(printable(f"{entry['kernel']}{target}: {entry['path']}{more}"))


def _local_capabilities() -> tuple[tuple[int, int], ...]:
    import torch

    if not torch.cuda.is_available():
        raise UsageError("there is no GPU to ask. Give --capability, such as 10.0 for GB200")
    return tuple(map(torch.cuda.get_device_capability, range(torch.cuda.device_count())))

"""The job behind `fiar bench`: runs a method, and labels the result with what it can show."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress

from fiar.bench.baselines.collective import has_nccl
from fiar.bench.concurrent import run_concurrent
from fiar.bench.harness import Run
from fiar.bench.layer import run_layer
from fiar.bench.ranks import run_ranks
from fiar.bench.solo import run_solo
from fiar.bench.sweep import Sweep
from fiar.bench.tuning import derive_tunings
from fiar.bench.versions import installed_versions, package_version
from fiar.bench.workspaces import require_multicast_stores
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import describe_topology, most_ranks_on_a_gpu, read_topology
from fiar.errors import UsageError

_METHODS = {"ranks": run_ranks, "solo": run_solo, "concurrent": run_concurrent, "layer": run_layer}
_NOTES = {
    "solo": "One rank whose peers' data is already there. This leaves out the wire.",
    "concurrent": "All ranks on one GPU at once, a stream each. This leaves out the wire.",
    "layer": "One rank whose peers' data is already there. Any wire is simulated.",
    "shared": "The ranks take turns on one GPU, so these times show only its scheduler.",
}


def run_bench(
    group: dist.ProcessGroup,
    device: torch.device,
    *,
    sweep: Sweep,
    method: str,
    tp: int,
    for_profile: bool,
) -> dict[str, Any]:
    """`tp` is the number of ranks that the one-GPU methods stand in for."""
    store_group = StoreGroup.of(group, sweep.timeout_s)
    topologies = store_group.all_gather(read_topology(device, sweep.timeout_s))
    shares_gpu = most_ranks_on_a_gpu(topologies) > 1
    has_ranks = method == "ranks" or (method == "layer" and group.size() > 1)
    if method == "layer" and device.type != "cuda":
        raise UsageError("--method layer needs a GPU")
    if has_ranks and sweep.weights != "same":
        raise UsageError("--weights goes with one process, which stands for --tp ranks")
    if not has_ranks and (device.type != "cuda" or group.size() > 1):
        raise UsageError(f"--method {method} needs a GPU, and runs as one process")
    if not has_ranks and method != "concurrent":
        require_multicast_stores(device)
    if for_profile and (shares_gpu or group.size() == 1):
        raise UsageError("--save-profile needs several ranks, and a GPU for each if they use GPUs")
    if device.type == "cpu" and "eager" not in sweep.modes:
        raise UsageError("--mode graph needs a GPU")
    ranks = group.size() if has_ranks else tp
    with ExitStack() as stack, _progress_bar(shown=group.rank() == 0) as progress:
        run = Run(method, sweep, ranks, group, store_group, device, progress, stack)
        rows = run_ranks(run, each_strategy=True) if for_profile else _METHODS[method](run)
    listed = [{"implementation": name, "reason": reason} for name, reason in run.skipped.items()]
    report = {
        "method": method,
        "note": _NOTES.get("shared" if shares_gpu else "" if has_ranks else method),
        "world_size": ranks,
        "topology": describe_topology(topologies),
        "pdl": sweep.pdl,
        "gemm": sweep.gemm,
        "pattern": sweep.pattern,
        "versions": _versions(),
        "rows": rows,
        "skipped": listed if method == "layer" else run.skipped,
    }
    if for_profile:
        report["tunings"] = [asdict(tuning) for tuning in derive_tunings(rows, ranks)]
    return report


def _versions() -> dict[str, str]:
    versions = installed_versions() | {"sglang": package_version("sglang")}
    if has_nccl():
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return {name: version for name, version in versions.items() if version}


@contextmanager
def _progress_bar(shown: bool) -> Iterator[Callable[[int, int], None]]:
    console = Console(stderr=True)
    hidden = not (shown and console.is_terminal)
    # No refresh thread: it would take the interpreter from the calls being timed.
    with Progress(console=console, transient=True, auto_refresh=False, disable=hidden) as bar:
        task = bar.add_task("Timing", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)

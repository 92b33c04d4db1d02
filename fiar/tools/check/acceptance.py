"""The job behind `fiar report`: doctor, then a check and a soak of each backend, then bench."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fiar.bench.job import run_bench
from fiar.bench.sweep import Sweep
from fiar.bench.workspaces import require_multicast_stores
from fiar.capacity.units import DTYPE_NAMES
from fiar.distributed.store import StepFailed, StoreGroup
from fiar.errors import FiarError, UsageError
from fiar.files import require_writable, write_json
from fiar.tools.check.doctor import diagnose
from fiar.tools.check.selfcheck import run_check
from fiar.tools.check.soak import run_soak

FORMAT, VERSION = "fiar-report", 1
SOLO_RANKS = 8


def run_report(
    group: dist.ProcessGroup,
    device: torch.device,
    *,
    path: Path,
    backends: Sequence[str],
    sweep: Sweep,
    soak_s: float,
    solo: bool = False,
) -> dict[str, Any]:
    """Rank 0 saves before each step, so a job that hangs or dies leaves what it found."""
    if solo and (device.type != "cuda" or group.size() > 1):
        raise UsageError("--solo needs a GPU, and runs as one process")
    if solo:
        require_multicast_stores(device)
    store_group = StoreGroup.of(group, sweep.timeout_s)
    report: dict[str, Any] = {"format": FORMAT, "version": VERSION, "ok": False}
    try:
        with store_group.propagating_errors("the report's file"):
            if store_group.rank == 0:  # other hosts need not have the folder
                require_writable(path)
    except StepFailed as failure:
        raise UsageError(failure.reasons[0]) from failure

    def save() -> None:
        if store_group.rank == 0:
            write_json(report, path, "report")

    @contextmanager
    def step(name: str) -> Iterator[None]:
        if store_group.rank == 0:
            print(f"Running {name}", file=sys.stderr)
        report["unfinished"] = name
        save()
        try:
            yield
        except Exception as error:
            report["error"] = str(error) if isinstance(error, FiarError) else repr(error)
            save()
            raise
        report["unfinished"] = None

    with step("doctor"):
        report["doctor"] = diagnose(group, device, backends=backends, timeout_s=sweep.timeout_s)
    verdicts = report["doctor"]["backends"]
    usable = [verdict["name"] for verdict in verdicts if verdict["usable"]]
    checks, soaks = report["check"], report["soak"] = {}, {}
    for name in usable:
        shared: dict[str, Any] = {
            "backend": name,
            "hidden": sweep.hidden[0],
            "timeout_s": sweep.timeout_s,
        }
        with step(f"the check of {name}"):
            checks[name] = run_check(
                group, device, dtypes=DTYPE_NAMES, max_workspace_bytes=None, **shared
            )
        with step(f"the soak of {name}"):
            soaks[name] = run_soak(group, device, duration_s=soak_s, **shared)
    with step("bench"):
        method = "solo" if solo else "ranks"
        bench = run_bench(
            group, device, sweep=sweep, method=method, tp=SOLO_RANKS, for_profile=False
        )
    report["bench"] = bench
    rows = [*bench["rows"], *soaks.values()]
    rows += [row for check in checks.values() for row in check["rows"]]
    failed_self_test = any(verdict["failed_self_test"] for verdict in verdicts)
    report["ok"] = bool(usable) and not failed_self_test and not any(r["wrong"] for r in rows)
    save()
    return report

"""Runs a command's job on every rank: those of a launcher, or local ones started for it."""

import ctypes
import io
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.multiprocessing

from fiar.distributed import bootstrap, mpi
from fiar.distributed.store import RanksMissing, StepFailed
from fiar.errors import FiarError, PeerError, UsageError

Result = TypeVar("Result")
Job = Callable[[dist.ProcessGroup, torch.device], Result]

_GRACE_S = 1.0  # for the other local ranks to end by themselves once one has failed


def run_on_ranks(
    job: Job[Result], nproc: int | None, device: str | None, timeout_s: float
) -> tuple[Result, bool]:
    """The job's result, and whether this is the one process that should print it."""
    with _stdout_to_stderr():
        if not bootstrap.is_launched():
            if nproc is None:
                group = bootstrap.init(device=device, timeout_s=timeout_s)
                return _run(job, group, device), True
            return _run_locally(job, nproc, device, timeout_s), True
        if nproc is not None:
            raise UsageError("--nproc starts ranks of its own. Leave it out under a launcher")
        try:
            # A rank that waits in MPI or on the GPU would never get to raise KeyboardInterrupt.
            with _handling(signal.SIGINT, signal.SIG_DFL):
                group = bootstrap.init(device=device, timeout_s=timeout_s)
                return _run(job, group, device), group.rank() == 0
        except Exception as error:
            if not _is_known_to_all(error):
                mpi.abort_at_exit()
            raise


def _is_known_to_all(error: Exception) -> bool:
    return isinstance(error, UsageError | StepFailed) or isinstance(error.__cause__, StepFailed)


def _run(job: Job[Result], group: dist.ProcessGroup, device: str | None) -> Result:
    on_gpu = device != "cpu" and torch.cuda.is_available()
    local = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    torch.set_num_threads(1)  # as torchrun does: the ranks are the parallelism
    result = job(group, local)
    dist.destroy_process_group()
    return result


def _run_locally(job: Job[Result], nproc: int, device: str | None, timeout_s: float) -> Result:
    """Forks, so torch is imported once. This process must not have touched CUDA."""
    with (
        _handling(signal.SIGTERM, lambda number, _: sys.exit(128 + number)),
        tempfile.TemporaryDirectory(prefix="fiar-") as folder,
    ):
        arguments = (job, nproc, device, timeout_s, Path(folder))
        ranks = torch.multiprocessing.start_processes(
            _local_rank, arguments, nproc, join=False, start_method="fork"
        )
        try:
            while not ranks.join(grace_period=_GRACE_S):
                pass
        except torch.multiprocessing.ProcessExitedException as ending:
            raise _root_cause(ending, Path(folder)) from None
        finally:
            for process in ranks.processes:
                process.kill()
            for process in ranks.processes:
                process.join()
        return pickle.loads(Path(folder, "result").read_bytes())


def _root_cause(ending: torch.multiprocessing.ProcessExitedException, folder: Path) -> FiarError:
    rank = ending.error_index
    if not (folder / f"error-{rank}").exists():
        cause = ending.signal_name or f"exit status {ending.exit_code}"
        return PeerError(f"rank {rank} died ({cause})", [rank])
    errors = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("error-*"))]
    # A rank's own error explains the others' reports that it is missing.
    return min(errors, key=lambda error: isinstance(error, PeerError | RanksMissing))


def _local_rank(
    rank: int, job: Job[Any], nproc: int, device: str | None, timeout_s: float, folder: Path
) -> None:
    # torch has SIGINT sent here if the parent dies. It must end even a rank that waits on the GPU.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    try:
        local = bootstrap.pick_device(device, rank)
        store = dist.FileStore(str(folder / "store"), -1)
        result = _run(job, bootstrap.join(store, rank, nproc, local, timeout_s), device)
    except Exception as error:
        report = error
        if not isinstance(error, FiarError):
            report = FiarError(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}")
        partial = folder / f"partial-{rank}"  # this rank may be killed at any moment
        partial.write_bytes(pickle.dumps(report))
        partial.replace(folder / f"error-{rank}")
        sys.stderr.flush()
        os._exit(1)  # gloo's destructor would wait for calls that cannot finish
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


@contextmanager
def _handling(number: signal.Signals, handler: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, signal.SIG_DFL if before is None else before)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """gloo, NCCL and compilers write to standard output, which is kept for the report."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
        _retry_short_writes()


def _retry_short_writes() -> None:
    """Open MPI gives ranks a terminal, where a signal can cut a write short. With PYTHONUNBUFFERED,
    which containers often set, Python would drop the rest of the report."""
    stream = sys.__stdout__
    if stream and stream is sys.stdout and isinstance(stream.buffer, io.FileIO):
        sys.stdout = open(1, "w", 1, stream.encoding, stream.errors, closefd=False)  # noqa: SIM115

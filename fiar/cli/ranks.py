"""Runs a command's job on every rank: those of a launcher, or local ones started for it."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.multiprocessing

from fiar.cluster import bootstrap
from fiar.errors import FiarError, PeerError, UsageError

Result = TypeVar("Result")
Job = Callable[[dist.ProcessGroup, torch.device], Result]


class Outcome(NamedTuple, Generic[Result]):
    result: Result
    should_print: bool  # true in one process of the job


def run_on_ranks(
    job: Job[Result], nproc: int | None, device: str | None, timeout_s: float
) -> Outcome[Result]:
    with _stdout_to_stderr():
        if nproc is None:
            group = bootstrap.init(device=device, timeout_s=timeout_s)
            return Outcome(_run(job, group, device), group.rank() == 0)
        if bootstrap.is_launched():
            raise UsageError("--nproc starts ranks of its own. Leave it out under a launcher")
        return Outcome(_run_locally(job, nproc, device, timeout_s), True)


def _run(job: Job[Result], group: dist.ProcessGroup, device: str | None) -> Result:
    on_gpu = device != "cpu" and torch.cuda.is_available()
    local = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    torch.set_num_threads(1)  # as torchrun does: the ranks are the parallelism
    result = job(group, local)
    dist.destroy_process_group()
    return result


def _run_locally(job: Job[Result], nproc: int, device: str | None, timeout_s: float) -> Result:
    """Forks, so torch is imported once. This process must not have touched CUDA."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory(prefix="fiar-") as folder:
        arguments = (job, nproc, device, timeout_s, Path(folder))
        ranks = torch.multiprocessing.start_processes(
            _local_rank, arguments, nproc, join=False, start_method="fork"
        )
        try:
            while not ranks.join():
                pass
        except torch.multiprocessing.ProcessExitedException as error:
            errors = sorted(Path(folder).glob("error-*"))
            if errors and not error.signal_name:
                raise pickle.loads(
                    Path(folder, f"error-{error.error_index}").read_bytes()
                ) from None
            cause = error.signal_name or f"exit status {error.exit_code}"
            raise PeerError(
                f"rank {error.error_index} died ({cause})", [error.error_index]
            ) from None
        finally:
            for process in ranks.processes:
                process.kill()
                process.join()
        return pickle.loads(Path(folder, "result").read_bytes())


def _local_rank(
    rank: int, job: Job[Any], nproc: int, device: str | None, timeout_s: float, folder: Path
) -> None:
    try:
        local = bootstrap.pick_device(device, rank)
        group = bootstrap.join(
            dist.FileStore(str(folder / "store"), -1), rank, nproc, local, timeout_s
        )
        result = _run(job, group, device)
    except FiarError as error:
        (folder / f"error-{rank}").write_bytes(pickle.dumps(error))
        sys.exit(1)
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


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
        os.dup2(saved, 1)
        os.close(saved)

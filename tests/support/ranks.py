"""Runs a function on several ranks, as real processes or as threads."""

import os
import pickle
import signal
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from fiar.distributed import bootstrap
from tests.support.forks import context

NO_RESULT = "no result"


def run_ranks(world_size, function, *args, device="cpu", lost=(), env=None, timeout_s=300):
    """Each rank's `function(group, *args)`, which must be importable and return a picklable value.

    Ranks in `lost` are expected to die or freeze: they are killed at the end, and give NO_RESULT.
    """
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
        shared = (world_size, function, args, device, environment, Path(folder))
        processes = [context.Process(target=_rank, args=(r, *shared)) for r in range(world_size)]
        try:
            for process in processes:
                process.start()
            _wait(processes, lost, Path(folder), timeout_s)
        finally:
            for process in processes:
                if process.is_alive():
                    os.kill(process.pid, signal.SIGKILL)
                    process.join()
        files = [Path(folder, f"result-{rank}") for rank in range(world_size)]
        return [pickle.loads(file.read_bytes()) if file.exists() else NO_RESULT for file in files]


def _wait(processes, lost, folder, timeout_s):
    deadline = time.monotonic() + timeout_s
    awaited = {rank: process for rank, process in enumerate(processes) if rank not in lost}
    while any(process.is_alive() for process in awaited.values()):
        assert time.monotonic() < deadline, f"ranks still running after {timeout_s} s"
        if any(process.exitcode for process in awaited.values()):
            break
        time.sleep(0.02)
    tracebacks = [path.read_text() for path in sorted(folder.glob("error-*"))]
    codes = {rank: process.exitcode for rank, process in awaited.items()}
    assert not any(codes.values()), f"exit codes {codes}\n" + "\n".join(tracebacks)


def _rank(rank, world_size, function, args, device, environment, folder):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(str(folder / "store"), -1)
        group = bootstrap.join(store, rank, world_size, bootstrap.pick_device(device, rank), 240)
        (folder / f"result-{rank}").write_bytes(pickle.dumps(function(group, *args)))
    except BaseException:
        (folder / f"error-{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def run_threads(world_size, function, *args):
    """As run_ranks, in this process. For backends whose device is a stand-in."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()

    def rank(index):
        group = dist.ProcessGroup(store, index, world_size)
        gloo = dist.ProcessGroupGloo(store, index, world_size, timedelta(seconds=120))
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        return function(group, *args)

    with ThreadPoolExecutor(world_size) as pool:
        futures = [pool.submit(rank, index) for index in range(world_size)]
    errors = [future.exception() for future in futures if future.exception()]
    if errors:
        raise ExceptionGroup("ranks failed", errors)
    return [future.result() for future in futures]

"""What the ranks of launched jobs do. Each writes what it saw to FOLDER/result-RANK."""

import json
import os
import socket
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch
import torch.distributed as dist

import fiar
from fiar.bench.cases import EPS, Case
from fiar.distributed import launchers

DEMANDS = [fiar.Demand(256, 8, "float32")]
LAUNCH = launchers.detect()


def survey(group):
    """The job's ranks that are in `group`, as a sum shows them, and a checked fused call."""
    with fiar.AllReduce(group, DEMANDS) as ar:
        members = ar.all_reduce(torch.eye(256)[LAUNCH.rank]).nonzero().flatten().tolist()
        case = Case.random(ar.world_size, 7, 256, torch.float32, ar.device, seed=1)
        result = ar.all_reduce_rmsnorm(case.input_of(ar.rank), case.weight, case.residual, EPS)
        return {
            "rank": dist.get_rank(group),
            "members": members,
            "backend": ar.backend,
            "passed_over": ar.passed_over,
            "wrong": case.wrong(*result, exact=ar.backend == "host"),
        }


def world(folder):
    group = fiar.init()
    seen = {"launch": asdict(LAUNCH), "host": socket.gethostname(), **survey(group)}
    seen["reused"] = fiar.init() is group is dist.group.WORLD
    seen["shared_memory"] = os.stat("/dev/shm").st_dev
    dist.destroy_process_group()
    seen["again"] = survey(fiar.init())["members"]
    return seen


def communicators(folder):
    from mpi4py import MPI

    everyone, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
    pair = everyone.Split(rank // 2, rank)
    first = fiar.init(pair)
    return {
        "pair": survey(first),
        "pair_reused": fiar.init(pair.Dup()) is first,
        # Ranks 0 and 3 hold the same places in this as in their pairs.
        "crossed": survey(fiar.init(everyone.Split(rank in (0, 3), rank))),
        "reversed": survey(fiar.init(everyone.Split(0, -rank))),
        "world": survey(fiar.init()),
        "alone": survey(fiar.init(MPI.COMM_SELF)),
        "null": caught(lambda: fiar.init(MPI.COMM_NULL)),
    }


def world_then_pair(folder):
    from mpi4py import MPI

    everyone = MPI.COMM_WORLD
    group = fiar.init(everyone)
    pair = fiar.init(everyone.Split(everyone.rank // 2, everyone.rank))
    return {"reused": fiar.init() is group, "pair": survey(pair), "world": survey(group)}


def rank_1_skips_init(folder):
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    seen = None if LAUNCH.rank == 1 else caught(lambda: fiar.init(MPI.COMM_WORLD, timeout_s=3))
    MPI.COMM_WORLD.Barrier()
    return seen


def rank_1_never_starts(folder):
    if LAUNCH.rank == 1:
        time.sleep(600)
    return caught(lambda: fiar.init(timeout_s=3))


def rank_1_raises(folder):
    fiar.init()
    if LAUNCH.rank == 1:
        raise RuntimeError("a bug on rank 1")
    time.sleep(600)


def fails_once(folder):
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    if attempt == "0" and LAUNCH.rank == 1:
        time.sleep(2)  # rank 0 leaves keys in the store meanwhile
        sys.exit(1)
    return {"attempt": attempt, **survey(fiar.init())}


def calls_until_failure(folder):
    with fiar.AllReduce(fiar.init(), DEMANDS, timeout_s=8) as ar:
        ones = torch.ones(8, 256)

        def call_for_ever():
            while bool((ar.all_reduce(ones) == ar.world_size).all()):
                (folder / f"running-{ar.rank}").touch()

        seen = caught(call_for_ever)
    write_result(folder, seen)
    time.sleep(600)  # or torchrun would end the other ranks before they have seen it too


def caught(function):
    try:
        function()
    except fiar.FiarError as error:
        kind = next(k for k in type(error).__mro__ if k.__module__ == "fiar.errors").__name__
        return {"error": kind, "message": str(error), "ranks": getattr(error, "ranks", None)}
    return None


def write_result(folder, seen):
    partial = folder / f"partial-{LAUNCH.rank}"
    partial.write_text(json.dumps(seen))
    partial.replace(folder / f"result-{LAUNCH.rank}")


if __name__ == "__main__":
    write_result(Path(sys.argv[2]), globals()[sys.argv[1]](Path(sys.argv[2])))

"""A program that ends just after a call on gloo exits cleanly."""

import os
import subprocess
import sys

import pytest

# On one core, gloo's threads get to run only while both main threads wait.
PROGRAM = """
import os, sys, torch, torch.distributed as dist, fiar.allreduce

def end_after_a_call(path, rank):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    dist.init_process_group("gloo", store=dist.FileStore(path, -1), rank=rank, world_size=2)
    for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
    demands = [fiar.Demand(64, 8)]
    with fiar.AllReduce(dist.group.WORLD, demands, device="cpu", backend="collective") as ar:
        ar.all_reduce(torch.ones(4, 64))
    sys.exit()

for attempt in range(8):
    ranks = [os.fork() or end_after_a_call(f"{sys.argv[1]}/{attempt}", rank) for rank in (0, 1)]
    print(*(os.waitpid(rank, 0)[1] for rank in ranks), flush=True)
"""


@pytest.mark.extended
def test_gloos_threads_do_not_abort_the_exit(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    statuses = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], env=env)
    assert statuses.split() == [b"0"] * 16

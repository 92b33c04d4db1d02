"""Set-up: which ranks it joins, what they must agree on, and how they fall back together."""

import logging
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fiar
from fiar.backends.host import HostBackend
from fiar.distributed import topology
from tests.support import flashinfer_on_cpu
from tests.support.flashinfer_on_cpu import mnnvl_on_cpu
from tests.support.ranks import run_ranks, run_threads

DEMANDS = [fiar.Demand(64, 8, "float32")]


def create(group, demands=DEMANDS, **options):
    return fiar.AllReduce(group, demands, device="cpu", **options)


def members(ar, own):
    """The values of `own` on the ranks that `ar` sums over."""
    return ar.all_reduce(torch.eye(64)[own]).nonzero().flatten().tolist()


def outcome(group, *arguments, **options):
    """(backend, the reasons for it, who is summed), or the SetupError's message."""
    try:
        with create(group, *arguments, **options) as ar:
            return ar.backend, ar.passed_over, members(ar, group.rank())
    except fiar.SetupError as error:
        return str(error)


def tensor_and_data_parallel(world):
    rank, seen = world.rank(), []
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
    tensor, data = groups[rank // 2], groups[2 + rank % 2]
    with pytest.raises(fiar.UsageError, match="that has this rank"):
        create(groups[1 - rank // 2])
    if rank >= 2:  # with no part played by ranks 0 and 1
        with create(tensor) as ar:
            assert (ar.backend, members(ar, rank)) == ("host", [2, 3])
    for backend in "host", "collective":
        with create(tensor, backend=backend) as first, create(data, backend=backend) as second:
            seen.append((members(first, rank), members(second, rank)))
    return seen


def test_a_subgroup_sums_over_its_own_ranks_only():
    expected = [([0, 1], [0, 2]), ([0, 1], [1, 3]), ([2, 3], [0, 2]), ([2, 3], [1, 3])]
    assert run_ranks(4, tensor_and_data_parallel) == [[value] * 2 for value in expected]


def test_world_size_12():
    assert run_ranks(12, outcome) == [("host", {}, list(range(12)))] * 12


def test_world_size_12_is_refused_by_mnnvl_before_it_allocates():
    with mnnvl_on_cpu() as device:
        [(backend, passed_over, summed), *_] = run_threads(12, outcome)
    assert (backend, summed, device.allocations) == ("collective", list(range(12)), [])
    assert "not 12" in passed_over["mnnvl"]


def seeded_server(group, folder, name):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    before = states()
    with create(group) as ar:
        (folder / f"{name}-{ar.rank}").touch()
        while len(list(folder.iterdir())) < 4:  # both servers are now up
            time.sleep(0.01)
        sums = {int(ar.all_reduce(torch.full((8, 64), float(name))).max()) for _ in range(200)}
        return ar.backend, sums, states() == before


def test_two_servers_with_one_seed_neither_clash_nor_touch_the_global_generators(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        servers = pool.map(lambda name: run_ranks(2, seeded_server, tmp_path, name), (1, 100))
        assert list(servers) == [[("host", {2}, True)] * 2, [("host", {200}, True)] * 2]


@pytest.mark.parametrize(
    ("odd", "difference"),
    [
        (
            {"demands": [fiar.Demand(128, 8, "float32")]},
            "demands: ranks 0, 2: 8x64 float32; rank 1: 8x128 float32",
        ),
        ({"backend": "host"}, "backend: ranks 0, 2: auto; rank 1: host"),
        ({"batch_invariant": True}, "batch_invariant: ranks 0, 2: False; rank 1: True"),
        ({"max_workspace_bytes": 4096}, "max_workspace_bytes: ranks 0, 2: None; rank 1: 4096"),
        ({"fallback": abs}, "has_fallback: ranks 0, 2: False; rank 1: True"),
    ],
)
def test_ranks_that_disagree_are_shown_the_difference_and_can_try_again(odd, difference):
    def rank(group):
        return outcome(group, **(odd if group.rank() == 1 else {})), outcome(group)

    expected = f"the ranks disagree on {difference}", ("host", {}, [0, 1, 2])
    assert run_threads(3, rank) == [expected] * 3


def test_the_order_and_labels_of_demands_are_no_disagreement():
    def rank(group):
        demands = [fiar.Demand(64, 8, "float32", f"rank {group.rank()}"), fiar.Demand(32, 4)]
        return outcome(group, demands[:: 1 - 2 * group.rank()])[0]

    assert run_threads(2, rank) == ["host"] * 2


def failing_allocation(error, rank):
    from flashinfer.comm import trtllm_mnnvl_ar

    real = trtllm_mnnvl_ar.McastGPUBuffer

    def allocate(buf_size, group_size, group_rank, *arguments, **options):
        if rank in (group_rank, None):
            raise error
        return real(buf_size, group_size, group_rank, **options)

    return mock.patch.object(trtllm_mnnvl_ar, "McastGPUBuffer", allocate)


def test_out_of_memory_on_one_rank_makes_all_fall_back_and_names_it():
    why = "rank 1: OutOfMemoryError: CUDA out of memory"
    error = torch.OutOfMemoryError("CUDA out of memory")
    with mnnvl_on_cpu(), failing_allocation(error, 1):
        by_choice = run_threads(4, outcome)
        by_name = run_threads(4, lambda group: outcome(group, backend="mnnvl"))
    for backend, passed_over, summed in by_choice:
        assert (backend, passed_over["mnnvl"], summed) == ("collective", why, [0, 1, 2, 3])
    assert by_name == [f"backend 'mnnvl' is not usable: {why}"] * 4


def a_host_for_each_rank(**gpu):
    def find_gpu(device):
        return replace(flashinfer_on_cpu.gb200(device), **gpu)

    def name():
        return threading.current_thread().name

    return mock.patch.multiple(topology, find_gpu=find_gpu, socket=mock.Mock(gethostname=name))


def test_a_fabric_that_nvml_reports_but_imex_refuses_is_found_by_the_allocation():
    with (
        mnnvl_on_cpu(),
        a_host_for_each_rank(nvlink_domain="rack/1", imex_channel=True),
        failing_allocation(RuntimeError("CUDA_ERROR_NOT_PERMITTED"), None),
    ):
        for backend, passed_over, summed in run_threads(2, outcome):
            assert (backend, summed) == ("collective", [0, 1])
            assert "NOT_PERMITTED. Check that nvidia-imex runs" in passed_over["mnnvl"]


def test_the_drivers_out_of_memory_is_not_put_down_to_imex():
    with (
        mnnvl_on_cpu(),
        a_host_for_each_rank(nvlink_domain="rack/1", imex_channel=True),
        failing_allocation(RuntimeError("CUDA_ERROR_OUT_OF_MEMORY"), None),
    ):
        assert "Check for free GPU memory" in run_threads(2, outcome)[0][1]["mnnvl"]


def test_ranks_stuck_behind_one_that_failed_get_its_error():
    gave_up = threading.Event()

    def exchange(backend):
        if backend.context.store_group.rank == 1:
            raise RuntimeError("cannot import a handle")
        gave_up.wait(200)

    def rank(group):
        seen = outcome(group, timeout_s=5 if group.rank() == 1 else 200)
        gave_up.set()
        return seen

    assert run_threads(1, outcome)[0][0] == "host"  # so that the timeout need not cover the build
    with mock.patch.object(HostBackend, "open", exchange):
        [message] = set(run_threads(3, rank))
    assert message.startswith("ranks 0, 2 did not reach the allocation of host")
    assert "rank 1: RuntimeError: cannot import a handle. Read the log" in message


def test_hosts_with_no_nvlink_between_them_are_decided_on_once(caplog):
    def rank(group):
        with (
            create(group) as ar,
            mock.patch.object(ar._store_group, "store", None),
        ):  # the store is not asked again
            return ar.passed_over, [members(ar, ar.rank) for _ in range(50)]

    with mnnvl_on_cpu() as device, a_host_for_each_rank(), caplog.at_level(logging.INFO, "fiar"):
        for passed_over, sums in run_threads(2, rank):
            assert all("no one NVLink domain" in passed_over[name] for name in ("mnnvl", "cuda"))
            assert sums == [[0, 1]] * 50
    assert device.allocations == []
    [line] = [record.message for record in caplog.records if record.name == "fiar"]
    assert line.startswith("fiar: using collective; not cuda")


def test_a_backend_that_is_wrong_on_one_rank_is_skipped_by_all():
    bind = HostBackend.bind

    def bind_badly(backend, *shape):
        kernel = bind(backend, *shape)

        def spoil(*arguments):
            kernel.launch(*arguments)
            arguments[-2][-1, -1] += backend.context.store_group.rank
            return True

        return kernel._replace(launch=spoil)

    with mock.patch.object(HostBackend, "bind", bind_badly):
        for backend, passed_over, summed in run_threads(2, outcome):
            assert (backend, summed) == ("collective", [0, 1])
            assert passed_over["host"].startswith("rank 1: its self-test gave a wrong result")


def test_set_up_names_a_rank_that_never_comes():
    seen = run_threads(3, lambda group: group.rank() == 1 or outcome(group, timeout_s=2))
    assert (
        seen[0]
        == seen[2]
        == "rank 1 did not reach set-up within 2 s. Read the log there, and restart every rank"
    )


def dies_while_allocating(group):
    if group.rank() == 1:
        HostBackend.open = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    return outcome(group, timeout_s=1e6)


def test_a_death_during_set_up_is_named_whatever_the_timeout():
    seen = run_ranks(3, dies_while_allocating, lost=[1])
    assert (
        seen[0]
        == seen[2]
        == "rank 1 died before set-up. Read the log there, and restart every rank"
    )


def has_no_compiler(group, folder):
    if group.rank() == 1:
        os.environ.update(CXX="no-such-compiler", FIAR_CACHE_DIR=str(folder))
    return outcome(group)


def test_a_rank_with_no_compiler_is_named_with_the_remedy(tmp_path):
    for backend, passed_over, summed in run_ranks(2, has_no_compiler, tmp_path):
        assert (backend, summed) == ("collective", [0, 1])
        assert passed_over["host"].startswith("rank 1: no C++ compiler")


def reuses_the_group(group):
    return fiar.init() is group


def test_init_reuses_a_group_that_exists_whatever_the_variables_say():
    assert run_ranks(2, reuses_the_group, env={"RANK": "0", "WORLD_SIZE": "9"}) == [True] * 2

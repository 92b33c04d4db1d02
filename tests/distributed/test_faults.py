"""Ranks that die, freeze, dawdle or make another call."""

import gc
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

import fiar
from fiar.backends.collective import Collective
from tests.distributed import jobs
from tests.support.ranks import NO_RESULT, run_ranks

DEMANDS = [fiar.Demand(1024, 512, "float32")]
REMEDY = "Create a new AllReduce on every rank"
ONESHOT, TWOSHOT = 2, 512


def create(group, timeout_s=1e6, **options):
    """A first one compiles and lines the ranks up, for which `timeout_s` may be too short."""
    with fiar.AllReduce(group, DEMANDS, device="cpu", **options):
        pass
    return fiar.AllReduce(group, DEMANDS, device="cpu", timeout_s=timeout_s, **options)


def call(ar, tokens=ONESHOT, value=1.0):
    total = ar.all_reduce(torch.full((tokens, 1024), value))
    assert bool((total == value * ar.world_size).all())


def survive(group, victims, number, tokens, folder, options):
    """Calls until a PeerError. Gives its ranks and message, and the seconds since the signal."""

    def strike():
        (folder / "struck").write_text(str(time.monotonic()))
        os.kill(os.getpid(), number)

    with create(group, **options) as ar:
        call(ar, tokens)
        if ar.rank in victims:
            threading.Timer(0.05, strike).start()  # lands anywhere, in mid-call too
        with pytest.raises(fiar.PeerError) as failure:
            for turn in range(10**9):
                call(ar, tokens, float(turn % 1000))
        waited_s = time.monotonic() - float((folder / "struck").read_text())
        for later in (lambda: call(ar)), ar.check:
            with pytest.raises(fiar.PeerError) as again:
                later()
            assert again.value.ranks == failure.value.ranks
    return failure.value.ranks, str(failure.value), waited_s


def survivors(size, victims, number, tokens, folder, **options):
    seen = run_ranks(size, survive, victims, number, tokens, folder, options, lost=victims)
    assert [rank for rank, outcome in enumerate(seen) if outcome == NO_RESULT] == victims
    return [outcome for outcome in seen if outcome != NO_RESULT]


@pytest.mark.parametrize(
    ("size", "victim", "tokens", "options"),
    [
        (2, 0, ONESHOT, {}),
        (4, 2, TWOSHOT, {}),
        (3, 1, ONESHOT, {"check_shapes": True}),
        (5, 2, TWOSHOT, {"cutoff_bytes": 1024}),
        (5, 2, TWOSHOT, {"backend": "collective"}),
    ],
    ids=["rank 0", "two-shot", "check_shapes", "past the cutoff", "collective"],
)
def test_a_killed_rank_is_named_within_2_s_whatever_the_timeout(
    size, victim, tokens, options, tmp_path
):
    for ranks, message, waited_s in survivors(
        size, [victim], signal.SIGKILL, tokens, tmp_path, **options
    ):
        assert ranks == [victim]
        assert message.startswith(f"rank {victim} ")
        assert waited_s < 2


def exit_before_the_other_looks(group, first):
    """Rank 1 dies in a gloo call that rank 0 is in and rank 2 has already finished."""
    with create(group) as ar:
        pids = ar.all_gather(torch.tensor([os.getpid()])).tolist()
    real_sum = Collective.sum

    def interrupted_sum(self, x):
        if ar.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if ar.rank != first:
            jobs.wait_until(lambda: not jobs.is_running(pids[first]), 30)
        return x * 3 if ar.rank == 2 else real_sum(self, x)

    with create(group, cutoff_bytes=1024) as ar, pytest.raises(fiar.PeerError) as failure:
        Collective.sum = interrupted_sum
        call(ar, TWOSHOT)
        call(ar, TWOSHOT)
    return failure.value.ranks


@pytest.mark.parametrize("first", [0, 2], ids=["from gloo", "from the kernel"])
def test_a_survivor_that_exits_on_the_error_is_not_blamed_for_it(first):
    assert run_ranks(3, exit_before_the_other_looks, first, lost=[1]) == [[1], NO_RESULT, [1]]


@pytest.mark.parametrize(("victims", "tokens"), [([0], ONESHOT), ([2], TWOSHOT)])
def test_a_frozen_rank_is_named_within_2_s_of_the_timeout(victims, tokens, tmp_path):
    for ranks, message, waited_s in survivors(
        3, victims, signal.SIGSTOP, tokens, tmp_path, timeout_s=3
    ):
        assert ranks == victims
        assert message == f"rank {victims[0]} did not join the call within 3 s. {REMEDY}"
        assert 2.5 < waited_s < 3 + 2


def test_a_frozen_rank_is_named_on_the_fallback_too(tmp_path):
    seen = survivors(4, [2], signal.SIGSTOP, TWOSHOT, tmp_path, timeout_s=3, backend="collective")
    assert [ranks for ranks, _, _ in seen] == [[2]] * 3


def dawdle(group, backend):
    with create(group, timeout_s=60, backend=backend) as ar:
        time.sleep(2.5 * (ar.rank == 1))  # longer than it takes to notice a death
        call(ar)
        return True


@pytest.mark.parametrize("backend", ["host", "collective"])
def test_a_slow_rank_is_waited_for(backend):
    assert run_ranks(3, dawdle, backend) == [True] * 3


def come_too_late(group, folder):
    with create(group, timeout_s=3) as ar:
        if ar.rank > 0:
            jobs.wait_until((folder / "given up").exists)
        with pytest.raises(fiar.PeerError) as failure:
            call(ar)
        (folder / "given up").touch()
    return failure.value.ranks


def test_ranks_that_come_after_the_timeout_get_the_error_too(tmp_path):
    assert run_ranks(3, come_too_late, tmp_path) == [[1, 2]] * 3


def suspend_whole_job(group):
    with create(group, timeout_s=3) as ar:
        waiter = int(ar.all_reduce(torch.tensor([float(os.getpid()) * (ar.rank == 0)])))
        if ar.rank == 1:
            time.sleep(0.3)
            os.kill(waiter, signal.SIGSTOP)
            time.sleep(3.5)
            os.kill(waiter, signal.SIGCONT)
            time.sleep(0.3)
        call(ar)
        return True


def test_time_that_the_waiting_rank_was_itself_suspended_does_not_count():
    assert run_ranks(2, suspend_whole_job) == [True] * 2


def close_early(group):
    with create(group) as ar:
        if ar.rank == 0:
            with pytest.raises(fiar.PeerError, match="rank 1 died, or closed its AllReduce"):
                call(ar)
    with create(group) as ar:  # the group is none the worse
        call(ar)
    return True


def test_a_rank_that_closes_early_is_named():
    assert run_ranks(2, close_early) == [True] * 2


def interrupt_wait(group, backend, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with create(group, backend=backend) as ar:
        if ar.rank == 1:
            return jobs.wait_until((folder / "interrupted").exists, 60)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            call(ar)
        (folder / "interrupted").touch()
        return True


@pytest.mark.parametrize("backend", ["host", "collective"])
def test_ctrl_c_ends_a_wait(backend, tmp_path):
    assert run_ranks(2, interrupt_wait, backend, tmp_path) == [True] * 2


ODD_CALLS = [
    (3, 1024, torch.float32),
    (4, 512, torch.float32),  # as many bytes
    (2, 1024, torch.bfloat16),
    (0, 1024, torch.float32),
    (TWOSHOT, 1024, torch.float32),
    (3000, 1024, torch.float32),  # in chunks
    (5000, 1024, torch.float32),  # past the cutoff
]


def differ(group, options):
    seen = []
    for tokens, hidden, dtype in ODD_CALLS:
        with fiar.AllReduce(group, DEMANDS, device="cpu", cutoff_bytes="16MiB", **options) as ar:
            odd = torch.ones(tokens, hidden, dtype=dtype)
            with pytest.raises(fiar.PeerError) as failure:
                ar.all_reduce(odd if ar.rank == 0 else torch.ones(2, 1024))
            seen.append((failure.value.ranks, str(failure.value)))
    return seen


@pytest.mark.parametrize("options", [{}, {"backend": "collective", "check_shapes": True}])
def test_a_rank_with_another_shape_is_named_with_both_shapes(options):
    expected = [
        (
            [0],
            f"rank 0 made a different call (rank 0: {tokens}x{hidden} "
            f"{str(dtype).removeprefix('torch.')}; ranks 1, 2: 2x1024 float32). {REMEDY}",
        )
        for tokens, hidden, dtype in ODD_CALLS
    ]
    assert run_ranks(3, differ, options) == [expected] * 3


def holdings():
    gc.collect()
    maps = Path("/proc/self/maps").read_text().splitlines()
    time.sleep(0.2)  # for the store's last helper thread to end
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "shared mappings": [line for line in maps if "memfd:" in line or "/dev/shm" in line],
        "threads": threading.active_count(),
        "children": jobs.descendants(os.getpid()),
    }


def cycle(group):
    create(group).close()
    before, kept = holdings(), []
    for _ in range(200):
        with fiar.AllReduce(group, DEMANDS, device="cpu", backend="host") as ar:
            call(ar)
        kept.append(ar)  # close() itself must free them, not the garbage collector
    after = holdings()
    group.barrier().wait()  # a rank that left first would close a socket of the other's
    return before, after


@pytest.mark.extended
def test_200_cycles_leave_no_process_descriptor_or_shared_memory():
    for before, after in run_ranks(2, cycle, timeout_s=800):
        assert after == before
        assert after["shared mappings"] == after["children"] == []


def list_shared_files_then_die(group, folder):
    with create(group) as ar:
        call(ar)
        maps = Path("/proc/self/maps").read_text().splitlines()
        shared = [line.split(maxsplit=5)[-1] for line in maps if line.split()[1] == "rw-s"]
        (folder / str(ar.rank)).write_text("\n".join(shared))
        call(ar)
        if ar.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def test_the_workspace_has_no_name_that_could_outlive_a_sigkill(tmp_path):
    run_ranks(2, list_shared_files_then_die, tmp_path, lost=[1])
    for rank in "01":
        [name] = (tmp_path / rank).read_text().splitlines()
        assert name.startswith("/memfd:fiar-")
        assert name.endswith("(deleted)")
    assert not list(Path("/dev/shm").glob("*fiar*"))

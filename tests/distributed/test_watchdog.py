"""FlashInfer's kernels wait without limit, so a watchdog names the rank that is behind."""

import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fiar
from fiar.distributed import heartbeats, network
from fiar.distributed.launchers import LOOPBACK, Address
from fiar.distributed.store import StoreGroup
from fiar.distributed.watchdog import Watchdog
from tests.distributed.jobs import wait_until
from tests.support.flashinfer_on_cpu import gather_between_threads, mnnvl_on_cpu
from tests.support.ranks import run_ranks, run_threads

TIMEOUT_S = 2


def watch(store, rank, size):
    store_group = StoreGroup(store, rank, size, 120)
    store_group.all_gather(None)
    store_group.timeout_s = TIMEOUT_S
    return Watchdog(store_group)


def test_a_rank_that_does_not_launch_is_logged_once_while_the_others_wait(caplog):
    gather, created = gather_between_threads(4), threading.Barrier(4)

    def rank(group):
        demands = [fiar.Demand(64, 8, "float32")]
        with fiar.AllReduce(group, demands, device="cpu", backend="mnnvl", timeout_s=5) as ar:
            created.wait()
            if ar.rank == 2:
                wait_until(lambda: sum("no progress" in line for line in caplog.messages) == 3)
            ar.all_reduce(torch.ones(64))  # the others are stuck in here until then
            if ar.rank != 2:
                for later in ar.check, lambda: ar.all_reduce(torch.ones(64)):
                    with pytest.raises(fiar.PeerError) as failure:
                        later()
                    assert failure.value.ranks == [2]

    with mnnvl_on_cpu(gather):
        run_threads(4, rank)
    lines = [record.message for record in caplog.records if record.name == "fiar"]
    assert len(lines) == 3
    assert all(line.startswith("fiar: rank 2 made no progress for 5 s") for line in lines)


def test_idle_ranks_and_a_rank_that_trails_but_moves_are_no_fault():
    def rank(group):
        dog = watch(group.get_group_store(), group.rank(), 2)
        time.sleep(1.5 * TIMEOUT_S)
        dog.launches += 1000 * group.rank()
        for _ in range(30):
            dog.launches += 1
            time.sleep(TIMEOUT_S / 20)
        dog.stop()
        return dog.failure

    assert run_threads(2, rank) == [None, None]


def test_beside_a_file_store_its_state_does_not_grow_and_is_removed(tmp_path):
    def sizes():
        return {path: path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()}

    stores = [dist.FileStore(str(tmp_path / "store"), -1) for _ in range(2)]
    dogs = run_threads(2, lambda group: watch(stores[group.rank()], group.rank(), 2))
    before = sizes()
    dogs[0].launches += 1
    assert wait_until(lambda: dogs[0].failure).ranks == [1]  # which takes 8 beats
    assert sizes() == before
    for dog in dogs:
        dog.stop()
    assert list(tmp_path.iterdir()) == [tmp_path / "store"]


class Breakable:
    """A connection that, like a TCPStore's, stays broken once it has failed."""

    def __init__(self, store, outage):
        self._store, self._outage, self._is_broken = store, outage, False

    def clone(self):
        return Breakable(self._store, self._outage)

    def __getattr__(self, name):
        self._is_broken |= self._outage.is_set()
        if self._is_broken:
            raise dist.DistNetworkError("Broken pipe")
        return getattr(self._store, name)


def test_a_hiccup_of_the_store_stops_nothing_and_the_watch_goes_on():
    outage = threading.Event()

    def rank(group):
        store_group = StoreGroup(group.get_group_store(), group.rank(), 2, 120)
        store_group.all_gather(None)
        store_group.store, store_group.timeout_s = Breakable(store_group.store, outage), TIMEOUT_S
        return Watchdog(store_group)

    dogs = run_threads(2, rank)
    outage.set()
    time.sleep(TIMEOUT_S / 3)
    outage.clear()
    assert_still_watching(dogs)


@pytest.mark.extended
def test_files_that_cannot_be_written_stop_nothing_however_long(tmp_path):
    stores = [dist.FileStore(str(tmp_path / "store"), -1) for _ in range(2)]
    dogs = run_threads(2, lambda group: watch(stores[group.rank()], group.rank(), 2))
    with mock.patch.object(heartbeats.Path, "open", side_effect=OSError("No space left on device")):
        time.sleep(1.2 * TIMEOUT_S)
    assert_still_watching(dogs)


def assert_still_watching(dogs):
    dogs[0].launches += 1
    assert wait_until(lambda: dogs[0].failure).ranks == [1]
    assert dogs[1].failure is None
    for dog in dogs:
        dog.stop()


def fall_silent(group, number):
    # Not the group's file store, whose lock a frozen rank could keep.
    dog = watch(tcp_store(group), group.rank(), 3)
    if group.rank() == 1:
        os.kill(os.getpid(), number)
    ranks = wait_until(lambda: dog.failure).ranks
    time.sleep(TIMEOUT_S * (group.rank() == 0))  # the store goes with it
    return ranks


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_silent_rank_is_named_though_no_launch_is_counted_as_under_graph_replay(number):
    seen = run_ranks(3, fall_silent, number, lost=[1])
    assert seen[0] == seen[2] == [1]


def tcp_store(group):
    address, server = [None], None
    if group.rank() == 0:
        server = network.host_store(Address(LOOPBACK, 0), 60)
        address = [Address(LOOPBACK, server.port)]
    dist.broadcast_object_list(address)
    return server or network.reach_store(address[0], 60)


def rank_0_leaves(group, closes):
    dog = watch(tcp_store(group), group.rank(), 2)
    if group.rank() == 0:
        return dog.stop() if closes else None
    wait_until(lambda: "fiar-watchdog" not in [thread.name for thread in threading.enumerate()])
    return dog.failure and dog.failure.ranks


@pytest.mark.parametrize(("closes", "blamed"), [(True, None), (False, [0])])
def test_losing_the_store_with_rank_0_is_a_fault_unless_it_had_closed(closes, blamed):
    assert run_ranks(2, rank_0_leaves, closes)[1] == blamed


def gather_after_rank_0_is_lost(group, number):
    store_group = StoreGroup(tcp_store(group), group.rank(), 2, 120)
    store_group.all_gather(None)
    if group.rank() == 0:
        os.kill(os.getpid(), number)
    store_group.timeout_s = TIMEOUT_S
    with pytest.raises(fiar.SetupError, match="rank 0") as failure:
        store_group.all_gather(None)
    return failure.value.ranks


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_an_all_gather_ends_though_the_store_has_gone_with_rank_0(number):
    assert run_ranks(2, gather_after_rank_0_is_lost, number, lost=[0])[1] == [0]

"""Peer stores that never arrive, or that are switched off: the ranks start on the fallback."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import fiar
from fiar.backends.base import Kernel
from fiar.backends.host import HostBackend
from fiar.capacity.profile import Tuning
from fiar.distributed import fabric
from fiar.runtime import selector
from fiar.runtime import startup as steps
from fiar.tools.check import doctor
from tests.distributed.test_setup import outcome
from tests.runtime.libcuda import PeerMemory, as_libcuda
from tests.runtime.paced import DEMAND, Rig, flat
from tests.runtime.test_routing import write_profile
from tests.support.flashinfer_on_cpu import mnnvl_on_cpu
from tests.support.ranks import run_ranks, run_threads


class LostStores(HostBackend):
    """Stands for `cuda` on a broken link: the real kernel of rank 0 waits for rank 1 in vain."""

    name = "cuda"

    def bind(self, pattern, launch):
        is_heard = self.context.store_group.rank == 0
        return super().bind(pattern, launch) if is_heard else Kernel(lambda *_: True)


def diagnose(group, *backends):
    return doctor.diagnose(group, torch.device("cpu"), backends=backends, timeout_s=1800)


def after_a_lost_self_test(group, profile):
    with (
        mock.patch.dict(selector.BACKENDS, cuda=LostStores),
        mock.patch.object(steps, "TRIAL_TIMEOUT_S", 0.2),
    ):
        served = outcome(group, profile=profile, backend=["cuda", "mnnvl"], timeout_s=1800)
        return served, diagnose(group, "mnnvl", "cuda")


def test_a_self_test_gives_up_early_and_no_kernel_without_a_deadline_follows(tmp_path):
    profile = write_profile(tmp_path / "p", Tuning("mnnvl", None, 1024), Tuning("cuda"))
    (backend, why, summed), report = run_ranks(2, after_a_lost_self_test, profile)[0]
    assert (backend, summed) == ("collective", [0, 1])
    assert "rank 1 did not join the call within 0.2 s" in why["cuda"]
    assert "no deadline, and cuda has just failed" in why["mnnvl"]
    mnnvl, cuda = report["backends"]
    assert (mnnvl["reason"], mnnvl["usable"]) == (why["mnnvl"], False)
    assert all("IOMMU" in entry["remedy"] and "ACS" in entry["remedy"] for entry in (mnnvl, cuda))


def flashinfer_alone_across_hosts(group):
    with (
        mock.patch.dict(selector.BACKENDS, cuda=LostStores),
        mock.patch.object(steps, "TRIAL_TIMEOUT_S", 0.2),
        mock.patch.object(selector, "why_not_one_host", lambda _: "they are on two hosts"),
    ):
        return outcome(group, backend=["mnnvl"], timeout_s=1800)


def test_across_hosts_cuda_tests_the_links_even_if_it_is_no_candidate():
    backend, why, summed = run_ranks(2, flashinfer_alone_across_hosts)[0]
    assert (backend, summed) == ("collective", [0, 1])
    assert "no deadline, and cuda has just failed" in why["mnnvl"]


def deadlines_in_force(group):
    def record(self, timeout_s):
        events.append(timeout_s)
        set_timeout(self, timeout_s)

    def speed(*_):
        in_calls.add(events[-1] if events else 1800)
        return 1

    events, in_calls, set_timeout = [], set(), HostBackend.set_timeout
    with (
        mock.patch.object(HostBackend, "set_timeout", record),
        mock.patch.object(os, "sched_getaffinity", lambda _: {group.rank()}),
        Rig(group, {"cuda": speed, "mnnvl": speed}).create(timeout_s=1800) as ar,
    ):
        return ar.routing_table.source, in_calls, events[-1]


def test_only_the_calls_of_start_up_have_the_short_deadline():
    assert run_ranks(2, deadlines_in_force) == [("timing", {30}, 1800)] * 2


@contextmanager
def gpus_with(memory):
    def on_a_gpu(store_group, topologies, device):
        return fabric.why_peer_stores_fail(store_group, topologies, torch.device("cuda", 0))

    with (
        mnnvl_on_cpu() as device,
        as_libcuda(memory),
        mock.patch.object(selector, "why_peer_stores_fail", on_a_gpu),
    ):
        yield device
    assert memory.held == {}


@pytest.mark.parametrize("maps", [True, False])
def test_sound_peer_stores_or_a_test_that_cannot_be_made_stop_nothing(maps):
    with gpus_with(PeerMemory(maps=maps)):
        assert [backend for backend, *_ in run_threads(2, outcome)] == ["mnnvl"] * 2


def test_lost_peer_stores_are_found_before_any_kernel_waits_for_them():
    with gpus_with(PeerMemory(loses_stores=True)) as device:
        backend, why, summed = run_threads(2, outcome)[0]
        [verdict] = run_threads(2, diagnose, "mnnvl")[0]["backends"]
    assert (backend, summed, device.allocations) == ("collective", [0, 1], [])
    lost = "peer stores do not arrive (rank 0: none from rank 1; rank 1: none from rank 0)"
    assert why["mnnvl"].startswith(lost) and verdict["reason"] == lost
    assert "IOMMU" in verdict["remedy"] and "ACS" in verdict["remedy"]


@pytest.mark.parametrize("setting", ["NCCL_P2P_DISABLE=1", "NCCL_P2P_LEVEL=LOC"])
def test_peer_access_that_is_switched_off_stays_off_unless_a_backend_is_named(setting, monkeypatch):
    monkeypatch.setenv(*setting.split("="))
    with mnnvl_on_cpu() as device:
        backend, why, _ = run_threads(2, outcome)[0]
        assert (backend, device.allocations) == ("collective", [])
        report = run_threads(2, diagnose, "mnnvl", "collective")[0]
    assert why["mnnvl"] == report["p2p_off"] == f"{setting} switches peer access off"
    assert (report["backends"][0]["usable"], report["auto"]) == (True, "collective")


def one_rank_has_p2p_off(group):
    os.environ["NCCL_P2P_DISABLE"] = str(group.rank())
    with (
        Rig(group, {"cuda": flat(1)}).create() as ar,
        fiar.AllReduce(group, DEMAND, device="cpu", backend=["host"]) as on_cpus,
    ):
        return ar.backend, on_cpus.backend


def test_one_rank_switches_it_off_for_all_but_not_for_shared_memory():
    assert run_ranks(2, one_rank_has_p2p_off) == [("collective", "host")] * 2

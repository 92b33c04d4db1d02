"""The real driver's part in start-up. The two ranks may share one GPU."""

import os
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch

import fiar
from fiar.distributed import fabric
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import read_topology
from fiar.runtime import timing
from fiar.runtime.halves import HALVES
from fiar.runtime.selector import Selector
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu


def peer_stores(group):
    def store_word(*arguments):
        real(*arguments)
        stored.append(arguments[1])

    device = torch.device("cuda", torch.cuda.current_device())
    torch.zeros(1, device=device)
    store_group, real, stored = StoreGroup.of(group, 60), fabric._store_word, []
    topologies = store_group.all_gather(read_topology(device))
    fabric.require_usable_handles(store_group, topologies, device.index)
    with mock.patch.object(fabric, "_store_word", store_word):
        sound = fabric.why_peer_stores_fail(store_group, topologies, device)
    with mock.patch.object(fabric, "_store_word"):
        return stored, sound, fabric.why_peer_stores_fail(store_group, topologies, device)


def test_a_real_peer_store_arrives_and_a_lost_one_is_noticed():
    for rank, (stored, sound, lost) in enumerate(run_ranks(2, peer_stores, device="cuda")):
        assert (stored, sound) == ([rank], None)
        assert lost.startswith("peer stores do not arrive")


def against_an_engine(group):
    @contextmanager
    def graph_capture(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            yield

    def add_rms_norm(x, residual, weight, eps):
        capturing.add(torch.cuda.is_current_stream_capturing())
        residual.add_(x)

    capturing = set()
    fallback = timing.EngineFallback(torch.neg, add_rms_norm, graph_capture)
    options = {"backend": ["cuda"], "fallback": fallback, "own_patterns": ["sum", "norm"]}
    with (
        mock.patch.object(timing, "is_meaningful", lambda context: True),
        fiar.AllReduce(group, fiar.Demand(1024, 4), **options) as ar,
    ):
        timed = ar.routing_table.source, capturing, "collective" in ar.passed_over
    os.environ["NCCL_P2P_DISABLE"] = "1"
    with fiar.AllReduce(group, fiar.Demand(1024, 4)) as ar:
        return *timed, list(ar.implementations)


def test_an_engines_kernels_are_timed_in_a_graph():
    expected = "timing", {False, True}, False, []
    assert run_ranks(2, against_an_engine, device="cuda") == [expected] * 2


def against_an_engines_halves(group):
    def own(x, dim):
        capturing.add(torch.cuda.is_current_stream_capturing())
        return x.clone()

    capturing, halves = set(), timing.EngineHalves(own, own)
    fallback = timing.EngineFallback(torch.neg, None, lambda _: nullcontext(), halves)
    options = {"backend": ["cuda"], "fallback": fallback, "max_cutoff_bytes": "64KiB"}
    with (
        mock.patch.object(timing, "is_meaningful", lambda context: True),
        mock.patch.object(Selector, "_is_worth_timing", lambda *_: False),  # so the sums stay
        fiar.AllReduce(group, fiar.Demand(1024, 4), **options) as ar,
    ):
        return ar.backend, ar.routing_table.bands.keys() >= {*HALVES}, capturing


def test_an_engines_gathers_and_reduce_scatters_are_timed_in_a_graph():
    expected = "cuda", True, {False, True}
    assert run_ranks(2, against_an_engines_halves, device="cuda") == [expected] * 2

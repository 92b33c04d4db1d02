"""Which of an engine's gathers and reduce-scatters fiar takes, with backends of known speeds."""

import logging
import os
from unittest import mock

import pytest
import torch

from fiar.backends.base import Kernel
from fiar.backends.host import HostBackend
from fiar.capacity.profile import Tuning
from fiar.patterns.pattern import pattern_names
from fiar.runtime import timing
from fiar.runtime.halves import GATHERS, HALVES, half_name
from tests.runtime.paced import HIDDEN, ROW_BYTES, Rig, flat
from tests.runtime.test_routing import on_two_ranks, write_profile

CUTOFF_BYTES = 4096 * ROW_BYTES  # so they are timed at 2, 8, 32, 128, 512 and 2048 rows per rank


def by_pattern(times_us, others_us):
    """A time may be a function of the rows."""

    def speed(rows, pattern, _):
        time_us = times_us.get(pattern, others_us)
        return time_us(rows) if callable(time_us) else time_us

    return speed


def under_an_engine(rig, **options):
    def all_gather(x, dim):
        rig.charge("collective", len(x), half_name("all_gather", x.shape[:dim].numel()))

    def reduce_scatter(x, dim):
        rig.charge("collective", len(x) // 2, "reduce_scatter")

    halves = timing.EngineHalves(all_gather, reduce_scatter)
    fallback = timing.EngineFallback(rig.fallback, halves=halves)
    options = {"own_patterns": pattern_names(), "max_cutoff_bytes": CUTOFF_BYTES, **options}
    return rig.create(fallback=fallback, **options)


def routes_of_halves(ar):
    return {name: route for name, route in ar.routing_table.routes().items() if name in HALVES}


def each_is_timed_against_the_engines(group):
    own = by_pattern({"all_gather": 9.5, "all_gather_strided": lambda rows: rows}, 1)
    engine = by_pattern({"all_gather": 10, "all_gather_strided": 30}, 5)
    with under_an_engine(Rig(group, {"cuda": own, "collective": engine})) as ar:
        assert routes_of_halves(ar) == {
            "all_gather": [],  # fiar must win by the margin
            "all_gather_strided": [(32 * ROW_BYTES, "cuda")],
            "reduce_scatter": [(CUTOFF_BYTES, "cuda")],
        }
        for rows, dim in (16, 1), (17, 1), (2, 0):
            x = torch.full((rows, HIDDEN), float(ar.rank))
            assert torch.equal(ar.all_gather(x, dim), torch.cat([x * 0, x * 0 + 1], dim))
        assert [ar.stats("all_gather")[kind] for kind in ("oneshot", "collective")] == [1, 2]


def a_backend_is_held_for_its_gathers_alone(group):
    speeds = {"cuda": by_pattern({"all_gather": 1}, 90), "mnnvl": flat(10), "collective": flat(20)}
    with under_an_engine(Rig(group, speeds)) as ar:
        assert (ar.backend, list(ar.implementations)) == ("mnnvl", ["cuda", "mnnvl"])
    with under_an_engine(Rig(group, speeds | {"cuda": flat(90)})) as ar:
        assert ar.passed_over == {"cuda": "it was no faster at any size"}


def they_are_timed_in_the_chunks_of_the_workspace_that_the_sums_need(group):
    own = by_pattern(dict.fromkeys(HALVES, 10), lambda tokens: tokens)
    speeds = {"cuda": own, "collective": flat(30)}
    with Rig(group, speeds).create(own_patterns=pattern_names()) as ar:
        allocation_bytes = ar.allocation_bytes
    with under_an_engine(Rig(group, speeds)) as ar:
        assert ar.allocation_bytes == allocation_bytes
        routes = [ar.route(rows, HIDDEN, "fp32", "all_gather") for rows in (64, 256)]
        assert [(route.backend, route.chunks) for route in routes] == [
            *(("cuda", 2), ("collective", 1))
        ]


def without_a_timing_they_stay_with_the_engine(group):
    speeds = {"cuda": flat(1), "collective": flat(30)}
    with (
        mock.patch.object(os, "sched_getaffinity", lambda _: {0}),
        under_an_engine(Rig(group, speeds)) as ar,
    ):
        assert (ar.backend, routes_of_halves(ar)) == ("cuda", {})


def failures(group):
    def fail(rows):
        raise RuntimeError("injected")

    def fail_when_large(rows):
        return fail(rows) if rows == 2048 else 1

    speeds = {"cuda": flat(1), "collective": by_pattern({"reduce_scatter": fail}, 30)}
    with (
        mock.patch.object(logging.getLogger("fiar"), "warning") as warning,
        under_an_engine(Rig(group, speeds)) as ar,
    ):
        assert (ar.backend, routes_of_halves(ar)) == ("cuda", {})
        assert ("were not timed" in str(warning.call_args)) == (ar.rank == 0)
    speeds = {"cuda": by_pattern({"all_gather": fail_when_large}, 1), "collective": flat(30)}
    with under_an_engine(Rig(group, speeds)) as ar:
        assert (ar.implementations, list(ar.passed_over)) == ({}, ["cuda"])


def a_wrong_gather_fails_the_self_test(group):
    def bind(backend, pattern, launch):
        is_gather = pattern.collective == "all_gather"
        return Kernel(lambda *_: True) if is_gather else sound(backend, pattern, launch)

    sound, speeds = HostBackend.bind, {"cuda": flat(1), "collective": flat(30)}
    with mock.patch.object(HostBackend, "bind", bind), under_an_engine(Rig(group, speeds)) as ar:
        assert "wrong result (all_gather)" in ar.passed_over["cuda"]


def pinned_rounding_leaves_the_gathers(group, profile):
    for options in {"profile": profile}, {"batch_invariant": True}:
        rig = Rig(group, {"cuda": flat(1), "collective": flat(30)})
        with under_an_engine(rig, **options) as ar:
            assert routes_of_halves(ar) == {name: [(CUTOFF_BYTES, "cuda")] for name in GATHERS}


@pytest.mark.parametrize(
    "scenario",
    [
        each_is_timed_against_the_engines,
        a_backend_is_held_for_its_gathers_alone,
        they_are_timed_in_the_chunks_of_the_workspace_that_the_sums_need,
        without_a_timing_they_stay_with_the_engine,
        failures,
        a_wrong_gather_fails_the_self_test,
    ],
)
def test_by_timing(scenario):
    on_two_ranks(scenario)


def test_a_profile_or_batch_invariance_keeps_reduce_scatters_from_the_timing(tmp_path):
    on_two_ranks(pinned_rounding_leaves_the_gathers, write_profile(tmp_path / "p", Tuning("cuda")))

"""Which backend gets which call, on real CPU ranks with backends of known speeds."""

import logging
import os
from unittest import mock

import pytest
import torch

import fiar
from fiar.backends.collective import Collective
from fiar.capacity.backend_order import BATCH_INVARIANT, backend_order
from fiar.capacity.profile import Profile, Tuning, load_profile, save_profile
from fiar.runtime import selector, timing
from tests.allreduce.test_profile import VERSION_1
from tests.runtime.paced import DEMAND, HIDDEN, ROW_BYTES, Rig, flat
from tests.support.ranks import run_ranks, run_threads


def on_two_ranks(scenario, *arguments):
    run_ranks(2, with_a_core_each, scenario, *arguments)


def with_a_core_each(group, scenario, *arguments):
    with mock.patch.object(os, "sched_getaffinity", lambda _: {group.rank()}):
        scenario(group, *arguments)


def three_winners(group):
    speeds = {
        "cuda": lambda tokens, *_: 5 + tokens,
        "mnnvl": lambda tokens, *_: 12 + tokens / 2,
        "trtllm": flat(900),
        "collective": flat(200),
    }
    rig = Rig(group, speeds)
    with mock.patch.object(logging.getLogger("fiar"), "log") as log, rig.create() as ar:
        served = [rig.served_by(ar, tokens) for tokens in (1, 32, 33, 512, 513, 1024)]
        assert served == ["cuda"] * 2 + ["mnnvl"] * 2 + ["collective"] * 2
        assert ar.routing_table.routes()["norm"] == [(32 << 10, "cuda"), (512 << 10, "mnnvl")]
        assert (ar.backend, ar.implementation.name) == ("cuda", "cuda")
        assert ar.passed_over == {"trtllm": "it was no faster at any size"}
        assert rig.open == set(ar.implementations.values())
        # Each is sized for what it wins: two buffers of that input, and a page for flags.
        sizes_kib = [backend.allocation_bytes >> 10 for backend in ar.implementations.values()]
        assert sizes_kib == [2 * 32 + 4, 2 * 512 + 4]
        assert ar.route(513, HIDDEN, "fp32").reason == "past the cutoff of 512 KiB"
    assert rig.open == set()
    line = (
        "using cuda; routes by timing: all on cuda to 32 KiB, mnnvl to 512 KiB; "
        "not trtllm: it was no faster at any size"
    )
    assert log.call_args_list == [mock.call(logging.INFO, "fiar: %s", line)] * (ar.rank == 0)


def noise_and_a_slow_rank(group):
    with Rig(group, {"cuda": flat(10), "mnnvl": flat(9.3)}).create() as ar:
        assert list(ar.implementations) == ["cuda"]
    speeds = {"cuda": lambda tokens, pattern, rank: (5, 50)[rank], "mnnvl": flat(20)}
    with Rig(group, speeds).create() as ar:
        assert list(ar.implementations) == ["mnnvl"]


def by_pattern(group):
    speeds = {
        "cuda": flat(30),
        "mnnvl": lambda tokens, pattern, _: 10 if pattern == "norm" else 40,
        "trtllm": flat(20),
    }
    rig = Rig(group, speeds, with_fp8=["cuda"])
    with rig.create() as ar:
        served = {name: rig.served_by(ar, 8, name) for name in ("norm", "sum", "fp8")}
        assert served == {"norm": "mnnvl", "sum": "trtllm", "fp8": "cuda"}
        assert ar.backend == "mnnvl"
        with pytest.raises(fiar.UsageError, match=r"^pattern must be one of"):
            ar.route(8, HIDDEN, "fp32", "fp9")


def bridged_nvlink(group):
    rig = Rig(group, {"cuda": flat(259), "trtllm": flat(259), "collective": flat(25)}, ["cuda"])
    with rig.create() as ar:
        assert (ar.backend, ar.implementation, ar.usable_tokens(HIDDEN, "fp32")) == (
            *("collective", None, 0),
        )
        assert [rig.served_by(ar, 8, name) for name in ("norm", "fp8")] == ["collective", "cuda"]
        assert list(ar.implementations) == ["cuda"]


def failures(group):
    def unfinished(x):
        raise RuntimeError("not yet")

    speeds = {"cuda": flat(1), "mnnvl": flat(30), "trtllm": flat(20), "collective": flat(1)}
    with Rig(group, speeds, broken=["cuda"]).create(fallback=unfinished) as ar:
        assert list(ar.implementations) == ["trtllm"]
        assert ar.passed_over["cuda"] == "rank 1: RuntimeError: injected"
        assert ar.passed_over["collective"] == "it could not be timed: RuntimeError: not yet"


def a_call_that_fails_in_the_timing(group):
    def fails_when_large(tokens, *_):
        if tokens == 1024:
            raise RuntimeError("too many blocks")
        return 1

    with Rig(
        group, {"cuda": fails_when_large, "mnnvl": flat(30), "trtllm": flat(9)}
    ).create() as ar:
        assert (ar.routing_table.source, list(ar.implementations)) == ("timing", ["trtllm"])
        assert ar.passed_over["cuda"] == "a call failed while it was timed: too many blocks"


def a_timing_that_fails_by_itself(group):
    def no_room_on_rank_1(*arguments):
        if group.rank() == 1:
            raise torch.OutOfMemoryError("no room for the operands")
        return calls(*arguments)

    calls, speeds = timing._calls, {"cuda": flat(1), "mnnvl": flat(30), "trtllm": flat(20)}
    rig = Rig(group, speeds, broken=["cuda"])
    with (
        mock.patch.object(timing, "_calls", no_room_on_rank_1),
        mock.patch.object(logging.getLogger("fiar"), "warning") as warning,
        rig.create() as ar,
    ):
        assert (ar.routing_table.source, list(ar.passed_over)) == ("order", ["cuda"])
        assert (rig.served_by(ar, 4), len(rig.open)) == ("mnnvl", 1)
        assert ("no room" in str(warning.call_args)) == (group.rank() == 0)


def a_cap_on_the_total(group):
    rig = Rig(group, {"cuda": lambda tokens, *_: tokens, "mnnvl": flat(20)})
    with rig.create(max_workspace_bytes="2MiB") as ar:
        assert list(ar.implementations) == ["cuda", "mnnvl"]
        assert rig.peak_bytes == ar.allocation_bytes == 2 << 20
    with rig.create(max_workspace_bytes="68KiB") as ar:
        assert rig.served_by(ar, 256) == "cuda"
        assert ar.passed_over["mnnvl"].startswith("beside cuda, max_workspace_bytes is 0")


def a_failed_winner_leaves_its_sizes_to_another(group):
    def fails_when_set_up_again(tokens, *_):
        rig.broken = ["mnnvl"]
        return 20

    rig = Rig(group, {"cuda": lambda tokens, *_: tokens, "mnnvl": fails_when_set_up_again})
    with rig.create() as ar:
        assert (list(ar.passed_over), rig.open) == (["mnnvl"], {ar.implementation})
        assert ar.route(1024, HIDDEN, "fp32").chunks == 1
        assert rig.served_by(ar, 1024) == "cuda"


def an_engines_own_kernels(group):
    def all_reduce(x):
        inputs.add(x.data_ptr())
        rig.charge("collective", len(x), None)
        return x + 0

    def add_rms_norm(x, residual, weight, eps):
        rig.clock_s += 50e-6

    inputs, rig = set(), Rig(group, {"cuda": flat(40), "collective": flat(10)})
    fallback = timing.EngineFallback(all_reduce, add_rms_norm)
    with (
        mock.patch.object(Collective, "sum", None),  # which clones its input
        rig.create(fallback=fallback, own_patterns=["sum", "norm"]) as ar,
    ):
        routes = [ar.route(8, HIDDEN, "fp32", name).backend for name in ("sum", "norm")]
        assert (routes, ar.passed_over, len(inputs)) == (["collective", "cuda"], {}, 6)


def a_choice(group):
    speeds = {"cuda": flat(1), "mnnvl": flat(30), "trtllm": flat(20)}
    for options, source, opened in (
        ({"backend": "mnnvl"}, "choice", ["mnnvl"]),
        ({"backend": ["mnnvl", "trtllm"]}, "timing", ["mnnvl", "trtllm", "trtllm"]),
        ({"backend": ["mnnvl", "trtllm"], "batch_invariant": True}, "order", ["mnnvl"]),
        ({"backend": ["mnnvl"]}, "order", ["mnnvl"]),
    ):
        rig = Rig(group, speeds)
        with rig.create(**options) as ar:
            assert (ar.routing_table.source, rig.opened, ar.backend) == (source, opened, opened[-1])


def shared_cores(group):
    rig = Rig(group, {"cuda": flat(30), "mnnvl": flat(1)})
    with mock.patch.object(os, "sched_getaffinity", lambda _: {0}), rig.create() as ar:
        assert (ar.routing_table.source, rig.opened) == ("order", ["cuda"])


def host_alone(group):
    with (
        mock.patch.object(timing, "measure", None),
        fiar.AllReduce(group, DEMAND, device="cpu", fallback=abs) as ar,
    ):
        assert str(ar.routing_table) == "routes by order: all on host to 128 MiB"
        assert ar.passed_over == {}


@pytest.mark.parametrize(
    "scenario",
    [
        *(three_winners, noise_and_a_slow_rank, by_pattern, bridged_nvlink, failures),
        *(a_cap_on_the_total, a_choice, shared_cores, host_alone),
        *(a_failed_winner_leaves_its_sizes_to_another, an_engines_own_kernels),
        *(a_call_that_fails_in_the_timing, a_timing_that_fails_by_itself),
    ],
)
def test_without_a_profile(scenario):
    on_two_ranks(scenario)


def write_profile(path, *tunings):
    save_profile(Profile(load_profile(VERSION_1).topology, tunings), path)
    return path


def every_entry_counts(group, path):
    rig = Rig(group, dict.fromkeys(["cuda", "mnnvl", "trtllm"], flat(1)))
    with rig.create(profile=path) as ar:
        served = [rig.served_by(ar, tokens) for tokens in (8, 9, 64, 65)]
        assert served == ["trtllm", "mnnvl", "mnnvl", "collective"]
        kinds = [ar.route(tokens, HIDDEN, "fp32").kind for tokens in (2, 3, 16, 17)]
        assert kinds == ["oneshot", "twoshot"] * 2
        assert rig.opened == ["trtllm", "mnnvl"]
    with rig.create(profile=path, max_cutoff_bytes=32 * ROW_BYTES) as ar:
        assert ar.routing_table.routes()["sum"] == [(8 << 10, "trtllm"), (32 << 10, "mnnvl")]


def test_each_entry_of_a_profile_has_its_own_cutoff_and_one_shot_limit(tmp_path):
    tunings = (
        Tuning("trtllm", 2 * 2 * ROW_BYTES, 8 * ROW_BYTES),
        Tuning("mnnvl", 2 * 16 * ROW_BYTES, 64 * ROW_BYTES),
        Tuning("collective"),
        Tuning("cuda"),
    )
    on_two_ranks(every_entry_counts, write_profile(tmp_path / "p", *tunings))


def later_entries_serve(group, path):
    rig = Rig(group, {"trtllm": flat(1), "mnnvl": flat(1)})
    for options in {}, {"cutoff_bytes": 64 * ROW_BYTES}:
        with rig.create(profile=path, **options) as ar:
            served = [rig.served_by(ar, tokens) for tokens in (4, 5, 64, 65)]
            assert served == ["collective", "mnnvl", "mnnvl", "collective"]


def test_a_profile_may_begin_with_the_fallback_for_small_calls(tmp_path):
    tunings = Tuning("collective", None, 4 * ROW_BYTES), Tuning("mnnvl", None, 64 * ROW_BYTES)
    on_two_ranks(later_entries_serve, write_profile(tmp_path / "p", *tunings))


def replaced(group, path, expected):
    rig = Rig(group, dict.fromkeys(["cuda", "mnnvl", "trtllm"], flat(1)), broken=["trtllm"])
    with rig.create(profile=path) as ar:
        assert (rig.served_by(ar, 64), list(ar.passed_over)) == (expected, ["trtllm"])
        assert ar.route(64, HIDDEN, "fp32").kind == "oneshot"


@pytest.mark.parametrize(("second", "expected"), [("mnnvl", "mnnvl"), ("collective", "cuda")])
def test_a_replacement_does_not_inherit_the_failed_backends_sizes(tmp_path, second, expected):
    path = write_profile(tmp_path / "p", Tuning("trtllm", 0, ROW_BYTES), Tuning(second))
    on_two_ranks(replaced, path, expected)


def test_the_plan_goes_on_where_the_selector_does():
    order = backend_order("auto", ["mnnvl", "collective", "trtllm"], batch_invariant=False)
    assert order == ["mnnvl", "cuda"]
    assert {name for name, kind in selector.BACKENDS.items() if kind.exact} == {*BATCH_INVARIANT}


def test_ranks_with_different_profiles_are_refused(tmp_path):
    def rank(group):
        path = write_profile(tmp_path / str(group.rank()), Tuning("host", 0, 1 + group.rank()))
        with pytest.raises(fiar.SetupError, match="the ranks disagree on profile"):
            fiar.AllReduce(group, DEMAND, device="cpu", profile=path)

    run_threads(2, rank)


@pytest.mark.parametrize("backend", [[], ["host", "auto"], ["hots"], {"host"}, None], ids=str)
def test_a_bad_list_is_refused(backend):
    def rank(group):
        with pytest.raises(fiar.UsageError, match=r"^backend must be auto, or one or a list of"):
            fiar.AllReduce(group, DEMAND, device="cpu", backend=backend)

    run_threads(1, rank)


def quantised_past_the_crossover(group, own_patterns, expected):
    speeds = {"cuda": lambda tokens, *_: tokens, "collective": flat(30)}
    with Rig(group, speeds, with_fp8=["cuda"]).create(own_patterns=own_patterns) as ar:
        assert [ar.route(n, HIDDEN, "float32", "fp8").backend for n in (4, 1024)] == expected


@pytest.mark.parametrize(("own", "large"), [((), "cuda"), (("sum", "norm", "fp8"), "collective")])
def test_a_pattern_follows_the_norm_to_the_fallback_if_the_caller_has_its_kernels(own, large):
    on_two_ranks(quantised_past_the_crossover, own, ["cuda", large])

"""The ranks method, on CPU ranks."""

from unittest import mock

import torch

from fiar import AllReduce
from fiar.bench import ranks
from fiar.bench.job import run_bench
from fiar.bench.sweep import HALVES, Sweep
from fiar.runtime import selector, startup
from tests.runtime.test_broken_links import LostStores
from tests.support.ranks import run_ranks


def bench(group, pattern):
    sweep = Sweep((3,), (40,), "bfloat16", repeats=1, pattern=pattern)
    with mock.patch.object(ranks, "_MOST_CALLS", 1):
        cpu = torch.device("cpu")
        return run_bench(group, cpu, sweep=sweep, method="ranks", tp=8, for_profile=False)


def halves_and_a_gather_out_of_order(group):
    reports, gather = {name: bench(group, name) for name in HALVES}, AllReduce.all_gather
    with mock.patch.object(AllReduce, "all_gather", lambda *a, **k: gather(*a, **k).roll(40, -1)):
        return reports, bench(group, "all_gather_last")


def test_each_half_is_timed_beside_gloo_and_checked():
    reports, spoilt = run_ranks(3, halves_and_a_gather_out_of_order)[0]
    for name, report in reports.items():
        expected = ["fiar-host", "gloo"] + ["gloo+norm"] * name.endswith("norm")
        assert [row["implementation"] for row in report["rows"]] == expected
        assert report["rows"][0]["strategy"] == "oneshot"
        assert {(row["wrong"], row["size_bytes"]) for row in report["rows"]} == {(0, 3 * 3 * 80)}
    assert [row["wrong"] > 1000 for row in spoilt["rows"]] == [True, False]


def after_a_lost_self_test(group):
    with (
        mock.patch.dict(selector.BACKENDS, cuda=LostStores),
        mock.patch.object(startup, "TRIAL_TIMEOUT_S", 0.2),
        mock.patch.object(ranks, "auto_order", lambda _: ("cuda", "mnnvl", "trtllm")),
    ):
        return bench(group, "sum")


def test_no_kernel_without_a_deadline_follows_a_failure_of_cuda():
    report = run_ranks(2, after_a_lost_self_test)[0]
    assert "rank 1 did not join" in report["skipped"]["fiar-cuda"]
    for name in "fiar-mnnvl", "fiar-trtllm":
        assert "no deadline, and cuda has just failed" in report["skipped"][name]
    assert [row["implementation"] for row in report["rows"]] == ["fiar-collective", "gloo"]

"""`python -m fiar.bench.attention`, against a clock that only the timed calls move."""

import itertools
import json
from functools import partial

import flashinfer
import pytest
import torch

from fiar.attention import Dispatcher
from fiar.bench import attention


class Clock:
    now_ns = 0

    def perf_counter_ns(self):
        return self.now_ns


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(attention, "time", clock)
    return clock


def test_dispatch_times_first_and_repeated_look_ups_under_each_rule(clock, monkeypatch, capsys):
    dispatch, seen = Dispatcher.dispatch, set()
    # Each set of rules pads one batch in its own way, which tells them apart.
    first_ns = {30: 1000, 36: 2000, 32: 3000}

    def timed(dispatcher, *batch):
        cost_ns = first_ns[dispatch(dispatcher, 5, 30, 6).tokens]
        clock.now_ns += cost_ns // 10 if (dispatcher, batch) in seen else cost_ns
        seen.add((dispatcher, batch))
        return dispatch(dispatcher, *batch)

    monkeypatch.setattr(Dispatcher, "dispatch", timed)
    assert attention.main(["dispatch", "--repeats", "3"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()] == [
        ["#", "rules", "first_us", "time_us"],
        ["0.35", "1.0", "0.1"],
        ["0.27-v1", "2.0", "0.2"],
        ["0.27-v2", "3.0", "0.3"],
    ]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan", "--batch", "4", "0"], "--batch must be from 1"),
        (["dispatch", "--repeats", "0"], "--repeats must be from 1"),
        (["plan"], "needs a CUDA GPU"),
    ],
)
def test_refusals(arguments, cause, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        attention.main(arguments)
    assert cause in capsys.readouterr().err


@pytest.fixture
def bench_plan(simulated_gpu, clock, monkeypatch, capsys):
    """Gives the exit status and the rows. A plan's cost follows the guard that its wrapper has."""
    make = attention._make
    wrapper_class = flashinfer.BatchDecodeWithPagedKVCacheWrapper

    def make_timed(*arguments):
        wrapper, plan = make(*arguments)
        mode = getattr(wrapper, "_fiar_staging_mode", None)
        costs_us = itertools.cycle(
            {None: [100], "pageable": [110], "events": [120, 120, 180]}[mode]
        )

        def timed():
            clock.now_ns += 1000 * (next(costs_us) + 100 * simulated_gpu.stream.held)
            plan()

        return wrapper, timed

    def run(wrapper, query, cache):
        """Stands in for the kernel: its output is the plan that reached the device."""
        return wrapper._int_workspace_buffer[:32].clone()

    monkeypatch.setattr(attention, "_make", make_timed)
    monkeypatch.setattr(attention, "plan_rows", partial(attention.plan_rows, device="cpu"))
    monkeypatch.setattr(wrapper_class, "run", run)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: simulated_gpu.hold())
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "simulated")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)

    def bench():
        status = attention.main(["plan", "--batch", "4", "--repeats", "3", "--json"])
        report = json.loads(capsys.readouterr().out)
        assert set(report) >= {"gpu", "flashinfer", "torch"}
        return status, report["rows"]

    return bench


def test_plan_times_each_mode_against_stock(bench_plan):
    keys = ["time_us", "ratio_to_stock", "mean_ratio"]
    keys += ["busy_ratio", "busy_mean_ratio", "longest_ahead_ms"]
    figures = {
        "stock": [100, 1, 1, 1, 1, 0.2],
        "pageable": [110, 1.1, 1.1, 1.05, 1.05, 0.21],
        "events": [120, 1.2, 1.4, 1.1, 1.2, 0.28],
    }
    expected = [
        {"entry": entry, "batch": 4, "implementation": name, "waited": False, "wrong": 0}
        | dict(zip(keys, values, strict=True))
        for entry in ("plan", "fast_decode_plan")
        for name, values in figures.items()
    ]
    assert bench_plan() == (0, expected)


def test_a_mode_with_a_wrong_output_fails_the_benchmark(bench_plan, monkeypatch):
    wrapper_class = flashinfer.BatchDecodeWithPagedKVCacheWrapper
    run = wrapper_class.run

    def spoil_events(wrapper, *operands):
        output = run(wrapper, *operands)
        output[:3] += getattr(wrapper, "_fiar_staging_mode", None) == "events"
        return output

    monkeypatch.setattr(wrapper_class, "run", spoil_events)
    status, rows = bench_plan()
    assert (status, [row["wrong"] for row in rows]) == (1, [0, 0, 3] * 2)


@pytest.mark.gpu
def test_on_a_gpu_each_mode_gives_stocks_output(real_gpu):
    assert [row["wrong"] for row in attention.plan_rows([4], 3)] == [0] * 6

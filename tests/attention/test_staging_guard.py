"""What the guard finds, reports and refuses, and its buffers under threads and streams."""

import contextlib
import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import flashinfer
import pytest
import torch

from fiar import SetupError, UsageError
from fiar.attention import guard_staging, wrappers
from tests.attention import plans
from tests.attention.gpus import SimulatedEvent
from tests.attention.plans import expected_metadata, plan_ahead


def test_report_names_what_flashinfer_guards_itself(simulated_gpu):
    report = guard_staging()
    upstream = {name for name, guard in report.items() if guard == "flashinfer"}
    assert len(report) == (10 if plans.IS_06 else 9)
    assert set(report.values()) <= {"events", "flashinfer"}
    assert upstream == (
        set()
        if plans.IS_06
        else {
            "BatchMLAPagedAttentionWrapper",
            "BatchPrefillWithPagedKVCacheWrapper",
            "BatchPrefillWithRaggedKVCacheWrapper",
        }
    )


def test_wrappers_that_plan_on_the_device_are_guarded_too(simulated_gpu):
    guard_staging()
    workspace = plans.scratch("cpu")
    made = [
        (flashinfer.BatchAttention(device="cpu"), "page_locked_int_workspace_buffer"),
        (flashinfer.VariableBlockSparseAttentionWrapper(workspace), None),
    ]
    if plans.IS_06:
        made.append((flashinfer.decode.BatchDecodeMlaWithPagedKVCacheWrapper(workspace), None))
    for wrapper, name in made:
        first, second = (getattr(wrapper, name or "_pin_memory_int_workspace_buffer") for _ in "12")
        assert first.data_ptr() != second.data_ptr()


def test_guarding_one_wrapper_leaves_the_others_stock(simulated_gpu):
    expected = expected_metadata(simulated_gpu, plans.decode, range(2))
    guarded, stock = plans.decode("cpu"), plans.decode("cpu")
    guard_staging(guarded.holder)
    assert isinstance(guarded.holder, type(stock.holder))
    assert inspect.signature(guarded.holder.plan) == inspect.signature(stock.holder.plan)
    assert plan_ahead(simulated_gpu, stock, expected) == ([False, True], True)


def test_guarding_again_only_changes_the_mode(simulated_gpu):
    first, second = plans.decode("cpu").holder, plans.decode("cpu").holder
    guard_staging(first, mode="pageable")
    guard_staging(mode="pageable")
    plan = type(second).plan
    guard_staging()
    assert type(second).plan is plan
    assert not first._pin_memory_int_workspace_buffer.is_pinned()
    assert second._pin_memory_int_workspace_buffer.is_pinned()
    guard_staging(first)
    assert first._pin_memory_int_workspace_buffer.is_pinned()


def test_an_engines_object_is_searched_for_wrappers(simulated_gpu):
    class Builder:
        def __init__(self):
            self.itself = self
            self.by_batch_size = {1: plans.decode("cpu").holder, 2: [plans.pod("cpu").holder]}

    assert guard_staging(Builder()) == {
        "BatchDecodeWithPagedKVCacheWrapper": "events",
        "PODWithPagedKVCacheWrapper": "events",
    }


@pytest.mark.parametrize("holder", [None, [], "decode", flashinfer.PODWithPagedKVCacheWrapper])
def test_what_holds_no_wrapper_is_refused(simulated_gpu, holder):
    with pytest.raises(UsageError, match="no FlashInfer wrapper"):
        guard_staging(holder)


def test_an_unknown_mode_is_refused(simulated_gpu):
    with pytest.raises(UsageError, match="'events' or 'pageable', not 'pinned'"):
        guard_staging(mode="pinned")


def test_a_wrapper_of_unknown_shape_is_named(monkeypatch):
    monkeypatch.setattr(flashinfer.PODWithPagedKVCacheWrapper, "__init__", lambda self: None)
    with pytest.raises(SetupError, match="PODWithPagedKVCacheWrapper stages its plan"):
        wrappers.wrapper_classes.__wrapped__()


def test_missing_flashinfer_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.attention", None)
    with pytest.raises(SetupError, match=r"fiar\[flashinfer\]"):
        wrappers.wrapper_classes.__wrapped__()


def test_a_stalled_stream_does_not_stop_the_others(simulated_gpu):
    ((written, metadata),) = expected_metadata(simulated_gpu, plans.fast_decode_plan, [1])
    guard_staging()
    stalled, running = plans.fast_decode_plan("cpu"), plans.fast_decode_plan("cpu")
    with simulated_gpu.new_stream():
        still_queued = simulated_gpu.hold()
        stalled.plan(1)
    for number in range(2, 40):
        running.plan(number)
    assert still_queued()
    simulated_gpu.finish()
    assert stalled.on_device()[0][written].equal(metadata)


def test_taking_turns_between_streams_wastes_no_buffers(simulated_gpu):
    expected = expected_metadata(simulated_gpu, plans.decode, range(11))
    guard_staging()
    cases, still_queued = [plans.decode("cpu") for _ in expected], []
    for number, case in enumerate(cases):
        with simulated_gpu.new_stream():
            still_queued.append(simulated_gpu.hold())
            case.plan(number)
    assert all(is_queued() for is_queued in still_queued)
    simulated_gpu.finish()
    for case, (written, metadata) in zip(cases, expected, strict=True):
        assert case.on_device()[0][written].equal(metadata)


@pytest.mark.parametrize("is_idle", [True, False])
@pytest.mark.parametrize("earlier_plans", range(11))
def test_9_plans_fit_wherever_in_a_loan_the_gpu_stalls(simulated_gpu, earlier_plans, is_idle):
    expected = expected_metadata(simulated_gpu, plans.fast_decode_plan, range(9))
    guard_staging()
    case = plans.fast_decode_plan("cpu")
    for number in range(earlier_plans):
        if not is_idle:
            simulated_gpu.hold()
        case.plan(number)
        simulated_gpu.finish()
    assert plan_ahead(simulated_gpu, case, expected) == ([True] * 9, True)


@pytest.mark.parametrize("earlier_plans_ahead", [0, 6, 8, 14])
def test_one_plan_in_five_pays_for_an_event(simulated_gpu, earlier_plans_ahead):
    guard_staging()
    case = plans.fast_decode_plan("cpu")
    waits_while_ahead(simulated_gpu, case, earlier_plans_ahead, 23)
    simulated_gpu.finish()
    for number in range(20):
        case.plan(number)
    with spy(SimulatedEvent, "record") as record, spy(SimulatedEvent, "query") as query:
        for number in range(30):
            case.plan(number)
    assert (record.call_count, query.call_count) == (6, 6)


def spy(cls, name):
    return mock.patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))


def waits_while_ahead(gpu, case, plans_ahead, count):
    """How many plans waited, with the GPU always that many plans behind."""
    ends, waits = [], 0
    gpu.hold()
    for number in range(count):
        if number > plans_ahead:
            ends[number - plans_ahead - 1].synchronize()
        queued = list(gpu.stream.queue)
        case.plan(number)
        waits += gpu.stream.queue[: len(queued)] != queued
        ends.append(torch.cuda.Event())
        ends[-1].record()
    return waits


@pytest.mark.parametrize(
    ("plans_of_idle_threads", "plans_ahead"), [([], 8), ([1], 8), ([1, 1, 1], 8), ([40], 7)]
)
def test_a_host_that_stays_ahead_never_waits(simulated_gpu, plans_of_idle_threads, plans_ahead):
    guard_staging()
    case = plans.fast_decode_plan("cpu")
    with contextlib.ExitStack() as alive:
        for count in plans_of_idle_threads:
            thread = alive.enter_context(ThreadPoolExecutor(1))
            list(thread.map(case.plan, range(count)))
        assert waits_while_ahead(simulated_gpu, case, plans_ahead, 60) == 0
        assert waits_while_ahead(simulated_gpu, case, 14, 60) > 0


def test_a_loan_follows_what_other_threads_hold(simulated_gpu):
    guard_staging()
    case = plans.fast_decode_plan("cpu")

    def events_in_20_plans():
        for number in range(10):
            case.plan(number)
        with spy(SimulatedEvent, "record") as record:
            for number in range(20):
                case.plan(number)
        return record.call_count

    assert events_in_20_plans() == 4
    with ThreadPoolExecutor(1) as thread:
        thread.submit(case.plan, 0).result()
        assert events_in_20_plans() == 5
    assert events_in_20_plans() == 4


@pytest.mark.parametrize("earlier_plans", range(9, 20))
def test_a_change_of_stream_does_not_wait(simulated_gpu, earlier_plans):
    guard_staging()
    case, stream = plans.fast_decode_plan("cpu"), simulated_gpu.stream
    waits_while_ahead(simulated_gpu, case, 7, earlier_plans)  # which leaves 8 queued
    queued = list(stream.queue)
    with simulated_gpu.new_stream():
        case.plan(0)
    assert stream.queue[: len(queued)] == queued


def test_threads_never_hold_the_same_buffer(simulated_gpu):
    """Between reading the attribute and the native call, another thread may plan."""
    guard_staging()
    wrapper, everyone = plans.decode("cpu").holder, threading.Barrier(20)

    def hold_a_buffer(_):
        address = wrapper._pin_memory_int_workspace_buffer.data_ptr()
        everyone.wait(60)
        return address

    with ThreadPoolExecutor(everyone.parties) as pool:
        assert len(set(pool.map(hold_a_buffer, range(everyone.parties)))) == everyone.parties


def test_buffers_of_finished_threads_come_back(simulated_gpu):
    expected = expected_metadata(simulated_gpu, plans.decode, range(9))
    guard_staging()
    case, everyone = plans.decode("cpu"), threading.Barrier(10)

    def hold_a_buffer(_):
        assert case.holder._pin_memory_int_workspace_buffer.is_pinned()
        everyone.wait(60)

    with ThreadPoolExecutor(everyone.parties) as pool:
        list(pool.map(hold_a_buffer, range(everyone.parties)))
    assert plan_ahead(simulated_gpu, case, expected) == ([True] * 9, True)


def test_the_dispatcher_needs_no_torch():
    code = (
        "import sys, fiar.attention\n"
        "fiar.attention.Dispatcher(8).dispatch(3, 3, 1)\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

"""The staging race and its guard, on FlashInfer's real wrappers."""

import contextlib
import gc

import flashinfer
import pytest
import torch

from fiar import UsageError
from fiar.attention import Fence, guard_staging
from tests.attention import plans
from tests.attention.plans import expected_metadata, plan_ahead

MODES = ["events", "pageable"]
OPEN = plans.ALWAYS_OPEN + (plans.OPEN_IN_06 if plans.IS_06 else [])
# MLA in 0.7 insists on CUDA tensors.
EVERY_CASE = [
    pytest.param(gpu, case, marks=[pytest.mark.gpu] if gpu == "real_gpu" else [])
    for gpu in ("simulated_gpu", "real_gpu")
    for case in plans.ALWAYS_OPEN + plans.OPEN_IN_06
    if plans.IS_06 or (gpu, case) != ("simulated_gpu", plans.mla)
]


@pytest.mark.parametrize(("any_gpu", "make_case"), EVERY_CASE, indirect=["any_gpu"])
def test_a_second_plan_corrupts_the_first_unless_guarded(any_gpu, make_case):
    expected = expected_metadata(any_gpu, make_case, range(2))
    stock = make_case(any_gpu.device)
    assert plan_ahead(any_gpu, stock, expected) == ([make_case not in OPEN, True], True)
    for mode in MODES:
        case = make_case(any_gpu.device)
        report = guard_staging(case.holder, mode=mode)
        assert set(report.values()) == {mode if make_case in OPEN else "flashinfer"}
        intact, ran_ahead = plan_ahead(any_gpu, case, expected)
        assert intact == [True, True], mode
        # MLA's metadata is large enough for a pageable copy to block the host.
        assert ran_ahead or (make_case, mode) == (plans.mla, "pageable"), mode


@pytest.mark.parametrize("mode", MODES)
def test_one_call_guards_old_and_new_wrappers(any_gpu, mode):
    made = [plans.decode, plans.fast_decode_plan, plans.batch_pod, plans.paged_prefill]
    expected = [expected_metadata(any_gpu, make, range(2)) for make in made]
    old = [make(any_gpu.device) for make in made[:2]]
    guard_staging(mode=mode)
    new = [make(any_gpu.device) for make in made[2:]]
    for case, metadata in zip(old + new, expected, strict=True):
        assert plan_ahead(any_gpu, case, metadata) == ([True, True], True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size_mib", [1, 8, 20])
def test_the_guard_outlasts_reset_workspace_buffer(any_gpu, mode, size_mib):
    expected = expected_metadata(any_gpu, plans.decode, range(2))
    case = plans.decode(any_gpu.device)
    guard_staging(case.holder, mode=mode)
    integers = torch.empty(size_mib << 20, dtype=torch.uint8, device=any_gpu.device)
    case.holder.reset_workspace_buffer(plans.scratch(any_gpu.device), integers)
    assert plan_ahead(any_gpu, case, expected) == ([True, True], True)
    staging = case.holder._pin_memory_int_workspace_buffer
    assert staging.nbytes >= integers.nbytes
    assert staging.is_pinned() == (mode == "events")


@pytest.mark.parametrize("make_case", [plans.decode, plans.fast_decode_plan])
@pytest.mark.parametrize(("count", "waits"), [(9, False), (30, True)])
def test_the_host_runs_ahead_until_the_buffers_run_out(any_gpu, make_case, count, waits):
    expected = expected_metadata(any_gpu, make_case, range(count))
    case = make_case(any_gpu.device)
    guard_staging(case.holder)
    assert plan_ahead(any_gpu, case, expected) == ([True] * count, not waits)


def test_guarding_a_wrapper_spares_the_copy_it_has_queued(any_gpu):
    ((written, metadata),) = expected_metadata(any_gpu, plans.decode, [1])
    case = plans.decode(any_gpu.device)
    stock_address = case.holder._pin_memory_int_workspace_buffer.data_ptr()
    still_queued = any_gpu.hold()
    case.plan(1)
    guard_staging(case.holder)
    other = torch.empty(8 << 20, dtype=torch.uint8, pin_memory=True).fill_(0xEE)
    assert still_queued()
    assert other.data_ptr() != stock_address
    any_gpu.finish()
    assert torch.equal(case.on_device()[0][written], metadata)


@pytest.mark.parametrize("guard", ["all", "each"])
def test_51_wrappers_pin_under_128_mib(any_gpu, guard):
    workspace, wrappers = plans.scratch(any_gpu.device), []
    gc.collect()
    any_gpu.drop_cached_pinned_memory()
    if guard == "all":
        guard_staging()
    for _ in range(51):
        wrappers.append(flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace))
        if guard == "each":
            guard_staging(wrappers[-1])
    any_gpu.hold()
    for wrapper in wrappers:
        wrapper.plan(*plans.paged(0, any_gpu.device), *plans.SHAPE)
    print("pinned MiB:", any_gpu.pinned_bytes() / (1 << 20))
    assert 64 << 20 < any_gpu.pinned_bytes() < 128 << 20


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("make_case", [plans.decode, plans.decode_graph, plans.paged_prefill])
def test_plan_during_capture_is_refused(any_gpu, make_case, mode):
    expected = expected_metadata(any_gpu, make_case, range(2))
    case = make_case(any_gpu.device)
    guard_staging(case.holder, mode=mode)
    with any_gpu.capture(), pytest.raises(UsageError, match="plan before the capture"):
        case.plan(0)
    assert plan_ahead(any_gpu, case, expected) == ([True, True], True)


def test_fast_decode_plan_during_capture_is_refused(any_gpu):
    case = plans.fast_decode_plan(any_gpu.device)
    guard_staging(case.holder)
    # FlashInfer wraps whatever this path raises.
    with any_gpu.capture(), pytest.raises(RuntimeError, match="plan before the capture"):
        case.plan(0)


def test_reused_pinned_inputs_need_the_fence(any_gpu):
    def upload_twice(fence):
        pinned, uploads, still_queued = torch.zeros(4, pin_memory=True), [], []
        for value in 1, 2:
            still_queued.append(any_gpu.hold())
            with fence:
                pinned.fill_(value)
                uploads.append(any_gpu.upload(pinned))
        assert still_queued[1](), "it waited for more than the first copy"
        any_gpu.finish()
        return [int(upload[0]) for upload in uploads]

    assert upload_twice(contextlib.nullcontext()) == [2, 2]
    assert upload_twice(Fence()) == [1, 2]


def test_fence_refuses_misuse_and_stays_usable(any_gpu):
    fence = Fence()
    with any_gpu.capture(), pytest.raises(UsageError, match="capture"), fence:
        pass
    with pytest.raises(UsageError, match="already entered"), fence:
        still_queued = any_gpu.hold()
        with fence:
            pass
    assert still_queued()
    with fence:  # the block that failed still counts
        assert not still_queued()

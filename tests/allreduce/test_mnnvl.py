"""The mnnvl backend through the real FlashInfer, with only its allocation and launch replaced."""

import pytest
import torch

import fiar
from fiar.backends.flashinfer import StoreCommBackend
from fiar.distributed.store import StoreGroup
from tests.allreduce import mnnvl_cases
from tests.support.flashinfer_on_cpu import gather_between_threads, mnnvl_on_cpu, trtllm_on_cpu
from tests.support.ranks import run_threads
from tests.support.reference import Problem, check_call

MIB = 1 << 20


@pytest.fixture(autouse=True)
def one_thread_a_rank():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def test_flashinfer_alone_crashes_at_seven_tokens():
    from flashinfer import comm

    def rank(group):
        workspace = comm.create_allreduce_fusion_workspace(
            *("mnnvl", 8, group.rank(), 73, 512, torch.bfloat16),
            comm_backend=StoreCommBackend(StoreGroup.of(group, 60)),
        )
        with pytest.raises(ValueError, match="Buffer: 698368 bytes, Required: 802816 bytes"):
            x = torch.zeros(7, 7168, dtype=torch.bfloat16)
            comm.allreduce_fusion(x, workspace, comm.AllReduceFusionPattern.kAllReduce)
        workspace.destroy()

    with mnnvl_on_cpu():
        run_threads(8, rank)


@pytest.mark.extended
def test_every_token_count_to_200_is_right_without_the_fallback():
    with mnnvl_on_cpu(gather_between_threads(8)) as device:
        results = run_threads(8, mnnvl_cases.every_token_count, "cpu")
    assert results == [mnnvl_cases.EXPECTED_KINDS] * 8
    wide = [launch for launch in device.launches if launch[1] == 7168]
    assert all(fused for *_, fused in wide)
    assert {strategy for tokens, _, strategy, _ in wide if 7 <= tokens <= 9} == {"twoshot"}


@pytest.mark.extended
def test_undeclared_and_odd_hidden_sizes_and_strided_inputs():
    with mnnvl_on_cpu(gather_between_threads(8)):
        stats = run_threads(8, mnnvl_cases.other_hidden_sizes_and_layouts, "cpu")[0]
    assert stats["collective"] == 0
    assert stats["oneshot"] and stats["twoshot"] and stats["chunked"]


def sizes(group, demands, cap=None, backend="mnnvl"):
    with fiar.AllReduce(
        group, demands, device="cpu", backend=backend, max_workspace_bytes=cap
    ) as ar:
        check_call(ar, Problem.make(ar.world_size, 56, 7168, torch.bfloat16), exact=False)
        reasons = {ar.route(tokens, 7168, "bf16").reason for tokens in range(1, 57)}
        return ar.backend, ar.allocation_bytes, ar.buffer_bytes, reasons, ar.passed_over


def test_the_order_of_demands_has_no_effect_and_leaves_no_hole():
    demands = [fiar.Demand(512, 73), fiar.Demand(7168, 56)]
    with mnnvl_on_cpu():
        results = run_threads(8, lambda group: sizes(group, demands[:: 1 - group.rank() % 2 * 2]))
    assert all(result == results[0] for result in results)
    assert results[0][3] == {"fits"}


def test_the_real_size_is_read_back_from_a_coarser_driver():
    with mnnvl_on_cpu(granularity_bytes=256 * MIB):
        _, allocation, buffer, reasons, _ = run_threads(2, sizes, [fiar.Demand(512, 1)])[0]
    assert allocation == 256 * MIB
    assert 85 * MIB < buffer < 86 * MIB
    assert reasons == {"fits"}


def test_a_driver_that_rounds_past_the_cap_is_a_reason_to_move_on():
    with mnnvl_on_cpu(granularity_bytes=256 * MIB):
        backend, *_, passed_over = run_threads(2, sizes, [fiar.Demand(512, 1)], 4 * MIB, "auto")[0]
    assert backend == "collective"
    assert "past max_workspace_bytes" in passed_over["mnnvl"]


@pytest.mark.parametrize(("cap", "allocation"), [(None, 8 * MIB), (7 * MIB, 4 * MIB)])
def test_the_misaligned_buffers_of_older_releases_are_avoided(monkeypatch, cap, allocation):
    from flashinfer.comm.trtllm_mnnvl_ar import MNNVLAllReduceFusionWorkspace

    # Later releases floor a buffer to twice this. Those before 0.6.18 floor it to 16 as they are.
    monkeypatch.setattr(MNNVLAllReduceFusionWorkspace, "PACKED_ALIGNMENT_BYTES", 8, raising=False)
    with mnnvl_on_cpu() as device:
        _, taken, buffer, *_ = run_threads(8, sizes, [fiar.Demand(7168, 56)], cap)[0]
    assert device.allocations == [6 * MIB, allocation]
    assert (taken, buffer % 32) == (allocation, 0)
    assert any(strategy == "twoshot" for _, _, strategy, _ in device.launches)


@pytest.mark.parametrize(("version", "fused_pdl"), [("0.6.16.post3", False), ("0.7.6", True)])
def test_trtllm_uses_pdl_only_where_it_waits_before_it_reads(monkeypatch, version, fused_pdl):
    def rank(group):
        with fiar.AllReduce(group, fiar.Demand(64, 8), device="cpu", backend="trtllm", pdl=True):
            pass  # the self-test makes both kinds of call

    monkeypatch.setattr("flashinfer.version.__version__", version)
    with trtllm_on_cpu() as device:
        run_threads(2, rank)
    used = {(fused, pdl) for (*_, fused), pdl in zip(device.launches, device.pdl, strict=True)}
    assert used == {(False, True), (True, fused_pdl)}

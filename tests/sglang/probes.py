"""Calls that the small model does not make, through SGLang's own code in its live schedulers."""

import functools
import time
import traceback
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import wrapt
from sglang.srt.layers import flashinfer_comm_fusion
from sglang.srt.layers.attention import flashinfer_backend
from sglang.srt.layers.layer_boundary.fusions import allreduce as boundary
from sglang.srt.layers.layer_boundary.fusions.cutedsl import CuteDSLWorkspace
from sglang.srt.layers.layer_boundary.fusions.moe_finalize import MoeDeferredFinalize
from sglang.srt.layers.layernorm import RMSNorm
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.runtime_context import get_parallel

from fiar.attention.staging_buffers import this_thread
from fiar.backends.base import Backend
from fiar.runtime.halves import HALVES
from fiar.serving import status
from fiar.sglang import patches, staging
from tests.sglang.engine import DRAFTER, TARGET, TIMEOUT_S

EPS = 1e-5
holding = []


def run_in_schedulers(names):
    """They run when the state is asked for. It then has each rank's traceback, or None."""

    def get_internal_state(original, scheduler, args, kwargs):
        def outcome(name):
            workspace = scheduler.fiar.workspace
            if workspace:
                workspace.traffic.__init__(workspace.backends)
            torch.manual_seed(dist.get_rank())
            try:
                globals()[name](workspace)
            except Exception:
                return traceback.format_exc()

        state = vars(scheduler).setdefault("before_probes", original(*args, **kwargs))
        outcomes = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, {name: outcome(name) for name in names})
        state.internal_state["probes"] = outcomes
        return state

    # Outside the plugin's own wrapper, which is put on just before this runs.
    def init(original, scheduler, args, kwargs):
        wrapt.wrap_function_wrapper(Scheduler, "get_internal_state", get_internal_state)
        original(*args, **kwargs)

    wrapt.wrap_function_wrapper(Scheduler, "init_model_worker", init)
    Backend.hold_failed_calls = lambda backend: holding.append(backend.name)


def stall_rank_1():
    def normalise(original, norm, args, kwargs):
        time.sleep(TIMEOUT_S * dist.get_rank())
        return original(*args, **kwargs)

    wrapt.wrap_function_wrapper(RMSNorm, "forward_with_allreduce_fusion", normalise)


def counts(workspace):
    kinds = [kind for kind in workspace.traffic.calls_made() if kind.backend != "sglang"]
    assert {kind.backend for kind in kinds} <= {"host"}
    return {(kind.hidden, kind.pattern) for kind in kinds}


def summed(x):
    total = x.to(torch.float64, copy=True)
    dist.all_reduce(total)
    return total


def norm_of(hidden):
    norm = RMSNorm(hidden, EPS).bfloat16().requires_grad_(False)
    norm.weight.copy_(torch.linspace(0.5, 1.5, hidden))
    return norm


def assert_normed(results, x, residual, weight):
    added = summed(x) + residual
    normed = added * (added.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight
    for result, expected in zip(results, (normed, added), strict=True):
        torch.testing.assert_close(result.double(), expected, atol=2**-4, rtol=2**-6)


def at_a_boundary(norm, x, residual):
    return boundary.fused_ffn_input(SimpleNamespace(norm=norm), x, residual, None)


def the_largest_batch_fuses_and_keeps_its_residual(workspace):
    norm, (x, residual) = norm_of(DRAFTER), torch.randn(2, 2049, DRAFTER).bfloat16()
    kept = residual[1:].clone()
    assert at_a_boundary(norm, x, residual) is None
    assert_normed(at_a_boundary(norm, x[1:], residual[1:]), x[1:], kept, norm.weight)
    assert torch.equal(residual[1:], kept)
    assert counts(workspace) == {(DRAFTER, "norm")}


def what_no_kernel_takes_is_left_to_sglang(workspace):
    for tokens, hidden in (3, 100), (1100, 2 * DRAFTER):  # unaligned rows; past the cutoff
        norm, (x, residual) = norm_of(hidden), torch.randn(2, tokens, hidden).bfloat16()
        assert_normed(at_a_boundary(norm, x.clone(), residual), x, residual, norm.weight)
    assert counts(workspace) == set()


def a_compiled_layer_is_one_graph_for_all_sizes(workspace):
    graphs, plan = [], SimpleNamespace(norm=norm_of(TARGET))

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=keep, fullgraph=True)
    def layer(x, residual):
        takes_sums = get_parallel().tp_group._can_use_flashinfer_allreduce(x)
        return takes_sums, boundary.fused_ffn_input(plan, x, residual, None)

    for tokens in 5, 700:
        x, residual = (torch.randn(tokens, TARGET).bfloat16() for _ in range(2))
        for tensor in x, residual:
            torch._dynamo.mark_dynamic(tensor, 0, min=2, max=2048)
        takes_sums, results = layer(x, residual)
        assert takes_sums
        assert_normed(results, x, residual, plan.norm.weight)
    assert len(graphs) == 1
    assert (counts(workspace), workspace.traffic.calls_made().total()) == ({(TARGET, "norm")}, 2)


def a_plain_sum_goes_to_fiar_on_its_own_group_alone(workspace):
    group, x = get_parallel().tp_group, torch.randn(9, TARGET).bfloat16()
    assert group._can_use_flashinfer_allreduce(x)
    assert torch.equal(group._flashinfer_allreduce(x), summed(x).bfloat16())
    assert counts(workspace) == {(TARGET, "sum")}
    assert not group._can_use_flashinfer_allreduce(x[:, :100].contiguous())
    key = group.device_group, object()
    assert not flashinfer_comm_fusion.can_use_flashinfer_allreduce(
        x, use_attn_tp_group=True, expected_world_size=2, expected_group_key=key
    )


def gathers_and_reduce_scatters_go_by_the_table(workspace):
    group, table = get_parallel().tp_group, workspace.allreduce.routing_table
    shards = [torch.arange(4 * TARGET).view(4, -1).float() + rank for rank in range(2)]
    own, total = shards[group.rank_in_group], sum(shards).chunk(2)[group.rank_in_group]

    def sides():
        assert torch.equal(group.all_gather(own), torch.cat(shards, -1))
        joined, share = torch.zeros(2, 4, TARGET), torch.zeros(2 * TARGET)
        group.all_gather_into_tensor(joined.view(8, -1), own)
        assert torch.equal(joined, torch.stack(shards))
        joined[1 - group.rank_in_group] = 0
        group.all_gather_into_tensor(joined.view(8, -1), joined[group.rank_in_group])
        assert torch.equal(joined, torch.stack(shards))
        group.reduce_scatter_tensor(share.view(2, -1), own)
        assert torch.equal(share, total.flatten())
        whole = own.clone()
        group.reduce_scatter_tensor(whole.chunk(2)[group.rank_in_group], whole)
        assert torch.equal(whole.chunk(2)[group.rank_in_group], total)
        return status.stats_by_collective(workspace)

    assert sides() == {
        "all_gather": {"taken": 0, "left": 3},
        "reduce_scatter": {"taken": 0, "left": 2},
    }
    # Nothing is timed on CPUs.
    with mock.patch.dict(table.bands, dict.fromkeys(HALVES, table.bands["sum"])):
        assert sides() == {
            "all_gather": {"taken": 3, "left": 3},
            "reduce_scatter": {"taken": 2, "left": 2},
        }
        compiled = torch.compile(group.all_gather, backend="eager", fullgraph=True)
        assert torch.equal(compiled(own), torch.cat(shards, -1))


def sglang_makes_no_workspace_of_its_own(workspace):
    with (
        mock.patch.object(flashinfer_comm_fusion, "_flashinfer_comm"),
        mock.patch.object(flashinfer_comm_fusion, "ensure_workspace_initialized") as make,
    ):
        flashinfer_comm_fusion.pre_initialize_workspaces(2048, DRAFTER, torch.bfloat16)
    make.assert_not_called()


def failed_calls_are_held_on_the_gpu(workspace):
    assert holding == ["host"]


def no_all_reduce_is_patched(workspace):
    for patch in patches.WHILE_SERVING:
        function = wrapt.resolve_path(patch.function.module, patch.function.name)[2]
        assert not isinstance(function, wrapt.FunctionWrapper | functools.partial), patch.function


def each_fast_prefill_plan_stages_in_a_buffer_of_its_own(workspace):
    """Pinned memory and the planner need a GPU."""
    wrapper, buffers = mock.MagicMock(_backend="fa2"), [object(), object()]
    lengths, indptr = torch.ones(1, dtype=torch.int32), torch.arange(2, dtype=torch.int32)
    on_host = {"qo_indptr_host": indptr, "kv_indptr_host": indptr, "kv_lens_host": lengths}
    with mock.patch.object(this_thread.buffers, "take_pinned", side_effect=buffers):
        for _ in buffers:
            flashinfer_backend.fast_prefill_plan(
                *(wrapper, indptr, indptr, lengths, lengths, 8, 8, 64, 1),
                **on_host,
                max_q_len=1,
                max_kv_len=1,
            )
    assert [call.args[2] for call in wrapper._cached_module.plan.call_args_list] == buffers


def the_guard_covers_the_decode_wrapper(workspace):
    from flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper as Wrapper

    assert staging.guard().startswith("fiar guards")
    assert isinstance(Wrapper._pin_memory_int_workspace_buffer, property)


def a_deferred_moe_is_finalized(workspace):
    tokens, top_k, norm = 5, 3, norm_of(TARGET)
    service = CuteDSLWorkspace(hidden_size=TARGET, top_k=top_k, rms_epsilon=EPS)
    service.prepare(max_m=16384)
    assert [service.supports(m) for m in (0, 1, 2048, 2049)] == [False, True, True, False]
    # As FlashInfer's MoE leaves them: flat, padded, and -1 for an expert on another rank.
    rows = torch.randperm(40)[: (tokens + 2) * top_k].int()
    rows[1::4] = -1
    experts, (shared, residual) = torch.randn(40, TARGET), torch.randn(2, tokens, TARGET).bfloat16()
    for dtype, shared_output in (torch.bfloat16, shared), (torch.float32, None):
        deferred = SimpleNamespace(
            gemm2_out=experts.bfloat16(),
            expert_weights=torch.rand(len(rows)).to(dtype),
            expanded_idx_to_permuted_idx=rows,
            top_k=top_k,
        )
        x = torch.zeros(tokens, TARGET) + (0 if shared_output is None else shared)
        for slot, row in enumerate(rows[: tokens * top_k].tolist()):
            if row != -1:
                x[slot // top_k] += deferred.expert_weights[slot] * deferred.gemm2_out[row].float()
        handoff = MoeDeferredFinalize.from_flashinfer(
            deferred, gated_shared_output=shared_output, m=tokens, reduce=None
        )
        assert_normed(service.finalize(handoff, residual, norm.weight), x, residual, norm.weight)
    compiled = torch.compile(service.finalize, backend="eager", fullgraph=True)
    assert_normed(compiled(handoff, residual, norm.weight), x, residual, norm.weight)
    results = service.all_reduce_residual_rms_norm(shared, residual, norm.weight)
    assert_normed(results, shared, residual, norm.weight)
    assert counts(workspace) == {(TARGET, "moe+norm"), (TARGET, "norm")}

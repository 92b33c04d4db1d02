"""The plugin's MoE finalize and mix on `cuda`, with vLLM's operands and its torch definitions."""

from types import SimpleNamespace

import pytest
import torch

import fiar
from tests.support.ranks import run_ranks
from tests.vllm.moe_cases import EPS, Finalize, Mix

RANKS, MINIMAX_HIDDEN, DEEPSEEK_HIDDEN = 2, 6144, 4096
TOKENS = 1, 33, 130


def vllms_kernel(*_):
    raise AssertionError("the call was left to vLLM")


def eager_and_replayed(call):
    eager, graph = call(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = call()
    graph.replay()
    torch.cuda.synchronize()
    return eager, replayed


def check_finalize(rank, tokens, weights_dtype, device):
    from fiar.engines.vllm.moe_finalize import finalize

    case = Finalize(rank, RANKS, tokens, MINIMAX_HIDDEN, weights_dtype, device)
    operands = case.moe_output, case.residual, case.weight, EPS
    for result in eager_and_replayed(lambda: finalize(vllms_kernel, *operands)):
        case.check(*result)


def check_mix(rank, tokens, device):
    from fiar.engines.vllm.hyper import Unsummed, mix

    case = Mix(rank, RANKS, tokens, DEEPSEEK_HIDDEN, device)
    for mixed in eager_and_replayed(lambda: mix(vllms_kernel, Unsummed(case.x), *case.operands)):
        assert torch.equal(mixed, case.mixed)


def both_steps(group):
    from fiar.engines.vllm import worker
    from fiar.engines.workspace import WorkspaceProxy

    demand = fiar.Demand(MINIMAX_HIDDEN, max(TOKENS), "bfloat16")
    ar = fiar.AllReduce(group, demand, backend="cuda", pdl=True, release_early=True)
    live, deployment = WorkspaceProxy(ar, None), SimpleNamespace(batch_invariant=False)
    worker._attachment = SimpleNamespace(workspace=lambda: live, deployment=deployment)
    for tokens in TOKENS:
        check_finalize(ar.rank, tokens, torch.float32, ar.device)
        check_finalize(ar.rank, tokens, torch.bfloat16, ar.device)
        check_mix(ar.rank, tokens, ar.device)
    ar.check()
    return {(pattern, backend) for _, pattern, backend, _ in live.calls}


@pytest.mark.gpu
def test_both_run_on_fiars_kernel_eagerly_and_in_a_graph():
    expected = {("moe+mxfp8", "cuda"), ("hyper", "cuda")}
    assert run_ranks(RANKS, both_steps, device="cuda") == [expected] * RANKS

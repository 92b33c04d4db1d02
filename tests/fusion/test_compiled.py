"""Whole compilations, on real ranks."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import fiar.fusion
from fiar.gemm import kernel, tuning
from fiar.runtime.routing_table import Band
from tests.fusion import fp8, layers
from tests.fusion.models import Block, assert_close, llama, operands, summed
from tests.support.ranks import run_ranks

HIDDEN = 512


def skip_the_cache():
    """A hit has no report. A rank's environment is set too late: torch reads it on import."""
    torch._inductor.config.fx_graph_cache = False


def any_token_count(group, device):
    """One graph, with direct calls, rewritten ones and torch's own, for every route."""
    skip_the_cache()
    block = Block(llama, operands(hidden=HIDDEN, device=device)[2], 0.25)
    demands = [fiar.Demand(HIDDEN, 8)]
    ar = fiar.AllReduce(
        group, demands, device=device, max_workspace_bytes="2MiB", cutoff_bytes="3MiB"
    )

    def model(x, residual):
        first = ar.all_reduce(x[:, :8])  # needed last, so a scheduler would like to sink it
        normed, residual = block(x, residual)
        largest = summed(x[:, :16].float(), "max")
        second, _ = ar.all_reduce_rmsnorm(x[:, :32], block.weight[:32])
        return normed, residual, summed(x[:, :64]), second, largest, first

    compiled, routes = torch.compile(model, fullgraph=True, dynamic=True), set()
    with ar, torch.no_grad(), fiar.fusion.enable(ar) as fusion:
        for tokens in 5, 2, 1500 if device == "cuda" else 40, 4000:
            x = operands(tokens, seed=1 + group.rank(), hidden=HIDDEN, device=device)[0]
            residual = operands(tokens, hidden=HIDDEN, device=device)[1]
            # The other rank runs it uncompiled, so any other order or route would show.
            results = (model if group.rank() else compiled)(x, residual)
            assert_close(results, model(x, residual))
            routes.add(ar.route(tokens, HIDDEN, x.dtype).kind)
    assert routes >= {"oneshot", "chunked", "collective"}
    return fusion.reports, counters["stats"]["unique_graphs"]


@pytest.mark.extended
def test_one_graph_serves_every_route_in_order():
    reports = [fiar.fusion.Report(1, 1, ("not a sum",))]
    assert run_ranks(2, any_token_count, "cpu") == [(reports, 1), ([], 0)]


def ranks_that_differ(group):
    """Rank 0 fuses the sum, and rank 1 is not compiled, until the group gives way to another."""
    skip_the_cache()
    x, residual, weight = operands(seed=group.rank())
    block = Block(llama, weight, 0.25)
    compiled = torch.compile(block, fullgraph=True, disable=group.rank() > 0)
    with fiar.AllReduce(group, [fiar.Demand(64, 8)], device="cpu") as ar, torch.no_grad():
        expected = block(x, residual)
        for slow in None, "sum", "norm":  # as if timing had found the fallback faster for it
            ar._runner.calls.clear()
            bands = {slow: [Band(1 << 30, ("collective", "host"))]}
            with mock.patch.dict(ar.routing_table.bands, bands), fiar.fusion.enable(ar):
                assert_close(compiled(x, residual), expected)
        fiar.fusion.enable(ar)
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert_close(compiled(x, residual), (llama(x + residual, weight, 0.25), x + residual))
        return sum(ar.stats().values())


@pytest.mark.extended
def test_ranks_agree_on_who_makes_a_sum():
    assert run_ranks(2, ranks_that_differ) == [2, 2]


def several_layers(group):
    """Ranks differ in their biases too, so a bias added before the sum would show."""
    skip_the_cache()
    matrix = torch.eye(64, dtype=torch.bfloat16).flip(0)

    def model(x, residual, weight):
        normed, added = layers.as_nano_vllm(x, residual, weight)
        results = [normed @ matrix, added, *layers.fp32_residual(x, residual.float() / 3, weight)]
        for layer in layers.reshaped_around_the_add, layers.with_a_bias_alone:
            results += layer(x, residual, weight)
        return results

    compiled = torch.compile(model, fullgraph=True)
    with fiar.AllReduce(group, [fiar.Demand(64, 32)], device="cpu") as ar, torch.no_grad():
        fusion = fiar.fusion.enable(ar, prefetch=True)
        for tokens in 3, 7:
            x, residual, weight = operands(2 * tokens, seed=group.rank())
            # Eighths add up exactly, so an fp32 result can be held to fp32's tolerance.
            x, residual = ((8 * tensor).round().view(2, tokens, 64) / 8 for tensor in (x, residual))
            for tensor in x, residual:
                torch._dynamo.mark_dynamic(tensor, 1)
            assert_close(compiled(x, residual, weight), model(x, residual, weight))
        return fusion.reports, sum(ar.stats().values())


@pytest.mark.release
def test_biases_reshapes_fp32_and_prefetch_survive_code_generation():
    results = run_ranks(2, several_layers)
    assert results == [([fiar.fusion.Report(fused=3, lone=1, prefetched=1)], 16)] * 2  # 8 compiled


def through_the_cache(group, enabled):
    x, residual, weight = operands()
    with fiar.AllReduce(group, [fiar.Demand(64, 8)], device="cpu") as ar, torch.no_grad():
        block = Block(llama, weight, 1e-5)
        expected = block(x, residual)
        if enabled:
            fiar.fusion.enable(ar)
        assert_close(torch.compile(block, fullgraph=True)(x, residual), expected)
        return counters["inductor"]["fxgraph_cache_hit"], ar.stats()["oneshot"]


@pytest.mark.release
def test_the_pass_is_part_of_the_cache_key(tmp_path):
    env = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    runs = [run_ranks(1, through_the_cache, on, env=env)[0] for on in (False, True, True, False)]
    assert runs == [(0, 0), (0, 1), (1, 1), (1, 0)]


def in_cuda_graphs(group):
    skip_the_cache()
    block = Block(llama, operands(hidden=HIDDEN, device="cuda")[2], 0.25)
    with fiar.AllReduce(group, [fiar.Demand(HIDDEN, 8)]) as ar, torch.no_grad():

        def model(x, residual):
            normed, residual = block(x, residual)
            return ar.all_reduce(normed), residual

        fusion = fiar.fusion.enable(ar)
        compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
        for step in range(6):
            x = operands(seed=step + 10 * group.rank(), hidden=HIDDEN, device="cuda")[0]
            residual = operands(seed=step, hidden=HIDDEN, device="cuda")[1]
            before = ar.stats()
            results = compiled(x, residual)
            was_replayed = ar.stats() == before
            assert_close(results, model(x, residual))
        ar.check()
    return was_replayed, fusion.reports[0].fused


def linear_layers_in_a_graph(group, quantise):
    """Whether fiar's GEMM is the faster depends on the GPU, so it is made to be."""
    skip_the_cache()
    tuning._MARGIN_US = -math.inf
    with fiar.AllReduce(group, [fiar.Demand(HIDDEN, 8)]) as ar, torch.no_grad():
        model, x, residual = fp8.sublayer(quantise, HIDDEN, "cuda", seed=group.rank())
        fusion = fiar.fusion.enable(ar)
        compiled, graph = torch.compile(model, fullgraph=True), torch.cuda.CUDAGraph()
        for _ in range(2):  # the first times fiar's GEMM, and the second runs torch's
            fp8.assert_close(compiled(x, residual), model(x, residual))
        spy = mock.patch.object(kernel, "launch", wraps=kernel.launch)
        with spy as launch, torch.cuda.graph(graph):
            results = compiled(x, residual)
        x.neg_()
        graph.replay()
        fp8.assert_close(results, model(x, residual))
        ar.check()
    return fusion.reports[0].linear, launch.call_count


@pytest.mark.gpu
@pytest.mark.parametrize("quantise", [None, fp8.static, fp8.per_token])
def test_linear_layers_on_a_gpu(quantise):
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    results = run_ranks(2, linear_layers_in_a_graph, quantise, device="cuda", env=env)
    assert results == [(1, 2)] * 2


@pytest.mark.gpu
def test_on_a_gpu():
    env = {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    assert run_ranks(2, in_cuda_graphs, device="cuda", env=env) == [(True, 1)] * 2

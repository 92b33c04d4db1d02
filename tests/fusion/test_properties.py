"""Random programs mean the same with the pass as in eager torch."""

from unittest import mock

import pytest
import torch

import fiar.fusion
from fiar.fusion import linears
from tests.fusion.compiling import without_the_cpp_compiler
from tests.fusion.programs import HIDDEN, Program
from tests.support.ranks import run_ranks


def compare(ar, seeds, backend):
    """Rank 0 compiles the programs into one graph. Any other rank runs them uncompiled."""
    programs = [Program(seed, has_linears=seed % 3 > 0) for seed in seeds]
    functions = [program.function for program in programs]

    def run_all(inputs):
        return [function(*own) for function, own in zip(functions, inputs, strict=True)]

    def outputs_and_inputs(run):
        inputs = [program.inputs(ar.rank) for program in programs]
        return [[*made, *own] for made, own in zip(run(inputs), inputs, strict=True)]

    expected = outputs_and_inputs(run_all)
    torch._dynamo.reset()
    compiled = torch.compile(run_all, fullgraph=True, backend=backend, disable=ar.rank > 0)
    with fiar.fusion.enable(ar) as fusion, mock.patch.object(linears, "has_gemm", lambda x: True):
        actual = outputs_and_inputs(compiled)
    for program, *results in zip(programs, actual, expected, strict=True):
        program.check(*results)
    return fusion.reports


def test_as_far_as_code_generation(ar):
    [report] = compare(ar, range(30), without_the_cpp_compiler)
    assert min(report.fused, report.lone) >= 5
    assert report.linear > 0


def on_two_ranks(group, seeds):
    torch._inductor.config.fx_graph_cache = False  # a hit has no report
    demands = [fiar.Demand(HIDDEN, 8, "float32")]
    with fiar.AllReduce(group, demands, device="cpu", timeout_s=280) as ar:
        return compare(ar, seeds, "inductor"), sum(ar.stats().values())


@pytest.mark.parametrize(
    "first_seed",
    [
        pytest.param(100, marks=pytest.mark.extended),
        *(pytest.param(seed, marks=pytest.mark.release) for seed in range(200, 600, 100)),
    ],
)
def test_beside_a_rank_that_is_not_compiled(first_seed):
    ([report], calls), other = run_ranks(2, on_two_ranks, range(first_seed, first_seed + 16))
    assert (calls, other) == (16, ([], 16))
    assert min(report.fused, report.lone) > 0

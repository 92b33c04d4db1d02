"""compute-sanitizer runs kernels one at a time, so each gets its peers' data beforehand."""

import itertools

import pytest
import torch

from fiar.bench.cases import PatternCase
from fiar.bench.workspaces import FiarSolo
from fiar.patterns.operand import Shape
from fiar.patterns.pattern import pattern_names
from fiar.runtime.signature import Signature
from tests.gpu.memcheck import assert_memcheck_passes
from tests.gpu.streams import local_ranks, run
from tests.gpu.test_halves_kernels import GatherStep, ScatterStep
from tests.support.reference import Problem

pytestmark = pytest.mark.gpu


def launch_every_variant():
    sizes = [(1, 128), (7, 7296), (301, 7168)]
    names = [name for name in pattern_names() if "+" not in name or name == "moe+norm"]
    plans = [*itertools.product(names, sizes), ("norm", (1, 8)), ("norm", (301, 7176))]
    for (name, size), strategy in itertools.product(plans, ("oneshot", "twoshot")):
        shape = Shape(size, torch.bfloat16)
        case = PatternCase.random(name, 8, 0, shape, torch.device("cuda"), seed=0)
        if name == "moe+norm":  # rows far outside expert_out
            case.pattern.prologue.rows[:, :2] = torch.tensor([2**31 - 1, -(2**31)])
            case.sums.inputs[0] = case.pattern.prologue.reference()
        outputs = Signature(case.pattern, case.sums.inputs.device).complete()
        solo = FiarSolo(case.sums, case.pattern, strategy, 1, pdl=False, multicast=size[0] == 7)
        solo.refill()
        solo.launches[0](case.pattern, outputs)
        assert case.wrong(outputs, exact=True) == 0, (name, size, strategy)
    alone = local_ranks(1)  # so that it waits for no other kernel
    steps = [GatherStep(alone, size, torch.uint8) for size in [(1, 1), (7, 1001), (300, 14336)]]
    for tokens, hidden in (1, 8), (301, 7176):
        problem = Problem.make(1, tokens, hidden, torch.bfloat16)
        steps += [ScatterStep(alone, problem, "oneshot", fused) for fused in (False, True)]
    run(steps)
    for step in steps:
        step.assert_right()


def test_memcheck_finds_nothing():
    assert_memcheck_passes(launch_every_variant, "all_reduce_kernel")

"""Ranks as streams of one process, which truly run at the same time."""

from dataclasses import dataclass
from functools import cache

import torch

from fiar.bench.workspaces import LocalRanks, bind_call
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Sum
from fiar.patterns.rmsnorm import RmsNorm
from tests.support.reference import EPS, Problem, as_bits


@cache
def rank_streams():
    return [torch.cuda.Stream() for _ in range(16)]


def local_ranks(world_size, buffer_bytes=32 << 20, timeout_s=20, **options):
    return LocalRanks(rank_streams()[:world_size], buffer_bytes, timeout_s=timeout_s, **options)


def is_clean(local, buffer_bytes):
    return bool((local.memory[:, : 2 * buffer_bytes] == 0xFF).all())


@dataclass
class Step:
    """One call of all ranks, with everything allocated and loaded before any of them waits."""

    local: LocalRanks
    problem: Problem
    strategy: str
    fused: bool = True

    def __post_init__(self):
        problem = self.problem
        self.inputs, self.weight = problem.inputs.cuda(), problem.weight.cuda()
        self.residual = None if problem.residual is None else problem.residual.cuda()
        self.outs, self.added = torch.zeros_like(self.inputs), torch.zeros_like(self.inputs)
        norm = RmsNorm(self.weight, self.residual, EPS, problem.weight_bias)
        self.patterns = [Pattern.of(x, norm if self.fused else Sum()) for x in self.inputs]
        self.kernels = [
            bind_call(launcher, self.patterns[0], self.strategy)
            for launcher in self.local.launchers
        ]

    def launch(self, rank):
        outputs = [self.outs[rank], self.added[rank]][: 1 + self.fused]
        with torch.cuda.stream(rank_streams()[rank]):
            self.kernels[rank](self.patterns[rank], outputs)

    def assert_right(self):
        if self.fused:
            self.problem.assert_fused(self.outs[0], self.added[0], exact=True)
        else:
            self.problem.assert_sum(self.outs[0], exact=True)
        for results in self.outs, self.added:
            assert (as_bits(results) == as_bits(results[0])).all(), "the ranks differ"


def launch_all(steps, ranks):
    """A rank's calls all at once, so early ranks run as far ahead as the protocol lets them."""
    for rank in ranks:
        for step in steps:
            step.launch(rank)


def run(steps):
    torch.cuda.synchronize()
    launch_all(steps, range(len(steps[0].kernels)))
    torch.cuda.synchronize()
    for launcher in steps[0].local.launchers:
        launcher.check()

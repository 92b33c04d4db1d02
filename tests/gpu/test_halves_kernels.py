"""Reduce-scatter and all-gather among all-reduces, with truly concurrent ranks."""

import random

import pytest
import torch

from fiar import PeerError
from fiar.bench.workspaces import bind_call
from fiar.capacity import Launch
from fiar.patterns.halves import Joined, Shard, Shares, as_bytes
from fiar.patterns.pattern import Pattern
from fiar.patterns.plain import Sum
from fiar.patterns.rmsnorm import RmsNorm
from tests.allreduce.test_halves import shard
from tests.gpu.streams import Step, is_clean, launch_all, local_ranks, rank_streams, run
from tests.support.reference import EPS, Problem

pytestmark = pytest.mark.gpu


class GatherStep:
    def __init__(self, local, size, dtype):
        ranks, self.local = len(local.launchers), local
        self.shards = [shard(rank, size, dtype, "cuda") for rank in range(ranks)]
        self.outs = [self.shards[0].new_empty(size[0], ranks * size[1]) for _ in range(ranks)]
        pattern = Pattern(Shard(self.shards[0]), Joined(ranks))
        launch = Launch(slice(0, -(-self.shards[0].nbytes // 512)), "oneshot")
        self.kernels = [launcher.bind(pattern, launch) for launcher in local.launchers]

    def launch(self, rank):
        with torch.cuda.stream(rank_streams()[rank]):
            assert self.kernels[rank].launch(self.shards[rank], self.outs[rank], None)

    def assert_right(self):
        expected = torch.cat([*map(as_bytes, self.shards)], 1)
        assert all(torch.equal(as_bytes(out), expected) for out in self.outs)


class ScatterStep(Step):
    def __post_init__(self):
        super().__post_init__()
        ranks = len(self.inputs)
        norms = [RmsNorm(self.weight, share, EPS) for share in self.residual.chunk(ranks)]
        self.patterns = [
            Pattern(Shares(x, ranks), norm if self.fused else Sum())
            for x, norm in zip(self.inputs, norms, strict=True)
        ]
        self.kernels = [
            bind_call(launcher, self.patterns[0], "oneshot") for launcher in self.local.launchers
        ]
        self.outs, self.added = self.outs[0].chunk(ranks), self.added[0].chunk(ranks)

    def assert_right(self):
        if self.fused:
            self.problem.assert_fused(torch.cat(self.outs), torch.cat(self.added), exact=True)
        else:
            self.problem.assert_sum(torch.cat(self.outs), exact=True)


@pytest.mark.parametrize("ranks", [3, 8, 12])
def test_mixed_sequences(ranks):
    local = local_ranks(ranks)
    steps = [
        GatherStep(local, size, dtype)
        for size in [(1, 1), (5, 3), (1, 7168), (33, 1001), (16, 16032)]
        for dtype in (torch.int32, torch.bfloat16, torch.uint8)
    ]
    for tokens, hidden in (1, 8), (1, 7168), (7, 1000), (160 // ranks, 7168):
        problem = Problem.make(ranks, ranks * tokens, hidden, torch.bfloat16)
        steps += [ScatterStep(local, problem, "oneshot", fused) for fused in (False, True)]
        steps.append(Step(local, problem, "oneshot" if tokens == 1 else "twoshot"))
    for seed in range(2):
        random.Random(seed).shuffle(steps)
        run(steps)
        for step in steps:
            step.assert_right()
        assert is_clean(local, 32 << 20)


def test_a_rank_that_misses_a_gather_is_named():
    local = local_ranks(3, timeout_s=0.3)
    step = GatherStep(local, (4, 4096), torch.bfloat16)
    torch.cuda.synchronize()
    launch_all([step], [0, 2])
    for rank in 0, 2:
        with pytest.raises(PeerError, match="rank 1 did not join"):
            local.launchers[rank].check(wait=True)
        assert step.outs[rank][:, 4096:8192].isnan().all()

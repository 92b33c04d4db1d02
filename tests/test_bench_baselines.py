"""SGLang's kernels wait without limit, so solo must lay out every word that they poll."""

import pytest
import torch

from fiar.bench.baselines.sglang import arrivals
from fiar.bench.cases import Case

VECTORS_A_ROW = 32


@pytest.mark.parametrize(("ranks", "tokens"), [(2, 1), (3, 13), (8, 1), (8, 13)])
@pytest.mark.parametrize("strategy", ["oneshot", "twoshot"])
@pytest.mark.parametrize("pattern", ["sum", "norm"])
def test_rank_0_finds_all_that_it_polls_even_of_zeros(pattern, strategy, ranks, tokens):
    case = Case.random(ranks, tokens, 8 * VECTORS_A_ROW, torch.bfloat16, torch.device("cpu"), 0)
    case.inputs[..., :4] = case.inputs[..., -4:] = 0
    slots = arrivals(case, pattern, strategy).view(ranks, -1, 4)
    own, expected = case.inputs[0].reshape(-1, 8).float(), case.total().view(-1, 8)
    chunk = -(-len(own) // ranks)

    def poll(sender, vector):
        assert slots[sender, vector].all()
        return slots[sender, vector].view(torch.bfloat16)

    assert not slots[0].any()
    for vector, part in enumerate(own):
        owner = vector // chunk if pattern == "sum" else vector // VECTORS_A_ROW % ranks
        if strategy == "oneshot" or owner == 0:
            total = sum((poll(peer, vector) for peer in range(1, ranks)), part).bfloat16()
        else:
            total = poll(owner, chunk + vector % chunk if pattern == "sum" else vector)
        assert torch.equal(total, expected[vector])

"""Solo must lay out every word that a kernel polls. SGLang's would wait without limit."""

import pytest
import torch

from fiar.bench import workspaces
from fiar.bench.baselines.sglang import arrivals
from fiar.bench.cases import Case, PatternCase
from fiar.patterns.operand import Shape

ROW_VECTORS = 32


@pytest.mark.parametrize(("ranks", "tokens"), [(2, 1), (3, 13), (8, 1), (8, 13)])
@pytest.mark.parametrize("strategy", ["oneshot", "twoshot"])
@pytest.mark.parametrize("pattern", ["sum", "norm"])
def test_rank_0_finds_all_that_it_polls_even_of_zeros(pattern, strategy, ranks, tokens):
    case = Case.random(ranks, tokens, 8 * ROW_VECTORS, torch.bfloat16, torch.device("cpu"), 0)
    case.inputs[..., :4] = case.inputs[..., -4:] = 0
    slots = arrivals(case, pattern, strategy).view(ranks, -1, 4)
    own, expected = case.inputs[0].reshape(-1, 8).float(), case.total().view(-1, 8)
    chunk = -(-len(own) // ranks)

    def poll(sender, vector):
        assert slots[sender, vector].all()
        return slots[sender, vector].view(torch.bfloat16)

    assert not slots[0].any()
    for vector, part in enumerate(own):
        owner = vector // chunk if pattern == "sum" else vector // ROW_VECTORS % ranks
        if strategy == "oneshot" or owner == 0:
            total = sum((poll(peer, vector) for peer in range(1, ranks)), part).bfloat16()
        else:
            total = poll(owner, chunk + vector % chunk if pattern == "sum" else vector)
        assert torch.equal(total, expected[vector])


@pytest.mark.parametrize("name", ["all_gather", "all_gather_last"])
@pytest.mark.parametrize(("ranks", "tokens"), [(3, 5), (8, 1)])
def test_a_gather_finds_every_peers_shard_and_no_word_of_its_own(name, ranks, tokens):
    shape = Shape((tokens, 1000), torch.bfloat16)
    case = PatternCase.plain(name, ranks, 0, shape, torch.device("cpu"), 0)
    case.sums.inputs[..., :4] = 0
    shards, size = case.sums.inputs.reshape(ranks, -1), tokens * 1000

    words = arrivals(case.sums, case.pattern.name, "oneshot").view(-1)
    polled = words[: ranks * size // 2].view(ranks, -1)
    assert polled[1:].all() and words.count_nonzero() == polled[1:].numel()
    assert torch.equal(polled[1:].view(torch.bfloat16), shards[1:])

    size_bytes = workspaces.buffer_bytes_for(ranks, case.pattern, "oneshot")
    buffer = workspaces.arrivals(case.sums, "all_gather", "oneshot", size_bytes)
    low_bits, granules = buffer.view(torch.int32).view(2, -1, ranks, 128)
    assert (low_bits == -1).all() and (granules[:, 0] == -1).all() and (granules[:, 1:] != -1).all()
    by_sender = granules.transpose(0, 1).flatten(1).view(torch.bfloat16)
    assert torch.equal(by_sender[1:, :size], shards[1:])

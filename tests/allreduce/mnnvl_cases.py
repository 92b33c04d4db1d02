"""One rank's part in the tests of the crash's buffer: TP8, made for 73 x 512, used at 7168."""

import torch

import fiar
from tests.allreduce import contract
from tests.support.reference import EPS, Problem, check_call

PROBLEM = Problem.make(8, 200, 7168, torch.bfloat16)


def open_small_workspace(group, device):
    ar = fiar.AllReduce(group, [fiar.Demand(512, 73)], device=device, backend="mnnvl")
    assert (ar.buffer_bytes, ar.allocation_bytes) == (698_368, 2 << 20)
    assert ar.usable_tokens(7168, torch.bfloat16) == 24
    return ar


def every_token_count(group, device):
    """The kind of route that `stats()` counted for each count from 0 to 200."""
    x, residual, weight = (
        tensor.to(device)
        for tensor in (PROBLEM.inputs[group.rank()], PROBLEM.residual, PROBLEM.weight)
    )
    kinds = []
    with open_small_workspace(group, device) as ar:
        whole = ar.all_reduce_rmsnorm(x, weight, residual, EPS)
        PROBLEM.assert_fused(*whole, exact=False)
        for tokens in range(201):
            before = ar.stats()
            rows = slice(200 - tokens, 200)  # so that a row's place in its chunk varies
            normed, added = ar.all_reduce_rmsnorm(x[rows], weight, residual[rows], EPS)
            assert torch.equal(added, whole[1][rows]), tokens
            # The sum of squares may be taken in another order: at most the last bit.
            torch.testing.assert_close(normed, whole[0][rows], rtol=2**-7, atol=0)
            [kind] = [kind for kind, count in ar.stats().items() if count != before[kind]]
            kinds.append(kind)
    return kinds


EXPECTED_KINDS = ["empty"] + ["oneshot"] * 6 + ["twoshot"] * 18 + ["chunked"] * 176


def other_hidden_sizes_and_layouts(group, device):
    with open_small_workspace(group, device) as ar:
        for dtype in torch.bfloat16, torch.float16, torch.float32:
            for seed, hidden in enumerate((64, 100, 1000, 2880, 7169, 8200, 16384)):
                for tokens, payload in (1, "normal"), (7, "look-alikes"), (16, "nan-row"):
                    check_call(ar, Problem.make(8, tokens, hidden, dtype, seed, payload), False)
        for tokens in 2, 8, 26:
            contract.variants(ar, tokens, 7168)
            contract.layouts(ar, tokens, 7168)
            contract.fp8(ar, tokens, 7168)
        return ar.stats()

"""Mixed calls with random delays on the host backend, with every element checked.

A longer run: python -m tests.distributed.test_soak CALLS RANKS [SEED]
"""

import random
import sys
import time
from collections import Counter

import pytest
import torch

import fiar
from fiar.bench.cases import EPS, Case
from tests.support.ranks import run_ranks

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
HIDDEN_SIZES = (1, 8, 100, 256, 1024)
CASES = 400  # each with data of its own, so what an earlier call left behind is wrong


def prepare(ar, choose, seed):
    """A case with the plain sum, residual and norm that it must give."""
    hidden, dtype = choose(HIDDEN_SIZES), choose(DTYPES)
    tokens = choose(range(9)) if seed % 10 else choose(range(9, 80))
    case = Case.random(ar.world_size, tokens, hidden, dtype, ar.device, seed)
    x = case.input_of(ar.rank)
    normed, residual = ar.all_reduce_rmsnorm(x, case.weight, case.residual, EPS)
    assert case.wrong(normed, residual, exact=True) == 0
    return case, x, case.total(), residual, normed


def soak(group, calls, seed):
    alike, own = random.Random(seed), random.Random(f"{seed}/{group.rank()}")
    options = {"backend": "host", "oneshot_limit_bytes": 8192}
    with fiar.AllReduce(group, [fiar.Demand(1024, 16, "float32")], device="cpu", **options) as ar:
        prepared = [prepare(ar, alike.choice, seed * CASES + index) for index in range(CASES)]
        wrong_calls = 0
        for _ in range(calls):
            case, x, total, residual, normed = alike.choice(prepared)
            if own.random() < 0.01:
                time.sleep(own.expovariate(2000))
            if alike.random() < 0.5:
                wrong_calls += not torch.equal(ar.all_reduce(x), total)
            else:
                result = ar.all_reduce_rmsnorm(x, case.weight, case.residual, EPS)
                wrong_calls += not all(map(torch.equal, result, (normed, residual)))
        return wrong_calls, ar.stats()


def run_soak(calls, ranks, seed=1):
    seen = run_ranks(ranks, soak, calls, seed, timeout_s=300 + calls / 100)
    assert [wrong_calls for wrong_calls, _ in seen] == [0] * ranks
    routes = Counter(seen[0][1])
    assert routes.total() == calls + CASES
    assert all(routes[kind] for kind in ("oneshot", "twoshot", "chunked", "empty"))
    return dict(routes)


@pytest.mark.parametrize(
    ("calls", "ranks"),
    [
        (10_000, 2),
        pytest.param(5_000, 5, marks=pytest.mark.extended),
        pytest.param(100_000, 3, marks=pytest.mark.release),
    ],
)
def test_no_element_is_wrong(calls, ranks):
    run_soak(calls, ranks)


if __name__ == "__main__":
    print("no wrong element; calls by route:", run_soak(*map(int, sys.argv[1:])))

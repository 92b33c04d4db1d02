"""The dispatcher against the installed vLLM, under the rules of that release."""

import random

import pytest

from fiar.attention import Dispatcher
from fiar.attention.padding_graphs import GRAPH_MODES, ROLES
from tests.attention import vllm_oracle

pytestmark = pytest.mark.parametrize("rules", vllm_oracle.RULES)
CAPABILITIES = [(9, 0)] if vllm_oracle.IS_027 else [(9, 0), (10, 0)]


def make_both(*arguments, **settings):
    ours, theirs = Dispatcher(*arguments, **settings), vllm_oracle.configure(*arguments, **settings)
    assert ours.graph_tokens == theirs.graph_tokens, (arguments, settings)
    return ours, theirs


def batches_of(requests, query_len):
    """A uniform decode, the same shape from a prompt, and four mixed or odd batches."""
    yield requests, requests * query_len, query_len
    yield requests, requests * query_len, query_len, True
    yield requests, requests * (query_len + 1), query_len + 1
    yield requests, requests - 1 + query_len, query_len
    for prompt in 37, 700:
        yield requests, (requests - 1) * query_len + prompt, prompt, True


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("drafted", range(8))
def test_every_batch_size_up_to_256(rules, drafted, capability):
    for role in ROLES if drafted else ["target"]:
        ours, theirs = make_both(256, drafted, rules=rules, role=role, capability=capability)
        for requests in range(1, 257):
            for batch in batches_of(requests, ours.query_len):
                assert ours.dispatch(*batch) == theirs.dispatch(*batch), (role, batch)


def random_settings(rng, rules):
    seqs = rng.choice([1, 2, 3, 5, 13, 48, 100, 256, 300, 700, 1024, 1500])
    drafted = rng.randrange(8)
    settings = {
        "rules": rules,
        "role": rng.choice(ROLES) if drafted and rng.random() < 0.6 else "target",
        "capability": rng.choice([(8, 0), (9, 0), (10, 0), (10, 3), (12, 0)]),
        "cudagraph_mode": rng.choice([*GRAPH_MODES, *["FULL_AND_PIECEWISE"] * 3]),
        "max_num_batched_tokens": max(seqs, rng.choice([16, 77, 300, 500, 2048, 5000, 16384])),
        "max_model_len": rng.choice([16, 4096]),
    }
    explicit = [[], [], ["capture_sizes"]]
    if rules == "0.35":
        split = ["prefill_token_sizes", "decode_request_sizes"]
        explicit += [split[:1], split[1:], split]
    for name in rng.choice(explicit):
        settings[name] = [rng.randint(9, 16), *rng.choices(range(1, 600), k=rng.randrange(12))]
    return (seqs, drafted), settings


def test_random_settings(rules):
    rng = random.Random(0)
    for _ in range(400):
        arguments, settings = random_settings(rng, rules)
        ours, theirs = make_both(*arguments, **settings)
        for requests in {1, arguments[0], *rng.choices(range(1, arguments[0] + 1), k=12)}:
            for batch in batches_of(requests, ours.query_len):
                assert ours.dispatch(*batch) == theirs.dispatch(*batch), (arguments, settings)


def test_data_parallel_ranks_agree_as_in_vllm(rules):
    rng = random.Random(1)
    modes = set()
    for _ in range(80):
        arguments, settings = random_settings(rng, rules)
        ours, theirs = make_both(*arguments, **settings)
        for trial in range(6):
            batches = []
            for _ in range(rng.randint(2, 4)):
                requests = rng.randint(1, min(arguments[0], rng.choice([8, 64, 2000])))
                choices = [*batches_of(requests, ours.query_len), (0, 0, 0)]
                batches.append(rng.choice(choices) if trial % 2 else choices[0])
            agreed = ours.agree(batches)
            assert agreed == theirs.agree(batches), (arguments, settings, batches)
            modes.add(agreed[0].mode)
    assert modes == {"FULL", "PIECEWISE", "EAGER"}

"""Whole engines, compiled, at TP2, with a drafter that is wider than the target."""

import json

import pytest
import torch

from tests.vllm.calls import ON
from tests.vllm.device import RELEASE, models
from tests.vllm.device.engine import PROMPTS, TIMEOUT_S, run_engine

pytestmark = pytest.mark.timeout(3 * TIMEOUT_S)

TARGET, DRAFTER = 256, 4096
OVERFLOW = "The buffer size in the given workspace is insufficient"
# The logits are rounded to bfloat16, whose spacing from 2 to 4 is 2**-6, as is each layer's output.
LOGPROB_ERROR = 4 * 2**-6


@pytest.fixture(scope="module")
def arguments(host):
    target = models.qwen3(host.folder, TARGET, layers=2, weights=True)
    drafter = models.qwen3(host.folder, DRAFTER, weights=True)
    return models.engine_arguments(target, 2, drafter=drafter, max_tokens=128)


def start_with_fiar(host, arguments, backend):
    run = run_engine(
        host, arguments, ON | {"FIAR_BACKEND": backend}, rpc=["fiar_stats", "fiar_health"]
    )
    assert run.result is not None
    return run


@pytest.fixture(scope="module")
def cold(host, arguments):
    return start_with_fiar(host, arguments, "host")


@pytest.fixture(scope="module")
def stock(host, arguments):
    return run_engine(host, arguments)


def sums_of(stats):
    return [call for call in stats["calls"] if call["pattern"] != "all_gather"]


def assert_fused_at_both_widths(run, backend):
    assert run.log.count(f"fiar: backend {backend}, 2 ranks, allocation ") == 1
    assert "fiar: attention: staging: " in run.log
    first, second = run.result["fiar_stats"]
    assert first == second | {"rank": 0}
    assert (first["backend"], first["fusion_tokens"]) == (backend, 128)
    # The logits. Only `host` has a gather, and it is named.
    assert (first["collectives"]["all_gather"]["left"] == 0) == (backend == "host")
    assert {(call["hidden"], call["pattern"]) for call in sums_of(first)} == {
        (TARGET, "norm"),
        (DRAFTER, "norm"),
    }
    assert {call["route"] for call in first["calls"]} <= {"oneshot", "twoshot"}
    assert f"; multicast is {'live' if backend == 'mnnvl' else 'off'}" in run.log
    for health in run.result["fiar_health"]:
        served = [row["calls"] for row in health["traffic"] if row["backend"] == backend]
        assert sum(served) == sum(call["count"] for call in first["calls"])
        assert (health["timeout_s"], health["missed_deadlines"]) == (240, 0)


def scored(run):
    """For each request, the (token, log-probability) of all but its first token."""
    return [a + b for a, b in zip(run.result["prompts"], run.result["continuations"], strict=True)]


def assert_same_logprobs(run, other):
    """Up to where they part, as they may when two tokens are all but equally likely."""
    for prompt, ours, theirs in zip(PROMPTS, scored(run), scored(other), strict=True):
        assert len(ours) == len(prompt) + 5
        for (token, logprob), (their_token, their_logprob) in zip(ours, theirs, strict=True):
            assert logprob == pytest.approx(their_logprob, abs=LOGPROB_ERROR)
            if token != their_token:
                break


@pytest.mark.extended
def test_a_cold_start_fuses_at_both_widths(cold):
    assert_fused_at_both_widths(cold, "host")


def plan(cli, arguments, variables):
    """What `fiar plan` makes of the engine's arguments, written as a command."""
    flags = [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in arguments.items()
        if value is not None
    ]
    assignments = [f"{name}={value}" for name, value in variables.items()]
    version = "{}.{}".format(*RELEASE)
    report = cli.json(
        "plan", "--vllm-version", version, "--", *assignments, "vllm", "serve", *flags
    )
    return report, next(stock for stock in report["stock"] if stock["vllm_version"] == version)


def assert_as_planned(cli, run, arguments, backend):
    report, _ = plan(cli, arguments, {"FIAR_BACKEND": backend})
    stats = run.result["fiar_stats"][0]
    for key in "backend", "allocation_bytes", "buffer_bytes", "fusion_tokens":
        assert report[key] == stats[key], key
    planned = {
        (demand["hidden"], r["route"]) for demand in report["demands"] for r in demand["routes"]
    }
    assert {(call["hidden"], call["route"]) for call in sums_of(stats)} <= planned


@pytest.mark.extended
def test_a_cold_start_is_as_fiar_plan_says(cli, cold, arguments):
    assert_as_planned(cli, cold, arguments, "host")


def transformers_logprobs(path, sequences):
    from transformers import Qwen3ForCausalLM

    model = Qwen3ForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)
    tables = [model(torch.tensor([ids])).logits[0].log_softmax(-1) for ids in sequences]
    return [t[range(len(s) - 1), s[1:]].tolist() for t, s in zip(tables, sequences, strict=True)]


@pytest.mark.extended
def test_its_logprobs_are_those_of_the_model_in_fp32(cold, arguments, host):
    pairs = scored(cold)
    sequences = [
        [p[0], *(token for token, _ in steps)] for p, steps in zip(PROMPTS, pairs, strict=True)
    ]
    expected = host.run(transformers_logprobs, arguments["model"], sequences)
    for ours, exact in zip(pairs, expected, strict=True):
        assert [logprob for _, logprob in ours] == pytest.approx(exact, abs=LOGPROB_ERROR)


@pytest.mark.extended
def test_e_a_start_from_the_compile_cache_works_even_on_another_backend(cli, cold, host, arguments):
    warm = start_with_fiar(host, arguments, "mnnvl")
    assert "Compiling a graph" in cold.log
    assert "Directly load AOT compilation" in warm.log
    if RELEASE >= (0, 35):  # 0.27 loads the target, and compiles the drafter under a new key
        assert "Compiling a graph" not in warm.log
    assert_fused_at_both_widths(warm, "mnnvl")
    assert_same_logprobs(warm, cold)
    assert_as_planned(cli, warm, arguments, "mnnvl")


@pytest.mark.release
def test_its_logprobs_are_those_of_stock_vllm(cold, stock, host, arguments):
    if RELEASE < (0, 29):  # it overflows on the first start already, so it goes without a drafter
        assert stock.result is None
        assert OVERFLOW in stock.log
        same_runner = {"VLLM_USE_V2_MODEL_RUNNER": "0"}  # as a standalone drafter selects
        stock = run_engine(host, arguments | {"speculative_config": None}, same_runner)
    assert "fiar:" not in stock.log
    assert "Compiling a graph" in stock.log  # it must not load what was compiled with fiar
    assert_same_logprobs(cold, stock)


@pytest.mark.release
@pytest.mark.since((0, 35))
def test_e_stock_vllm_crashes_on_its_second_start(cli, stock, host, arguments):
    assert stock.result is not None
    again = run_engine(host, arguments)
    assert again.result is None
    assert OVERFLOW in again.log
    assert "Compiling a graph" not in again.log
    _, verdict = plan(cli, arguments, {})
    crash = next(hazard for hazard in verdict["hazards"] if hazard["effect"] == "crash")
    assert (verdict["verdict"], crash["when"]) == (
        "may crash",
        "on a restart from the compile cache",
    )
    assert f"Buffer: {crash['buffer_bytes']} bytes" in again.log


@pytest.mark.release
@pytest.mark.since((0, 35))
def test_an_engine_that_fiar_cannot_serve_starts_from_stocks_compile_cache(host, arguments):
    arguments = arguments | {"speculative_config": None}
    stock = run_engine(host, arguments)
    idle = run_engine(host, arguments, ON | {"FIAR_MAX_WORKSPACE": "1KiB"})
    assert idle.log.count("fiar: vLLM keeps its own all-reduce") == 1
    assert "Directly load AOT compilation" in idle.log
    assert "Compiling a graph" not in idle.log
    assert idle.result == stock.result is not None

"""Whole engines at TP2, with a drafter that is wider than the target."""

import re

import pytest
import torch

from tests.sglang.engine import DRAFTER, NEW_TOKENS, PROMPTS, TARGET, run_engine
from tests.vllm.device.models import qwen3

ON = {"FIAR_SGLANG": "1"}
PROBES = (
    "the_largest_batch_fuses_and_keeps_its_residual",
    "what_no_kernel_takes_is_left_to_sglang",
    "a_compiled_layer_is_one_graph_for_all_sizes",
    "a_plain_sum_goes_to_fiar_on_its_own_group_alone",
    "gathers_and_reduce_scatters_go_by_the_table",
    "sglang_makes_no_workspace_of_its_own",
    "failed_calls_are_held_on_the_gpu",
    "each_fast_prefill_plan_stages_in_a_buffer_of_its_own",
    "the_guard_covers_the_decode_wrapper",
    "a_deferred_moe_is_finalized",
)
# The logits are rounded to bfloat16, whose spacing from 2 to 4 is 2**-6, as is each layer's output.
LOGPROB_ERROR = 4 * 2**-6

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sglang")
    return [qwen3(folder, hidden, layers=2, weights=True) for hidden in (TARGET, DRAFTER)]


@pytest.fixture(scope="module")
def served(models):
    return run_engine(
        *models, ON, probes=PROBES, flashinfer_allreduce_fusion_backend="auto", enable_metrics=True
    )


@pytest.fixture(scope="module")
def stock(models):
    return run_engine(*models, {})


def assert_fused_at_both_hidden_sizes(run):
    assert run.log.count("fiar: backend host, 2 ranks, allocation ") == 1
    assert {(call["hidden"], call["pattern"], call["backend"]) for call in run.stats["calls"]} == {
        (TARGET, "norm", "host"),
        (DRAFTER, "norm", "host"),
    }


def test_one_workspace_serves_both_hidden_sizes(served):
    assert_fused_at_both_hidden_sizes(served)
    assert [(entry["hidden"], entry["sources"]) for entry in served.stats["widths"]] == [
        (TARGET, ["target"]),
        (DRAFTER, ["drafter"]),
    ]
    assert all(entry["usable_tokens"] >= 2048 for entry in served.stats["widths"])


def test_the_tokens_are_those_of_one_process(served, models):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(models[0], dtype=torch.float32)
    for prompt, tokens, logprobs in zip(PROMPTS, served.tokens, served.logprobs, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        assert (len(tokens), tokens) == (NEW_TOKENS, best.indices.tolist())
        assert logprobs == pytest.approx(best.values.tolist(), abs=LOGPROB_ERROR)


def test_the_metrics_have_every_call_and_the_deadline(served):
    def values(wanted):
        return [(labels, value) for name, labels, value in served.metrics if name == wanted]

    group, calls = (
        {"engine": "0", "stage": "0"},
        sum(call["count"] for call in served.stats["calls"]),
    )
    counted = {
        (labels.pop("backend"), labels.pop("pattern")): (labels, value)
        for labels, value in values("fiar_calls_total")
    }
    logits = served.stats["collectives"]["all_gather"]
    assert counted["host", "norm"] == (group, calls)
    assert (counted["sglang", "all_gather"], logits["taken"]) == ((group, logits["left"]), 0)
    assert values("fiar_deadline_seconds") == [(group, 240)]
    assert {labels["rank"] for labels, _ in values("fiar_wait_seconds_total")} == {"0", "1"}


def test_the_plan_has_the_engines_hidden_sizes(served, models, cli):
    command = f"sglang serve {models[0]} --tp 2 --speculative-draft-model {models[1]}"
    planned = cli.json("plan", "--", command)["demands"]
    assert [(demand["hidden"], demand["max_tokens"]) for demand in planned] == [
        (entry["hidden"], entry["planned_tokens"]) for entry in served.stats["widths"]
    ]


@pytest.mark.parametrize("name", PROBES)
def test_in_the_schedulers(served, name):
    first, second = (rank[name] for rank in served.probes)
    assert (first, second) == (None, None), first or second


@pytest.mark.release
def test_unset_it_changes_nothing(stock):
    assert stock.stats is None
    assert "fiar: " not in stock.log.replace("plugin: fiar", "")


@pytest.mark.release
def test_spawned_with_no_flag_and_a_small_cap_it_gives_stocks_tokens(models, stock):
    run = run_engine(*models, ON | {"FIAR_MAX_WORKSPACE": "128KiB"}, spawns=True)
    assert_fused_at_both_hidden_sizes(run)
    assert run.stats["allocation_bytes"] <= 128 << 10
    assert "chunked" in {call["route"] for call in run.stats["calls"]}
    assert run.tokens == stock.tokens


@pytest.mark.release
def test_it_gives_stocks_tokens(served, stock):
    assert served.tokens == stock.tokens
    torch.testing.assert_close(served.logprobs, stock.logprobs, atol=LOGPROB_ERROR, rtol=0)


@pytest.mark.release
@pytest.mark.parametrize(
    ("flag", "reason"),
    [
        ("enforce_disable_flashinfer_allreduce_fusion", "--enforce-disable"),
        ("disable_custom_all_reduce", "its custom all-reduce and FlashInfer's are off"),
    ],
)
def test_where_a_flag_rules_fiar_out_sglang_runs_as_it_does_alone(models, stock, flag, reason):
    probe = "no_all_reduce_is_patched"
    run = run_engine(*models, ON, probes=[probe], **{flag: True})
    assert run.log.count(f"fiar: SGLang keeps its own all-reduce: {reason}") == 1
    assert run.probes == [{probe: None}] * 2
    assert (run.stats["backend"], run.stats["calls"]) == (None, [])
    assert (run.tokens, run.logprobs) == (stock.tokens, stock.logprobs)


@pytest.mark.release
def test_a_stalled_rank_is_named_before_sglangs_watchdog_fires(models):
    log = run_engine(*models, ON, stalls=True, watchdog_timeout=30).log
    assert re.search(
        r"fiar: tensor-parallel rank 1 .*\(hosts: ", log.partition("watchdog timeout (")[0]
    )

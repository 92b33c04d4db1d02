"""What `fiar explain` makes of each message."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fiar.tools.explain.findings import Flags, mnnvl_candidates
from tests.tools.explain.test_logs import ERROR, FILLER, OTHERS, TEXT

STARTUP = (
    "Initializing a V1 LLM engine (v0.27.0) with config: model='m', dtype=torch.float16, "
    "max_seq_len=4096, tensor_parallel_size={tp}, draft_tensor_parallel_size=1\n"
)


def findings(cli, log, *flags):
    return cli.json("explain", "-", *flags, input=log)["findings"]


def shapes(finding):
    return [(c["tp"], c["hidden"], c["strategy"], c["tokens"]) for c in finding["candidates"]]


def test_seven_tokens_on_a_workspace_made_for_something_narrower(cli):
    flags = ("--tp", 8, "--hidden", 7168)
    (finding,) = findings(cli, TEXT, *flags)
    assert shapes(finding) == [(8, 7168, "oneshot", [7, 7])]
    assert (finding["line"], finding["count"], len(finding["workers"])) == (3, 8, 8)
    text = cli.text("explain", "-", *flags, input=TEXT)
    for words in (
        "7 tokens of hidden size 7168 on 8 ranks, one-shot",
        "on a workspace made for something narrower",
        "AUTO fits 1-6, 10-24 tokens",
        "VLLM_ALLREDUCE_USE_FLASHINFER=0",
        "FIAR_VLLM=1",
        "route would be two-shot",
        "Assumed bfloat16",
    ):
        assert text.count(words) == 1


def test_both_strategies_are_listed(cli):
    (finding,) = findings(cli, ERROR, "--tp", 4, "--hidden", 7168)
    assert shapes(finding) == [(4, 7168, "oneshot", [14, 14]), (4, 7168, "twoshot", [25, 28])]


def test_a_forced_strategy_is_named(cli):
    log = f"Buffer: 1179648 bytes, Required: {13 * 6144 * 8 * 2} bytes"
    (finding,) = findings(cli, log, "--tp", 8, "--hidden", 6144)
    assert shapes(finding) == [(8, 6144, "oneshot", [13, 13])]
    assert "forced by the caller on a workspace that was sized for AUTO" in finding["cause"]


@settings(deadline=None, max_examples=200)
@given(st.sampled_from([2, 4, 8, 16, 32, 64]), st.integers(1, 256), st.integers(1, 9000))
def test_the_true_shape_is_always_listed(tp, sixty_fours, tokens):
    hidden = 64 * sixty_fours
    needs = {"oneshot": tokens * tp, "twoshot": 2 * -(-tokens // tp) * tp}
    for strategy, rows in needs.items():
        found = mnnvl_candidates(rows * hidden * 2, Flags(tp), "bfloat16", set())
        assert any(
            (c.hidden, c.strategy) == (hidden, strategy) and c.tokens[0] <= tokens <= c.tokens[1]
            for c in found
        )


@pytest.mark.parametrize(
    "line",
    [
        STARTUP.format(tp=4),
        "non-default args: {'model': 'm', 'tensor_parallel_size': 4}\n",
        '{"message": "{\\"tensor_parallel_size\\": 4}"}\n',
        "+ vllm serve m --tensor-parallel-size 4\n",
        "+ vllm serve m -tp=4\n",
        "[MNNVL Allreduce] TP size: 4, rank: 0\n",
    ],
)
def test_the_log_gives_the_world_size_and_a_flag_outranks_it(cli, line):
    assert {tp for tp, *_ in shapes(findings(cli, line + ERROR)[0])} == {4}
    (finding,) = findings(cli, line + ERROR, "--tp", 8)
    assert {tp for tp, *_ in shapes(finding)} == {8}
    assert "The log says TP 4, not 8." in finding["notes"]


def test_each_error_takes_the_settings_of_its_own_run(cli):
    log = STARTUP.format(tp=8) + ERROR + "\n" + STARTUP.format(tp=2) + ERROR.replace("69", "59")
    first, second = findings(cli, log, "--hidden", 7168)
    assert (shapes(first)[0][0], shapes(second)[0][0]) == (8, 2)
    assert first["candidates"][0]["dtype"] == "float16"


def test_workers_hidden_sizes_and_the_workspaces_own_line_narrow_it(cli, tmp_path):
    assert min(tp for tp, *_ in shapes(findings(cli, TEXT)[0])) == 8
    created = (
        "Initialized FlashInfer All Reduce workspace: backend=mnnvl, world_size=8, rank=0, "
        "max_token_num=73, hidden_dim=512, dtype=torch.bfloat16\n"
    )
    (finding,) = findings(cli, created + '"hidden_size": 7168,\n' + ERROR)
    assert shapes(finding) == [(8, 7168, "oneshot", [7, 7])]
    assert "created for 73x512" in finding["cause"]
    (tmp_path / "config.json").write_text('{"n_embd": 7168}')
    (finding,) = findings(cli, ERROR, "--tp", 8, "--model", tmp_path)
    assert shapes(finding) == [(8, 7168, "oneshot", [7, 7])]


def test_a_hidden_size_in_the_log_that_fits_no_shape_is_dropped(cli):
    (finding,) = findings(cli, "hidden_size=1152\n" + ERROR, "--tp", 8)
    assert shapes(finding)[0] == (8, 7168, "oneshot", [7, 7])


def test_flags_that_fit_no_shape_say_so(cli):
    (finding,) = findings(cli, ERROR, "--tp", 8, "--hidden", 5120)
    assert finding["candidates"] == []
    assert "try without --hidden" in finding["notes"][0]


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        (['flashinfer_all_reduce.py", line 9, in all_reduce'], "shows vLLM's eager all-reduce"),
        (['a.py", line 9, in call_trtllm_fused_allreduce_norm'], "shows vLLM's fused op"),
        (
            [
                'fused_allreduce_rms_norm.py", line 9, in forward',
                'a.py", line 9, in call_trtllm_fused_allreduce_norm',
            ],
            "hand-written",
        ),
    ],
)
@pytest.mark.parametrize("error", [ERROR, f"ValueError: Validation failed:\n{OTHERS['trtllm'][0]}"])
def test_the_traceback_picks_the_remedy(cli, frames, words, error):
    traceback = "".join(f'  File "/opt/{frame}\n' for frame in frames)
    (finding,) = findings(cli, f"Traceback (most recent call last):\n{traceback}{error}")
    assert words in finding["remedy"]


def test_attention_is_told_apart(cli):
    log = "\n".join([ERROR, *(message for message, _ in OTHERS.values())])
    found = {finding["kind"]: finding for finding in findings(cli, log)}
    assert list(found) == ["mnnvl", *OTHERS]
    assert found["attention"]["candidates"] == []
    assert "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE" in found["attention"]["remedy"]
    assert "FIAR_VLLM" not in found["attention"]["remedy"]
    assert "This is not the all-reduce" in cli.text("explain", "-", input=log)
    (indices,) = findings(cli, OTHERS["attention"][0].replace("tmp_v", "o_indptr"))
    assert "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE" not in indices["remedy"]


def test_a_flood_of_one_kind_does_not_hide_another(cli):
    flood = [OTHERS["trtllm"][0].replace("6554", str(7000 + n)) for n in range(40)]
    text = cli.text("explain", "-", input="\n".join([*flood, ERROR]))
    assert text.count("Why:") == 6
    assert "Line 41: mnnvl" in text


@pytest.mark.parametrize("log", ["", FILLER, "Buffer: full. Required: nothing.\n"])
def test_a_log_with_no_such_error_says_so(cli, log):
    assert findings(cli, log) == []
    assert cli.text("explain", "-", input=log).startswith("No capacity error found")


def test_a_message_that_was_cut_short_is_mentioned(cli):
    assert "may be cut short" in cli.text("explain", "-", input=ERROR[:115])


@pytest.mark.parametrize(
    "log",
    [
        "Buffer: 0 bytes, Required: 0 bytes",
        "Buffer: 0 bytes, Required: 802816 bytes",
        "Buffer: 1 bytes, Required: 999999999999999 bytes",
        "token_num (0) * hidden_dim (0) exceeds workspace max_token_num (0) * hidden_dim (0)",
        "Current tensor size 0 is larger than max token num 0 * hidden size 0 * element size 2",
    ],
)
def test_absurd_numbers_give_a_report_and_no_traceback(cli, log):
    for flags in (), ("--tp", 8, "--hidden", 7168), ("--tp", 3):
        assert cli.text("explain", "-", *flags, input=log).startswith("1 error found")


def test_text_from_a_log_or_a_path_stays_text(cli, tmp_path):
    path = tmp_path / "=1+1 [red]\x1b]0;title\x07.log"
    path.write_text(f"\x1b]0;title\x07[link=x](\x1b[2J pid=1) {ERROR}")
    text = cli.text("explain", path, color=True)
    assert "=1+1 [red]\\x1b]0;title\\x07.log" in text
    assert "\x1b" not in text

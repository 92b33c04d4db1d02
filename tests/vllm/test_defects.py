"""Each way in which released vLLM fails, without the plugin and with it, on a GB200 at TP8.

The restart from the compile cache is in test_engine.py, with a whole engine.
"""

import gc

import pytest

from tests.vllm import calls
from tests.vllm.calls import EAGER_OFF, EAGER_ON, ON
from tests.vllm.device import RELEASE


def stock_and_fiar(host, settings, scenario, env):
    return [
        host.run(calls.run_on_ranks, settings, scenario, env=env | switch)[0] for switch in ({}, ON)
    ]


def narrow_input_comes_first(rank):
    calls.eager_takes(16384, 7168)  # a prefill, which is refused
    calls.check_sum(32, 512)  # a drafter's Markov embedding
    return calls.overflows(calls.check_sum, [6, 7, 9, 10, 24, 25, 73], 7168)


@pytest.mark.extended
def test_a_a_narrow_input_sizes_the_workspace_of_a_wide_one(host):
    settings = {"hidden": 7168, "tp": 8, "max_tokens": 16384}
    stock, fiar = stock_and_fiar(host, settings, narrow_input_comes_first, EAGER_ON)
    assert stock == ([7, 9, 25, 73] if RELEASE < (0, 29) else [])
    assert fiar == []


def wide_input_comes_first(rank):
    calls.check_sum(1, 7168)
    return calls.eager_takes(16384, 512)  # a quarter of the limit


@pytest.mark.extended
def test_a_the_first_width_caps_the_tokens_of_later_ones(host):
    settings = {"hidden": 7168, "tp": 2, "max_tokens": 16384}
    assert stock_and_fiar(host, settings, wide_input_comes_first, EAGER_ON) == [False, True]


def wider_drafter(rank):
    fusion = calls.make_pass()
    bound = fusion.max_token_num
    counts = [tokens for tokens in (96, 97, 128) if tokens <= bound]
    return bound, calls.fused_ranges(fusion), calls.overflows(calls.check_op, counts, 7168, bound)


@pytest.mark.extended
def test_b_a_wider_drafter_overflows_or_turns_fusion_off(host):
    stock, fiar = stock_and_fiar(
        host, {"hidden": 4096, "tp": 8, "drafter": 7168}, wider_drafter, {}
    )
    assert stock == ((128, [(1, 128)], [97, 128]) if RELEASE < (0, 29) else (73, [], []))
    assert fiar == (2048, [(1, 2048)], [])


def helper_then_pass(rank):
    calls.check_gemma_helper(4, 7168)
    fusion = calls.make_pass()
    bound = fusion.max_token_num
    return bound, calls.overflows(calls.check_op, [96, 97], 7168, bound), calls.device().launches


@pytest.mark.release
def test_c_a_hand_written_caller_sizes_the_workspace_of_the_pass(host):
    settings = {"hidden": 7168, "tp": 8, "limit_mib": 16}
    stock, fiar = stock_and_fiar(host, settings, helper_then_pass, EAGER_OFF)
    assert stock[:2] == (1170, [97])
    assert fiar[:2] == (1170, [])
    assert fiar[2][-1] == (97, 7168, "twoshot", True)


def small_workspace_then_pass(rank):
    buffer_bytes = calls.get_workspace(73, 512).buffer_size_bytes
    fusion = calls.make_pass()
    counts = [6, 7, 9, 10, 24, 25, 73]
    return buffer_bytes, calls.overflows(calls.check_op, counts, 7168, fusion.max_token_num)


@pytest.mark.release
def test_d_the_pass_trusts_a_workspace_that_already_exists(host):
    settings = {"hidden": 7168, "tp": 8}
    stock, fiar = stock_and_fiar(host, settings, small_workspace_then_pass, EAGER_OFF)
    assert stock == (698_368, [7, 9, 25, 73])
    assert fiar[1] == []


@pytest.mark.release
def test_d_even_that_small_a_workspace_is_enough(host):
    env = ON | EAGER_OFF | {"FIAR_MAX_WORKSPACE": "2MiB"}
    settings = {"hidden": 7168, "tp": 8}
    result = host.run(calls.run_on_ranks, settings, small_workspace_then_pass, env=env)[0]
    assert result == (698_368, [])


def cached_graphs_and_no_pass(rank):
    calls.check_op(128, 256, 128)
    return calls.overflows(calls.check_op, [1, 128], 4096, 128)


def test_e_with_no_pass_the_target_sizes_the_workspace_of_the_drafter(host):
    settings = {"hidden": 256, "tp": 2, "drafter": 4096, "max_tokens": 128}
    assert stock_and_fiar(host, settings, cached_graphs_and_no_pass, {}) == [[128], []]


def one_of_two_passes_is_collected(rank):
    kept, dropped = calls.make_pass(), calls.make_pass()
    workspace = calls.get_workspace(1, 4096)
    del dropped
    gc.collect()
    assert not kept.disabled
    return {"destroyed": workspace._destroyed, "same": calls.get_workspace(1, 4096) is workspace}


@pytest.mark.extended
def test_f_a_collected_pass_destroys_the_shared_workspace(host):
    stock, fiar = stock_and_fiar(
        host, {"hidden": 4096, "tp": 2}, one_of_two_passes_is_collected, {}
    )
    assert stock == {"destroyed": True, "same": False}
    assert fiar == {"destroyed": False, "same": True}

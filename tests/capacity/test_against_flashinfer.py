"""The model against FlashInfer: the installed package, and answers recorded from 0.7.6.post1."""

import json
import logging
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from fiar.capacity import Capacity, Demand, MnnvlLayout, TrtllmLayout, plan_workspace
from fiar.tools.main import main
from tests.support.flashinfer_on_cpu import mnnvl_on_cpu

RECORDED = Path(__file__).with_name("flashinfer_answers.jsonl").read_text().splitlines()
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
ALONE = SimpleNamespace(barrier=lambda: None, allgather=lambda value: [value])


@pytest.mark.parametrize("line", RECORDED, ids=range(len(RECORDED)))
def test_recorded_answers(line):
    answer = json.loads(line)
    shape = "{max_tokens}x{hidden}".format(**answer["created_for"])
    flags = [f"--{key}={answer[key]}" for key in ("tp", "hidden", "dtype")]
    result = CliRunner().invoke(main, ["capacity", *flags, f"--created-for={shape}", "--json"])
    [row] = json.loads(result.output)
    for key in "buffer_bytes", "auto", "oneshot", "twoshot":
        assert row[key] == answer[key], key


def counts_to_try(chance, ranges):
    edges = {edge + step for span in ranges for edge in (span.start, span.stop) for step in (-1, 0)}
    return [count for count in edges | {chance.randint(1, 5000) for _ in range(20)} if count > 0]


def test_mnnvl_sizes_and_capacity_match_the_installed_package():
    from flashinfer.comm import trtllm_mnnvl_ar as mnnvl
    from flashinfer.comm.mapping import Mapping

    strategies = mnnvl.MNNVLAllreduceFusionStrategy
    floor_bytes = 32 if hasattr(mnnvl.MNNVLAllReduceFusionWorkspace, "TWOSHOT_NUM_STAGES") else 16
    chance = random.Random(2026)
    for _ in range(400):
        tp, dtype = chance.choice([2, 4, 8, 16, 32, 64]), chance.choice(DTYPES)
        granularity_bytes = chance.choice([2, 2, 2, 32, 256]) << 20
        tokens, made_for = (
            chance.randint(1, 2 ** chance.randint(1, 12)),
            8 * chance.randint(1, 2048),
        )
        with mnnvl_on_cpu(granularity_bytes=granularity_bytes) as device:
            workspace = mnnvl.MNNVLAllReduceFusionWorkspace(
                Mapping(world_size=tp, rank=0, tp_size=tp), tokens, made_for, dtype, None, ALONE
            )
        workspace.destroy()
        layout = MnnvlLayout(tp, granularity_bytes)
        plan = plan_workspace(layout, [Demand(made_for, tokens, dtype)], cutoff_bytes=None)
        assert 0 <= workspace.buffer_size_bytes - plan.buffer_bytes <= 32 - floor_bytes
        assert device.allocations == [plan.allocation_bytes]

        hidden = 8 * chance.randint(1, 2048)
        for strategy, ranges in (
            (strategies.AUTO, plan.capacity.auto_tokens(hidden, dtype)),
            (strategies.ONESHOT, [plan.capacity.tokens("oneshot", hidden, dtype)]),
            (strategies.TWOSHOT, [plan.capacity.tokens("twoshot", hidden, dtype)]),
        ):
            for count in counts_to_try(chance, ranges):
                fits = workspace.is_buffer_size_sufficient(tp, count, hidden, dtype, strategy)
                assert fits == any(count in span for span in ranges), (tp, count, hidden, strategy)


def test_trtllm_capacity_and_crossover_match_the_installed_package(caplog):
    from flashinfer.comm import allreduce, trtllm_ar

    caplog.set_level(logging.ERROR)  # it logs every refusal
    assert TrtllmLayout.max_request_bytes == trtllm_ar.MAX_COMM_SIZE
    chance = random.Random(2027)
    for _ in range(400):
        tp, made_with, dtype = chance.choice([2, 4, 8]), *chance.choices(DTYPES, k=2)
        tokens, made_for, hidden = (step * chance.randint(1, 256) for step in (8, 64, 64))
        metadata = {
            "tp_size": tp,
            "max_token_num": tokens,
            "hidden_dim": made_for,
            "use_fp32_lamport": made_with == torch.float32,
        }
        layout = TrtllmLayout(tp, fp32=made_with == torch.float32, tight=False)
        capacity = Capacity(layout, tokens * made_for * tp * made_with.itemsize)
        crossover = range(1, capacity.crossover_tokens(hidden, dtype) + 1)
        for count in counts_to_try(chance, [capacity.tokens("oneshot", hidden, dtype), crossover]):
            fits = allreduce.TRTLLMAllReduceFusionWorkspace.is_buffer_size_sufficient(
                SimpleNamespace(metadata=metadata), tp, count, hidden, dtype
            )
            assert fits == (count in capacity.tokens("oneshot", hidden, dtype))
            assert (fits and count > tp) == (count in capacity.tokens("twoshot", hidden, dtype))
            assert trtllm_ar._should_use_oneshot(count, hidden, dtype, tp) == (count in crossover)

"""The arithmetic and the check of benchmarks.decode_step. These tests need no GPU."""

import pytest
import torch

from benchmarks.decode_step.__main__ import summarise
from benchmarks.decode_step.engine import Measurement, Setup

SETUP = Setup("llama-70b", "bf16", layers=2, tokens=[2], wire_us=3, engine_args={})
STATES = torch.ones(2, 8)


def row(states, hops):
    stock = [Measurement([time_us, 90, 900], hops, STATES) for time_us in (100, 110, 99)]
    return summarise(SETUP, 2, stock, [Measurement([80], hops, states)] * 3)


def test_stock_is_charged_the_wire_of_every_hop():
    found = row(STATES, hops=2)
    assert (found["stock (us)"], found["speed-up"], found["at least"]) == (130, 1.625, 1.25)


@pytest.mark.parametrize(
    ("factor", "hops", "is_correct"),
    [(1.01, 1, True), (1.1, 1, False), (1.1, 2, True), (torch.nan, 2, False)],
)
def test_one_wrong_token_fails_its_row(factor, hops, is_correct):
    assert row(STATES * torch.tensor([[1], [factor]]), hops)["correct"] == is_correct

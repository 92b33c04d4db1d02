"""The references of MoE finalize and the hyper-connection mix, against their definitions."""

import torch

import fiar
from tests.patterns.inputs import hard_pattern


def test_moe_finalize_weights_the_rows_that_are_present():
    experts = torch.tensor([[1.0, 2.0], [10.0, 20.0], [torch.nan, torch.inf]])
    rows = torch.tensor([[1, 0], [-1, 1], [3, -7]], dtype=torch.int32)
    weights = torch.tensor([[0.5, 2.0], [torch.nan, 3.0], [1.0, 1.0]])
    shared = torch.full((3, 2), 100.0)
    assert fiar.MoEFinalize(experts, rows, weights).reference().tolist() == [
        [7, 14],
        [30, 60],
        [0, 0],
    ]
    assert fiar.MoEFinalize(experts, rows, weights, shared).reference()[0].tolist() == [107, 114]
    assert torch.equal(fiar.MoEFinalize(experts[:0], rows, weights, shared).reference(), shared)


def test_the_hyper_connection_mixes_as_its_matrix_says():
    prologue, mix, *_ = hard_pattern("hyper", (2, 3, 64), torch.float32, "cpu", 0)
    expected = mix.comb.mT @ mix.streams + mix.post[..., None] * prologue.x[..., None, :]
    for post in mix.post, mix.post[..., None]:
        [mixed] = fiar.HyperConnection(mix.streams, post, mix.comb).reference(prologue.x, False)
        torch.testing.assert_close(mixed, expected)

"""How `fiar bench` and `fiar check` count wrong elements."""

import pytest
import torch

from fiar.bench.cases import EPS, Case


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_checker_counts_wrong_elements(dtype, exact):
    case = Case.random(8, 3, 256, dtype, torch.device("cpu"), seed=0)
    residual = case.total() + case.residual
    normed = torch.rms_norm(residual.float(), [256], case.weight.float(), EPS).to(dtype)
    assert case.wrong(normed, residual, exact=exact) == 0
    normed[0, 0], normed[1, 1] = torch.nan, normed[1, 1] * 1.05
    assert case.wrong(normed, residual, exact=exact) == 2
    assert case.wrong_sums(case.total() - case.inputs[3], exact=exact) > 500

"""The mnnvl backend driving FlashInfer's real kernels for 8 ranks, holes and chunks included."""

import pytest

from tests.allreduce import mnnvl_cases
from tests.gpu.mnnvl_relay import mnnvl_on_one_gpu
from tests.support.ranks import run_threads

pytestmark = pytest.mark.gpu


def test_every_token_count_to_200():
    with mnnvl_on_one_gpu(8):
        results = run_threads(8, mnnvl_cases.every_token_count, "cuda")
    assert results == [mnnvl_cases.EXPECTED_KINDS] * 8


def test_undeclared_and_odd_hidden_sizes_and_strided_inputs():
    with mnnvl_on_one_gpu(8):
        stats = run_threads(8, mnnvl_cases.other_hidden_sizes_and_layouts, "cuda")[0]
    assert stats["collective"] == 0
    assert stats["oneshot"] and stats["twoshot"] and stats["chunked"]

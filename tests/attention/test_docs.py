"""Runs the manual's `python` blocks. Those marked `py` need a GPU: see test_kernels_gpu.py."""

import pathlib
import re

import pytest

MANUAL = (pathlib.Path(__file__).parents[2] / "docs/attention.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("index", range(3))
def test_example(index, stock_flashinfer):
    assert len(BLOCKS) == 3
    exec(BLOCKS[index], {})

"""The manual's `python` blocks and tables. test_kernels_gpu.py runs the blocks marked `py`."""

import pathlib
import re

import pytest

from fiar.attention import Dispatcher
from fiar.attention.padding import ROLES

MANUAL = (pathlib.Path(__file__).parents[2] / "docs/attention.md").read_text()
BLOCKS = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)


@pytest.mark.parametrize("index", range(3))
def test_example(index, stock_flashinfer):
    assert len(BLOCKS) == 3
    exec(BLOCKS[index], {})


def table(*headings):
    """The rows of the table whose first columns have these headings."""
    start = re.escape(f"| {' | '.join(headings)} |")
    [body] = re.findall(rf"^{start}.*\n.*\n((?:\|.*\n)+)", MANUAL, re.MULTILINE)
    return [line.strip("| ").split(" | ") for line in body.splitlines()]


def test_the_table_of_roles_gives_each_ones_rows_per_request():
    shown = {
        role: eval(rows, {"K": 5})
        for roles, _, rows in table("`role`", "Pass")
        for role in re.findall(r"\w+", roles)
    }
    assert shown == {role: Dispatcher(8, 5, role=role).query_len for role in ROLES}


def test_the_table_of_rules_gives_each_ones_padding():
    settings = [("0.35", "10.0"), ("0.35", "9.0"), ("0.27-v1", "10.0"), ("0.27-v2", "10.0")]
    batches = [Dispatcher(256, 5, rules=r, capability=c).dispatch(5, 30, 6) for r, c in settings]
    assert [row[-1] for row in table("Rules")] == [f"{b.tokens}, {b.mode}" for b in batches]

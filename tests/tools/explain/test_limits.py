"""Time and memory stay in proportion, whatever a log holds."""

import io
import json
import random

import pytest

from fiar.tools.explain.causes import diagnose
from fiar.tools.explain.findings import Flags
from fiar.tools.explain.log import Log
from tests.support.cpu_time import cpu_seconds_of
from tests.tools.explain.test_causes import FAULT, NO_SWITCH, UP
from tests.tools.explain.test_logs import ERROR, FILLER

PIECES = [
    *'\\ \t\r\n"{[(:-a7',
    *("\x1b[", "\\n", '{"log":', "(W pid=1", "vllm serve ", "tensor_parallel_size", "  a.py:1"),
    *(
        "Buffer: Required:",
        'File "a", line 1',
        "nvcc ",
        "rank 1, ",
        "2026-08-03T10:15:42Z stderr P ",
    ),
    *('{"log":"a","stream":"stderr"}\n', '\\n","stream":"'),
    *(FAULT, NO_SWITCH, UP),
]


def cpu_seconds(log):
    return cpu_seconds_of(lambda: diagnose(Log(io.BytesIO(log.encode()), "log"), Flags()))


def random_shapes(count):
    generator = random.Random(7)
    for _ in range(count):
        yield ["".join(generator.choices(PIECES, k=generator.randint(1, 3))) for _ in range(2)]


@pytest.mark.parametrize(
    "shapes",
    [
        [(piece, "") for piece in PIECES],
        pytest.param(list(random_shapes(150)), marks=pytest.mark.extended),
    ],
    ids=["each piece", "mixtures"],
)
def test_time_is_linear_in_the_length_of_a_run(shapes):
    """Sixteen times the text would take 256 times as long in a quadratic reader."""
    for unit, before in shapes:
        short, long = (
            cpu_seconds(f"{before}{unit * (size // len(unit))} Buffer: Required: {FAULT}")
            for size in (2000, 32000)
        )
        assert long < 64 * short + 0.1, (unit, before)


@pytest.mark.parametrize("runs", [["8"] * 65 + ["4"], ["8", "2"] * 3000 + ["4"]], ids=len)
def test_the_last_world_size_before_the_error_counts_however_many_there_are(cli, runs):
    lines = "".join(f"tensor_parallel_size={tp},\n" for tp in runs)
    log = lines + ERROR + "\n" + FILLER * 15000 + lines.replace("4", "8")
    (finding,) = cli.json("explain", "-", input=log)["findings"]
    assert "The log says TP 4." in finding["notes"]


def test_many_distinct_errors_give_a_report_of_bounded_size(cli):
    log = "\n".join(f"Buffer: {n} bytes, Required: 41287680 bytes" for n in range(60))
    findings = cli.json("explain", "-", input=log)["findings"]
    assert len(findings[0]["candidates"]) > 100
    assert max(len(json.dumps(finding)) for finding in findings[10:]) < 2000
    assert findings[-1]["candidates"] == findings[0]["candidates"][:2]
    assert "left out" in findings[-1]["notes"][-1]
    assert "and 55 more" in cli.text("explain", "-", input=log)

import csv
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from fiar.tools.main import main

CRASH = "capacity --tp 8 --hidden 7168 --created-for 73x512"


def fiar(line):
    return CliRunner().invoke(main, line.split())


def test_the_crash_in_a_table():
    words = " ".join(fiar(CRASH).output.split())
    assert "8 7168 698368 2 MiB 1-6, 10-24 7-9 24" in words
    assert "1-6 one-shot, 7-9 two-shot, 10-24 two-shot, 25-384 chunks, then the fallback" in words


@pytest.mark.parametrize(
    "size",
    ["--created-for 73X512", "--buffer-bytes 698,368", "--allocation 3mib", "--max-tokens 6"],
)
def test_each_way_to_give_the_size(size):
    [row] = json.loads(fiar(f"capacity --tp 8 --hidden 7168 {size} --json").output)
    expected = {
        "tp": 8,
        "hidden": 7168,
        "dtype": "bfloat16",
        "buffer_bytes": 698368,
        "allocation_bytes": 2 << 20,
        "auto": [[1, 6], [10, 24]],
        "oneshot": [[1, 6]],
        "twoshot": [[1, 24]],
        "usable_tokens": 24,
    }
    assert {key: row[key] for key in expected} == expected


def test_trtllm_shows_fiars_routes_beside_flashinfers_stricter_check():
    line = "capacity --backend trtllm --tp 8 --hidden 7168 --json "
    [row] = json.loads(fiar(line + "--buffer-bytes 8MiB").output)
    assert [(span["tokens"], span["route"]) for span in row["routes"]] == [
        ([1, 73], "oneshot"),
        ([74, 192], "twoshot"),
        ([193, 292], "twoshot"),
        ([293, 16 * 292], "chunked"),
    ]
    assert (row["auto"], row["holes"], row["usable_tokens"]) == ([[1, 73]], [[74, 292]], 292)
    # FlashInfer allocates for every rank's input, and fiar for the input and the sum.
    [stock], [planned] = (
        json.loads(fiar(line + size).output)
        for size in ("--created-for 1024x7168", "--max-tokens 1024")
    )
    assert (stock["buffer_bytes"], stock["auto"]) == (8 * 1024 * 7168 * 2, [[1, 1024]])
    assert planned["buffer_bytes"] == 2 * 1024 * 7168 * 2


def test_several_sizes_as_csv():
    output = fiar("capacity --tp 4 8 --hidden=4096 7168 --allocation 2MiB --csv").output
    rows = list(csv.DictReader(output.splitlines()))
    assert [(row["tp"], row["hidden"]) for row in rows] == [
        (tp, hidden) for tp in "48" for hidden in ("4096", "7168")
    ]
    assert rows[-1]["auto"] == "1..6, 10..24"


@pytest.mark.parametrize("backend", ["mnnvl", "trtllm", "cuda", "host"])
def test_max_tokens_plans_one_workspace_for_all_hidden_sizes(backend):
    line = f"capacity --tp 8 --hidden 512 7168 --max-tokens 300 --dtype fp32 --backend {backend}"
    narrow, wide = json.loads(fiar(line + " --json").output)
    assert narrow["buffer_bytes"] == wide["buffer_bytes"]
    assert wide["usable_tokens"] >= 300 and not wide["holes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp 8 --hidden 7168", "exactly one of"),
        ("--tp 8 --hidden 7168 --max-tokens 1 --allocation 2MiB", "exactly one of"),
        ("--tp 12 --hidden 7168 --max-tokens 1", "2, 4, 8, 16, 32 or 64 ranks, not 12"),
        ("--tp 8 --hidden 0 --max-tokens 1", "--hidden"),
        ("--tp 8 --hidden 8 -8 --max-tokens 1", "--hidden"),
        ("--tp 8 --hidden 8 --created-for 73", "TOKENSxHIDDEN"),
        ("--tp 8 --hidden 8 --allocation 1MiB", "smallest mnnvl workspace"),
        ("--tp 8 --hidden 8192 --max-tokens 1000000", "limit of"),
        ("--tp 8 --hidden 8 --buffer-bytes 9GiB", "limit of"),
        ("--tp 8 --hidden 8 --max-tokens 1 --dtype int8", "--dtype"),
        ("--tp 8 --hidden 8 --max-tokens 1 --json --csv", "not both"),
    ],
)
def test_bad_input(flags, message):
    result = fiar(f"capacity {flags}")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("line", [CRASH, "--help"])
def test_torch_is_not_loaded(line):
    command = [sys.executable, "-X", "importtime", "-m", "fiar", *line.split()]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " click" in imports and " torch" not in imports


def test_every_help_has_an_example():
    for name in main.list_commands(None):
        assert f"  fiar {name} " in fiar(f"{name} --help").output.partition("Example")[2], name

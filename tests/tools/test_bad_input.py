"""The commands that start ranks or compilers refuse bad input before they do."""

import pytest
from click.testing import CliRunner

from fiar.tools.main import main


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check --nproc 0", "--nproc"),
        ("check --hidden 99999999", "--hidden"),
        ("check --backend nccl", "--backend"),
        ("bench --tokens 1000000", "more than 1 GiB"),
        ("bench --tp 8", "--tp goes with"),
        ("bench --method solo --save-profile p", "leaves out the wire"),
        ("bench --plot missing/a.png", "cannot write"),
        ("bench --plot a.txt", ".png"),
        ("build --capability 9.0", "goes with --tp"),
        ("build --tp 1 --capability 9.0", "2 to 72"),
        ("build --tp 8 --capability hopper", "must look like"),
        ("build --tp 8 --capability 7.5", "8.0 or more"),
        ("report", "FILE"),
        ("report .", "is a directory"),
        ("report --soak -1 r.json", "--soak"),
        ("report --plot a.txt r.json", ".png"),
        ("report --plot missing/a.png r.json", "cannot write"),
        ("report --plot a.png a.png", "would replace FILE"),
        ("report --redraw r.json", "goes with --plot"),
        ("report --solo --hidden 100 r.json", "multiple of 64"),
    ],
)
def test_bad_input(line, message):
    result = CliRunner().invoke(main, line.split())
    assert result.exit_code == 2
    assert message in result.stderr

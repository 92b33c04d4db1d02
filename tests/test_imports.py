"""Imports point one way: down the table in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("## ")[0]
ROWS = re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE)
LAYERS = {name: depth for depth, row in enumerate(ROWS) for name in re.findall(r"\w+", row)}
SOURCES = {
    path: path.relative_to(ROOT / "fiar").parts[0].removesuffix(".py")
    for path in (ROOT / "fiar").rglob("*.py")
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    assert set(SOURCES.values()) == {*LAYERS, "__init__", "__main__"}
    for path, own in SOURCES.items():
        for top, *rest in imported_names(path):
            if top in ("vllm", "sglang"):
                assert path.is_relative_to(ROOT / "fiar" / top), path
            if top == "fiar" and rest and rest[0] in LAYERS:
                assert LAYERS[rest[0]] >= LAYERS.get(own, 0), f"{path} imports {rest[0]}"


def test_nothing_that_a_server_runs_imports_the_tools():
    """A plugin also imports by name, so strings count too."""
    for path, own in SOURCES.items():
        if own not in ("tools", "bench", "__main__"):
            nodes = ast.walk(ast.parse(path.read_text()))
            strings = [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
            for name in (*strings, *map(".".join, imported_names(path))):
                assert not re.match(r"fiar\.(tools|bench)\b", name), f"{path} imports {name}"


@pytest.mark.parametrize("server", ["vllm serve . -tp 8", "sglang serve --model-path . --tp 8"])
def test_fiar_plan_loads_no_torch(server, tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 7168, "dtype": "bfloat16"}')
    command = [sys.executable, "-X", "importtime", "-m", "fiar", "plan", "--", *server.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = re.findall(r"\| +(\w+)", done.stderr)
    assert "7168" in done.stdout and "fiar" in loaded and "torch" not in loaded


@pytest.mark.parametrize("module", ["fiar", "fiar.capacity", "fiar.serving.demands"])
def test_torch_is_not_loaded(module):
    program = f"import sys, {module}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_what_is_imported_before_ranks_fork_leaves_cuda_alone():
    program = (
        "import torch; torch.cuda.is_available = torch.cuda.device_count = lambda: exit(1)\n"
        "import fiar.tools.ranks, fiar.tools.check.selfcheck\n"
        "import fiar.bench.job, fiar.tools.check.doctor"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0

"""Imports point one way: down the table in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TABLE = (ROOT / "docs/architecture.md").read_text().split("## Packages")[1].split("## ")[0]
LAYERS = re.findall(r"^\| `(\w+)` \|", TABLE, re.MULTILINE)
MODULES = [path for path in (ROOT / "fiar").rglob("*.py") if path.parent != ROOT / "fiar"]
MODULES += [ROOT / f"fiar/{name}.py" for name in ("allreduce", "files", "errors")]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_imports_point_down():
    for path in MODULES:
        own = path.relative_to(ROOT / "fiar").parts[0].removesuffix(".py")
        for top, *rest in imported_names(path):
            if top in ("vllm", "sglang"):
                assert path.is_relative_to(ROOT / "fiar" / top), path
            if top == "fiar" and rest and rest[0] in LAYERS:
                assert LAYERS.index(rest[0]) >= LAYERS.index(own), f"{path} imports {rest[0]}"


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

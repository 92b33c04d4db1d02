"""The manual's links lead somewhere, and the examples of its core pages run as printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(kind, code, id=f"{page}-{index}")
    for page in ("api", "capacity", "cli")
    for index, (kind, code) in enumerate(
        re.findall(r"```(\w+)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)
    )
]


@pytest.mark.parametrize(("kind", "code"), EXAMPLES)
def test_example(kind, code, tmp_path):
    script, _, shown = (
        code.removeprefix("$ ").partition("\n") if kind == "console" else (code, "", "")
    )
    command = [sys.executable if kind == "python" else "bash", "-c", script]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["CUDA_VISIBLE_DEVICES"] = ""  # they must hold on a laptop
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    if shown:
        assert re.sub("─+", "-", done.stdout) == re.sub("─+", "-", shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{target}#{anchor}"

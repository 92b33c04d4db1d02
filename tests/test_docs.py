"""The manual's links and names lead somewhere, and its examples run as printed."""

import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These pages' blocks need launchers, models or a GPU, and are run beside the tests that have them.
RUN_ELSEWHERE = {
    "attention": "tests/attention/test_docs.py",
    "explain": "tests/tools/explain/test_docs.py",
    "launching": "tests/distributed/test_docs.py",
    "planning": "tests/tools/plan/test_docs.py",
    "troubleshooting": "tests/distributed/test_docs.py",
    "vllm": "tests/vllm/test_launch.py",
}
NOT_HERE = "scripts/", "FIAR_VLLM=1 vllm serve", "FIAR_SGLANG=1 sglang serve"  # the tests; 8 GPUs
EXAMPLES = [
    pytest.param(kind, code, id=f"{page.stem}-{index}", marks=pytest.mark.extended)
    for page in PAGES
    if page.stem not in RUN_ELSEWHERE
    for index, (kind, code) in enumerate(re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S))
    if kind not in ("text", "json") and not code.startswith(NOT_HERE)
]


@pytest.mark.parametrize(("kind", "code"), EXAMPLES)
def test_example(kind, code, tmp_path):
    script, _, shown = (
        code.removeprefix("$ ").partition("\n") if kind == "console" else (code, "", "")
    )
    (tmp_path / "example").write_text(script)
    command = [sys.executable] if kind == "python" else ["bash", "-euo", "pipefail"]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env["CUDA_VISIBLE_DEVICES"] = ""  # they must hold on a laptop
    env["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"  # as on a first run: a hit would skip the pass
    done = subprocess.run(
        [*command, "example"], cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    for comment in re.findall(r"print\(.*\)  # (.*)", script):
        assert comment in done.stdout.splitlines()
    if shown:
        assert re.sub("─+", "-", done.stdout) == re.sub("─+", "-", shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{target}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_names_and_flags_on_a_page_exist(cli, page):
    text = page.read_text()
    folders = "benchmarks|examples|fiar|launch|scripts|tests"
    for path in re.findall(rf"(?<![\w/.~-])(?:{folders})/[\w/.-]*\w", text):
        assert (ROOT / path).exists()
    # vLLM is slow to import, so tests/vllm looks up the plugin's names.
    for name in re.findall(r"(?<![\w/.])fiar(?!\.vllm)(?:\.\w+)+", text):
        pkgutil.resolve_name(name)
    for name, words in re.findall(r"(?:^|`|\$ |    )fiar ([a-z]+)([^`\n]*)", text, re.MULTILINE):
        if flags := set(re.findall(r" (--[\w-]+)", words.partition(" -- ")[0])):
            assert flags <= set(re.findall(r"--[\w-]+", cli.text(name, "--help")))


def test_no_example_is_left_out():
    assert {example.values[0] for example in EXAMPLES} >= {"python", "sh", "console"}
    assert all((ROOT / path).exists() for path in RUN_ELSEWHERE.values())

"""The sessions in docs/explain.md, and the command's help."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from fiar.tools.explain.known_failures import KNOWN_FAILURES

PAGE = (Path(__file__).parents[3] / "docs" / "explain.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("session", re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL), ids=len)
def test_the_page_shows_what_the_command_prints(cli, tmp_path, monkeypatch, session):
    monkeypatch.chdir(tmp_path)
    set_up, _, rest = session.partition("$ fiar ")
    arguments, _, shown = rest.partition("\n")
    subprocess.run(["sh", "-ec", re.sub(r"(?m)^\$ ", "", set_up)], check=True)
    assert cli.text(*shlex.split(arguments)).split() == shown.split()


def test_the_page_names_every_kind():
    kinds = {known.kind for known in KNOWN_FAILURES if known.role not in ("echo", "harmless")}
    assert {kind for kind in kinds if f"`{kind}`" not in PAGE} == set()


def test_the_help_has_an_example_and_the_page_has_every_flag(cli):
    options, _, examples = cli.text("explain", "--help").partition("Examples:")
    assert "fiar explain " in examples
    flags = set(re.findall(r"--[a-z][\w-]+", options.partition("Options:")[2]))
    assert {flag for flag in flags if flag not in PAGE} == {"--help"}

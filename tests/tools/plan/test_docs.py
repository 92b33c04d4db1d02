"""The sessions in docs/planning.md, and the commands' help."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[3] / "docs" / "planning.md").read_text(encoding="utf-8")
SESSIONS = re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("command", ["plan"])
def test_the_page_shows_what_the_command_prints(cli, model, command):
    (session,) = (text for text in SESSIONS if f"$ fiar {command}" in text)
    *set_up, line = re.findall(r"^\$ (.*)", session, re.MULTILINE)
    subprocess.run(["sh", "-ec", "\n".join(set_up)], check=True)
    assert cli.text(*shlex.split(line)[1:]).split() == session.partition(line)[2].split()


@pytest.mark.parametrize("command", ["plan"])
def test_the_help_has_an_example_and_the_page_has_every_flag(cli, command):
    options, _, examples = cli.text(command, "--help").partition("Examples:")
    assert f"fiar {command} " in examples
    flags = set(re.findall(r"--(?:no-)?([a-z][\w-]+)", options.partition("Options:")[2]))
    assert [flag for flag in flags - {"help"} if flag not in PAGE] == []

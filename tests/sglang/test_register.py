"""The entry point, before any engine starts."""

import sys

import pytest

from fiar.sglang import register
from tests.sglang.engine import run_python

# Another release, as the plugin reads it. SGLang itself is never imported.
ANOTHER_RELEASE = """
import importlib.metadata, sys, wrapt
from fiar.sglang import register
from tests.vllm.altering import alter
importlib.metadata.version = lambda name: "1.1.0"
alter("sglang.srt.managers.scheduler", {sys.argv[1]: "def other"})
register()
print("sglang.srt.managers.scheduler" in wrapt.importer._post_import_hooks)
"""


def test_unset_it_loads_nothing_and_reads_no_setting(monkeypatch):
    monkeypatch.delenv("FIAR_SGLANG", raising=False)
    monkeypatch.setenv("FIAR_BACKEND", "nonsense")
    register()
    assert "fiar.sglang.plugin" not in sys.modules


@pytest.mark.parametrize("name", ["FIAR_SGLANG", "FIAR_BACKEND", "FIAR_MAX_WORKSPACE"])
def test_a_bad_setting_stops_the_server(monkeypatch, name):
    monkeypatch.setenv("FIAR_SGLANG", "1")
    monkeypatch.setenv(name, "nonsense")
    with pytest.raises(SystemExit, match=f"fiar: .*{name}"):
        register()


@pytest.mark.parametrize(
    ("renamed", "line", "is_installed"),
    [
        ("def not_there", "the plugin fits SGLang 1.1.0, and has not been tested with it", True),
        ("def get_internal_state", "It goes without statistics: ", True),
        ("def run_batch", "keeps its own all-reduce: the plugin does not fit SGLang 1.1.0", False),
    ],
    ids=["fits", "an optional patch", "a required patch"],
)
def test_another_release_gets_the_patches_that_fit_and_one_line(renamed, line, is_installed):
    said, installed = run_python(
        "-c", ANOTHER_RELEASE, renamed, FIAR_SGLANG="1"
    ).stdout.splitlines()
    assert line in said
    assert installed == str(is_installed)


def test_the_installed_release_fits_whole_and_is_tested():
    code = "from fiar.serving.engine import check_engines; print(check_engines()[-1])"
    assert run_python("-c", code).stdout == "the plugin fits SGLang 1.0.1, and is tested with it\n"

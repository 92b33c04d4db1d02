import importlib
import importlib.util
import sys

import pytest

from fiar.attention.after_import import after_import


@pytest.fixture(autouse=True)
def module_on_disk(tmp_path, monkeypatch):
    (tmp_path / "fiar_test_late.py").write_text("marks = ['loaded']")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    sys.modules.pop("fiar_test_late", None)


def mark(text):
    after_import("fiar_test_late", lambda module: module.marks.append(text))


def test_patches_wait_for_the_import_and_outlast_a_mere_search():
    mark("first")
    mark("second")
    assert importlib.util.find_spec("fiar_test_late") is not None
    assert "fiar_test_late" not in sys.modules
    assert importlib.import_module("fiar_test_late").marks == ["loaded", "first", "second"]


def test_a_loaded_module_is_patched_at_once():
    module = importlib.import_module("fiar_test_late")
    mark("now")
    assert module.marks == ["loaded", "now"]


def test_a_missing_module_stays_missing():
    after_import("fiar_test_absent", pytest.fail)
    assert importlib.util.find_spec("fiar_test_absent") is None

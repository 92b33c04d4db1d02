"""Patches a module when something else imports it, so that a plugin need not import it early."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, patch: Callable[[ModuleType], object]) -> None:
    """Call `patch` on the module: now if it is loaded, and otherwise as its import ends."""
    if sys.modules.get(name) is not None:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, patch))


class _Watcher:
    """A finder that leaves the search to the others. It stays, since a search may load nothing."""

    def __init__(self, name: str, patch: Callable[[ModuleType], object]) -> None:
        self._name, self._patch = name, patch
        self._searching = False  # finders run under the interpreter's import lock

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                self._patch(module)

        loader.exec_module = execute_and_patch
        return spec

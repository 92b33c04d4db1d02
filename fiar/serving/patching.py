"""Wraps functions of an engine, and checks beforehand that they are what fiar expects."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import wrapt

from fiar.errors import SetupError
from fiar.serving import source


@dataclass(frozen=True)
class Expectation:
    """The function or class `name` of `module` has `parameters`, and its body `uses` these."""

    module: str
    name: str
    parameters: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    takes_no_more: bool = False

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def problem(self) -> str | None:
        try:
            function = source.definition(self.module, self.name)
        except SetupError as error:
            return str(error)
        parameters, used = source.parameters(function), source.names_used(function)
        if absent := [name for name in self.parameters if name not in parameters]:
            return f"{self} has no parameter {', '.join(absent)}"
        if self.takes_no_more and parameters != self.parameters:
            return f"{self} takes ({', '.join(parameters)}), not ({', '.join(self.parameters)})"
        if unused := [name for name in self.uses if name not in used]:
            return f"{self} no longer uses {', '.join(unused)}"
        return None


def exactly(module: str, name: str, *parameters: str, uses: tuple[str, ...] = ()) -> Expectation:
    return Expectation(module, name, parameters, uses, takes_no_more=True)


def using(module: str, name: str, *names: str) -> Expectation:
    return Expectation(module, name, uses=names)


class Change(Protocol):
    """Something that a plugin does to its engine."""

    def problems(self) -> list[str]:
        """Why it does not fit the installed release. This imports none of the engine."""

    def load(self, package: str) -> Callable[[], object]:
        """Imports what it needs of the plugin's `package`, and returns what installs it."""


@dataclass(frozen=True)
class Patch:
    """`hook(original, *arguments)` takes the place of `function`, which `callers` must go through.

    `hook` is '.module:function' in the plugin's package. For a method, `original` is bound, and the
    object is the first of the arguments. The patch waits until the engine imports the module.
    """

    function: Expectation
    hook: str
    callers: tuple[Expectation, ...] = ()
    is_traced: bool = False  # Dynamo may trace it, which it cannot do through wrapt

    def problems(self) -> list[str]:
        expected = self.function, *self.callers
        return [problem for expectation in expected if (problem := expectation.problem())]

    def load(self, package: str) -> Callable[[], object]:
        module, _, name = self.hook.partition(":")
        hook = getattr(importlib.import_module(module, package), name)
        wrap = functools.partial(self._wrap, hook)
        return lambda: wrapt.register_post_import_hook(wrap, self.function.module)

    def _wrap(self, hook: Callable[..., Any], module: Any) -> None:
        def wrapper(original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            if instance is None:
                return hook(original, *args, **kwargs)
            return hook(original, instance, *args, **kwargs)

        if not self.is_traced:
            wrapt.wrap_function_wrapper(module, self.function.name, wrapper)
            return
        owner, name, original = wrapt.resolve_path(module, self.function.name)

        def method(instance: Any, *args: Any, **kwargs: Any) -> Any:
            return hook(functools.partial(original, instance), instance, *args, **kwargs)

        setattr(owner, name, functools.partial(hook, original) if owner is module else method)

"""Wraps functions of an engine, once it has checked that they are what fiar expects."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import wrapt

from fiar.engines.engine import Engine


@dataclass(frozen=True)
class Expectation:
    """The function `name` of `module` has `parameters`, and its body `uses` these names."""

    module: str
    name: str
    parameters: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    takes_no_more: bool = False

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"

    def problem(self) -> str | None:
        try:
            function = inspect.unwrap(wrapt.resolve_path(self.module, self.name)[2])
            parameters, used = inspect.signature(function).parameters, _names(function.__code__)
        except (ImportError, AttributeError, TypeError) as error:
            return f"{self} is missing ({error})"
        if absent := [name for name in self.parameters if name not in parameters]:
            return f"{self} has no parameter {', '.join(absent)}"
        if self.takes_no_more and tuple(parameters) != self.parameters:
            return f"{self} takes ({', '.join(parameters)}), not ({', '.join(self.parameters)})"
        if unused := [name for name in self.uses if name not in used]:
            return f"{self} no longer uses {', '.join(unused)}"
        return None


def exactly(module: str, name: str, *parameters: str, uses: tuple[str, ...] = ()) -> Expectation:
    return Expectation(module, name, parameters, uses, takes_no_more=True)


def using(module: str, name: str, *names: str) -> Expectation:
    return Expectation(module, name, uses=names)


@dataclass(frozen=True)
class Patch:
    """`hook(original, *arguments)` takes the place of `function`, which `callers` must go through.

    For a method, `original` is bound, and the object is the first of the arguments.
    """

    function: Expectation
    hook: Callable[..., Any]
    callers: tuple[Expectation, ...] = ()
    is_traced: bool = False  # a module's function that Dynamo traces, which it cannot through wrapt

    def install(self) -> None:
        if not self.is_traced:
            wrapt.wrap_function_wrapper(self.function.module, self.function.name, self.wrapper)
            return
        module, name, original = wrapt.resolve_path(self.function.module, self.function.name)
        setattr(module, name, functools.partial(self.hook, original))

    def wrapper(self, original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if instance is None:
            return self.hook(original, *args, **kwargs)
        return self.hook(original, instance, *args, **kwargs)


_applied: set[Patch] = set()


def apply(engine: Engine, patches: Iterable[Patch]) -> None:
    """All of them or none. One that is already in place is left as it is."""
    pending = [patch for patch in patches if patch not in _applied]
    expectations = (each for patch in pending for each in (patch.function, *patch.callers))
    if problems := [problem for each in expectations if (problem := each.problem())]:
        raise engine.mismatch(*dict.fromkeys(problems))
    for patch in pending:
        patch.install()
        _applied.add(patch)


def apply_on_import(engine: Engine, patch: Patch) -> None:
    """For a module that only some models load, or only some releases have."""
    wrapt.register_post_import_hook(lambda _: apply(engine, [patch]), patch.function.module)


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that `code` names, and its text constants."""
    names = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str))}
    return names.union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))

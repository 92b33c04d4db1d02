"""Reads an installed package's code without importing it, which would take long and start CUDA."""

import ast
import functools
import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fiar.errors import SetupError

_DEFINITIONS = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef

parse = functools.cache(ast.parse)


def find(module: str) -> Path | None:
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return None
    stem = Path(spec.origin).parent.joinpath(*parts)
    paths = stem / "__init__.py", stem.with_suffix(".py")
    return next((path for path in paths if path.is_file()), None)


def definition(module: str, name: str) -> ast.AST:
    """The function, class or method `name`, even if imported or inherited. Raises SetupError."""
    if (path := find(module)) is None:
        raise SetupError(f"{module} is missing")
    try:
        scope = parse(path.read_bytes())
    except (OSError, SyntaxError) as error:
        raise SetupError(f"the source of {module} cannot be read ({error})") from error
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    outer, _, member = name.partition(".")
    node = _last_binding(scope, outer)
    if isinstance(node, ast.ImportFrom):
        origin = "." * node.level + (node.module or "")
        return definition(importlib.util.resolve_name(origin, package), name)
    if node and (found := _last_binding(node, member) if member else node):
        return found
    for base in getattr(node, "bases", ()):
        with suppress(SetupError):
            return definition(module, f"{ast.unparse(base)}.{member}")
    raise SetupError(f"{module}.{name} is missing")


def parameters(function: ast.AST) -> tuple[str, ...]:
    signature = getattr(function, "args", ast.Pass())
    return tuple(node.arg for node in ast.walk(signature) if isinstance(node, ast.arg))


def names_used(function: ast.AST) -> set[object]:
    """Its variables, attributes, imports and constants."""
    fields = {
        ast.Name: "id",
        ast.Attribute: "attr",
        ast.alias: "name",
        ast.ImportFrom: "module",
        ast.Constant: "value",
    }
    nodes = (node for node in ast.walk(function) if type(node) in fields)
    return {getattr(node, fields[type(node)]) for node in nodes}


def _last_binding(scope: ast.AST, name: str) -> ast.AST | None:
    for node in reversed([*_statements(scope)]):
        if isinstance(node, _DEFINITIONS) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return node
    return None


def _statements(scope: ast.AST) -> Iterator[ast.AST]:
    """Those under an `if` or a `try` too."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.stmt):
            yield node
            if not isinstance(node, _DEFINITIONS):
                yield from _statements(node)

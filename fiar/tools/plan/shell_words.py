"""Expands the words of a parsed shell script: quotes, parameters and arithmetic."""

import operator
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from tree_sitter import Node

from fiar.errors import UsageError
from fiar.tools.plan.unknowns import either, is_known, sources, unknown, unset, unset_as_empty

MAX_CHARACTERS = 1 << 17
MAX_STEPS = 100_000
NO_ARGUMENTS = unset("$@")
Variables = dict[str, tuple[str, ...]]  # a plain variable has one item

# While a word is expanded: before white space that splits it, and in a word that may be empty.
_SPLIT, _KEEP = "\0", "\1"
_PARAMETER = re.compile(
    r"\$\{?(?P<prefix>[#!](?=[\w@]))?(?P<name>\w+|.)(?:\[(?P<index>[^]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|,,|\^\^|[^}]?)",
    re.ASCII,
)
ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: int(a / b),
    "%": lambda a, b: a - b * int(a / b),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "&&": lambda a, b: bool(a and b),
    "||": lambda a, b: bool(a or b),
}


@dataclass
class Reading:
    """What all the shells of one launch file share."""

    trusts_unset: bool = True  # in tests, a variable that is not set here is empty
    unset_in_tests: dict[str, None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    steps: int = 0

    def spend(self, characters: int = 0) -> None:
        self.steps += 1 + characters // 64
        if characters > MAX_CHARACTERS:
            raise UsageError(
                f"the command is over {MAX_CHARACTERS} characters, with its variables filled in"
            )
        if self.steps > MAX_STEPS:
            raise UsageError(f"the command takes over {MAX_STEPS} steps to read")


def absolute(folder: str, path: str) -> str:
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))


def source(node: Node) -> str:
    return (node.text or b"").decode()


class Expander:
    def __init__(self, variables: Variables, reading: Reading) -> None:
        self.variables, self.reading = variables, reading

    def output_of(self, substitution: Node) -> str:
        raise NotImplementedError

    def words(self, nodes: Iterable[Node]) -> list[str]:
        text = f"{_SPLIT} ".join(self._expand(node, False) for node in nodes)
        self.reading.spend(len(text))
        return [word.replace(_KEEP, "") for word in re.split(f"(?s){_SPLIT}.", text) if word]

    def text(self, node: Node) -> str:
        """As in an assignment, where nothing is split."""
        return _plain(self._expand(node, node.type == "heredoc_body"))

    def tested(self, text: str) -> str | None:
        """`text` as a test sees it, or None if that is not known."""
        value = unset_as_empty(text) if self.reading.trusts_unset else text
        if not is_known(value):
            return None
        self.reading.unset_in_tests |= dict.fromkeys(sources(text))
        return value

    def number(self, node: Node) -> int | None:
        """The value of an arithmetic expression."""
        operands = [
            self.number(child) for child in node.named_children if "expression" in node.type
        ]
        symbols = "".join(child.type for child in node.children if not child.is_named)
        match node.type, operands:
            case "parenthesized_expression", [value]:
                return value
            case "ternary_expression", [int(holds), then, otherwise]:
                return then if holds else otherwise
            case "binary_expression", [int(a), int(b)] if symbols in ARITHMETIC:
                is_defined = (b or symbols not in "/%") and abs(a) + abs(b) < 1 << 53
                return int(ARITHMETIC[symbols](a, b)) if is_defined else None
            case _, []:
                return self._integer(self.text(node))
        if symbols not in ARITHMETIC:  # it may assign, as += and ++ do
            self.variables[source(node.named_children[0])] = (unknown(source(node)),)
        return None

    def _integer(self, text: str) -> int | None:
        text = "".join(self.variables.get(text, text)).strip()
        return int(text) if re.fullmatch(r"-?(0|[1-9][0-9]{0,17})", text) else None

    def _expand(self, node: Node, is_quoted: bool) -> str:
        text = source(node)
        match node.type:
            case "raw_string" if not is_quoted:
                return _KEEP + text[1:-1]
            case "string":  # an empty array gives no word, even in quotes
                inside = self._spliced(node, text.index('"') + 1, -1, True)
                return inside if "@" in text else _KEEP + inside
            case "concatenation" | "command_name" | "heredoc_body":
                return self._spliced(node, 0, None, is_quoted)
            case "simple_expansion" | "expansion":
                value = self._parameter(node, is_quoted)
            case "arithmetic_expansion":
                numbers = [self.number(child) for child in node.named_children] or [None]
                value = unknown(text) if numbers[-1] is None else str(numbers[-1])
            case "command_substitution":
                value = _splittable(self.output_of(node), is_quoted)
            case "ansi_c_string" | "brace_expression" | "process_substitution":
                value = unknown(text)
            case _:
                return _literal(text, is_quoted)
        self.reading.spend(len(value))
        return text[: len(text) - len(text.lstrip())] + value  # a node may start with a space

    def _spliced(self, node: Node, start: int, end: int | None, is_quoted: bool) -> str:
        """Those bytes of the node, with each child expanded in its place."""
        data, pieces = node.text or b"", list[str]()
        for child in node.named_children:
            if (offset := child.start_byte - node.start_byte) >= start:
                pieces += _literal(data[start:offset].decode(), is_quoted)
                pieces += [self._expand(child, is_quoted)]
                start = child.end_byte - node.start_byte
        return "".join(pieces) + _literal(data[start:end].decode(), is_quoted)

    def _parameter(self, node: Node, is_quoted: bool) -> str:
        text = source(node)
        if not (form := _PARAMETER.search(text)):
            return text
        name, symbol = form["name"], form["operator"]
        items = self._items(name, form["index"])
        if form["prefix"]:
            is_count = form["prefix"] == "#" and form["index"] in ("@", "*")
            return (
                str(len(items or ()))
                if is_count and is_known("".join(items or ()))
                else unknown(text)
            )
        if is_quoted and "@" in (name, form["index"]):
            value = f"{_SPLIT} ".join(_KEEP + item for item in items or ())
        else:
            value = _splittable(" ".join(items or ()), is_quoted)
        if symbol in ("", "?", ":?"):
            return unset(f"${name}") if items is None else value

        operand = self._spliced(node, len(text[: form.end()].encode()), -1, is_quoted)
        if symbol.lstrip(":") not in ("-", "=", "+"):
            edited = _edited(_plain(value), symbol, _plain(operand)) if items else None
            return unknown(text) if edited is None else _splittable(edited, is_quoted)
        is_set = items is not None and (":" not in symbol or bool(_plain(unset_as_empty(value))))
        if symbol.endswith("+"):
            if is_set and not is_known(value):
                return either((operand,), (), unknown(text))[0]
            return operand if is_set else ""
        if symbol.endswith("=") and not is_set:
            self.variables[name] = (_plain(operand),)
        return value if is_set else operand

    def _items(self, name: str, index: str | None) -> tuple[str, ...] | None:
        """None for what is not set."""
        arguments = self.variables.get("@", ())
        if name in ("@", "*"):
            return arguments or None
        if name == "#" and (arguments or self.reading.trusts_unset):
            return (str(len(arguments)),)
        if name in ("#", "?", "$", "!", "-", "0"):
            return (unknown(f"${name}"),)
        if name.isdecimal():
            return arguments[int(name[:9]) - 1 :][:1] or None
        items = self.variables.get(name)
        if items is None or index in ("@", "*"):
            return items
        position = self._integer((index or "0").strip("${}"))
        if position is None or (index and not is_known("".join(items))):
            return (unknown(f"${name}[{index}]"),)
        return items[position:][:1] or None


def _edited(value: str, symbol: str, operand: str) -> str | None:
    """`${name#prefix}` and its kin."""
    if not is_known(value + operand) or len(value) > 1024:
        return None
    if symbol in (",,", "^^"):
        return value.lower() if symbol == ",," else value.upper()
    if symbol[0] not in "#%":
        return None
    ends = range(len(value) + 1)
    cuts = [(value[:n], value[n:]) if "#" in symbol else (value[n:], value[:n]) for n in ends]
    kept = [rest for cut, rest in cuts if fnmatchcase(cut, operand)]
    return (min if len(symbol) == 2 else max)(kept, key=len, default=value)


def _literal(text: str, is_quoted: bool) -> str:
    text = text.replace("\\\n", "")
    if is_quoted:
        return re.sub(r'\\(["\\$`])', r"\1", text)
    return re.sub(r"\\(.)|(\s)", lambda found: found[1] or _SPLIT + found[2], text)


def _splittable(text: str, is_quoted: bool) -> str:
    return text if is_quoted else re.sub(r"(?=\s)", _SPLIT, text)


def _plain(text: str) -> str:
    return text.replace(_SPLIT, "").replace(_KEEP, "")

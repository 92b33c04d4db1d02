"""Follows a shell script from the values that are known. It runs nothing.

Where a condition is not known, every branch is followed, and the variables in which they differ
are marked. A script is taken to succeed, so `exit 1` does not end it.
"""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial, reduce

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from fiar.errors import UsageError
from fiar.tools.plan.shell_words import (
    ARITHMETIC,
    NO_ARGUMENTS,
    Expander,
    Reading,
    Variables,
    absolute,
    source,
)
from fiar.tools.plan.unknowns import WAY_OUT, either, is_known, shown, unknown

Truth = bool | None  # None: not known
_PARSER = Parser(Language(tree_sitter_bash.language()))
_MAX_PARSE_S = 2
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_SUCCEEDS = re.compile(r"true|mkdir|rm|cp|ln|chmod|sleep|ulimit|pip3?|uv|apt(-get)?|conda|ray|hf")
_CHOOSES_PYTHON = re.compile(r"activate|conda|bashrc|profile")
_SETS_VARIABLES = ("read", "readarray", "mapfile", "let", "getopts")


class UnreadableScript(UsageError):
    pass


def parse(text: str, notes: list[str]) -> Node:
    """A line that starts with a flag continues the one before, as in a recipe on a web page."""
    data = bytearray(text.encode(errors="replace") + b"\n")
    end, nodes = 0, [_parse(bytes(data))]
    while nodes:
        node = nodes.pop()
        if node.type == "command" and source(node).startswith("-"):
            data[end : node.start_byte] = b" " * (node.start_byte - end)
            notes.append(
                "A line that starts with a flag was read as part of the command before it. A shell "
                "would drop it: end each line with a backslash, and put no comment between them."
            )
        elif not node.children and node.type != "comment":
            end = node.end_byte
        nodes += reversed(node.children)
    return _parse(bytes(data))


def _parse(data: bytes) -> Node:
    """With a deadline, since the parser takes quadratic time to recover from some errors."""
    deadline_s = time.process_time() + _MAX_PARSE_S

    def read(start: int, _: object) -> bytes:
        return data[start : start + 256] if time.process_time() < deadline_s else b""

    tree = _PARSER.parse(read)
    if time.process_time() >= deadline_s:
        raise UsageError(f"the command takes over {_MAX_PARSE_S} s to read as shell")
    return _PARSER.parse(data, tree).root_node  # whose nodes take their text from `data`


class Shell(Expander):
    """A subclass sees each program that would start. A file that the script writes is kept among
    the variables, under its absolute path."""

    def __init__(self, variables: Variables, reading: Reading) -> None:
        super().__init__(variables, reading)
        self._functions: dict[str, Node] = {}
        self._locals: list[str] = []
        self._jumps: dict[str, list[Variables]] = {}  # the variables at each return or break
        self._is_running, self._output = True, ""

    def start(self, words: list[str], stdin: str) -> None:
        raise NotImplementedError

    def script_at(self, path: str) -> str | None:
        raise NotImplementedError

    def output_of(self, substitution: Node) -> str:
        outer, self._output = self._output, ""
        self._in_subshell(substitution.named_children)
        output, self._output = self._output.rstrip("\n"), outer
        return output if output and is_known(output) else unknown(source(substitution))

    def run(self, nodes: Iterable[Node]) -> Truth:
        """The last statement's success."""
        status: Truth = True
        for node in nodes:
            if self._is_running and node.is_named and node.type != "comment":
                self.reading.spend(len(self.variables))
                status = self._statement(node)
        return status

    def _statement(self, node: Node) -> Truth:
        children, field = node.named_children, node.children_by_field_name
        _require_readable(node)
        match node.type:
            case "command":
                return self._command(node)
            case "redirected_statement":
                return self.run(field("body"))
            case "variable_assignment":
                self._assign(node)
            case "declaration_command":
                self._declare(node)
            case "unset_command":
                for name in self.words(children):
                    self.variables.pop(name, None)
            case "function_definition":
                self._functions[source(children[0])] = field("body")[0]
            case "test_command" | "compound_statement" if node.children[0].type == "((":
                numbers = [self.number(child) for child in children] or [None]
                return None if numbers[-1] is None else bool(numbers[-1])
            case "test_command":
                return self._test(list(self._test_words(children)), node.children[0].type == "[[")
            case "negated_command":
                return _negated(self.run(children))
            case "list":
                first = self.run(children[:1])
                goes_on = first if node.children[1].type == "&&" else _negated(first)
                last = self._branch(node, [(goes_on, children[1:])])
                return last if goes_on else first if goes_on is False else None
            case "if_statement":
                return self._branch(node, self._if_arms(node))
            case "case_statement":
                return self._branch(node, self._case_arms(node))
            case "for_statement" | "while_statement" | "c_style_for_statement":
                with self._up_to("break", node):
                    self._loop(node)
            case "pipeline" | "subshell":
                for part in zip(children) if node.type == "pipeline" else [children]:
                    self._in_subshell(part)
                self._output += unknown(source(node))
                return None
            case _:
                return self.run(children)
        return True

    def _declare(self, node: Node) -> None:
        children = node.named_children
        names = [re.split(r"\W", source(child))[0] for child in children]
        if node.children[0].type == "local":
            self._locals += names
        self.run(child for child in children if child.type == "variable_assignment")
        for word in self.words(c for c in children if not c.type.startswith("variable")):
            name, equals, value = word.partition("=")
            self.variables |= {name: (value,)} if equals else {}
            self._leave_out(name, not is_known(name))
            if re.fullmatch(r"-\w*n\w*", word):  # a reference: either name can change the other
                targets = [value for name in names for value in self.variables.get(name, ())]
                self.variables |= dict.fromkeys(
                    filter(None, names + targets), (unknown(source(node)),)
                )

    def _assign(self, node: Node) -> None:
        name, value = source(node.children[0]), node.child_by_field_name("value")
        earlier = self.variables.get(name, ()) if node.children[1].type == "+=" else ()
        if "[" in name:
            self.variables[name.partition("[")[0]] = (unknown(source(node)),)
        elif value and value.type == "array":
            items = self.words(child for child in value.named_children if child.type != "comment")
            self.variables[name] = (*earlier, *_given(items))
        else:
            text = "".join(earlier[:1]) + (self.text(value) if value else "")
            self.variables[name] = (text, *earlier[1:])

    def _command(self, node: Node) -> Truth:
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        stdin, target = "", None
        for redirect in _redirects(node):
            destinations = redirect.children_by_field_name("destination")
            parts += destinations[1:]  # the grammar puts the arguments after a redirection here
            if redirect.children[0].type in (">", ">>") and destinations:
                target = self.path_of(self.text(destinations[0])), redirect.children[0].type
            for body in (child for child in redirect.children if child.type == "heredoc_body"):
                is_quoted = re.match(r"<<-?\s*['\"\\]", source(redirect))
                stdin = source(body) if is_quoted else self.text(body)
        words = self.words(parts)
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        outer = self._output
        with self._restoring([source(child.children[0]) for child in assignments]):
            self.run(assignments)
            status = self._call(node, words, stdin) if words else True
        if target:
            earlier = self.variables.get(target[0], ()) if target[1] == ">>" else ()
            self.variables[target[0]] = ("".join(earlier) + self._output[len(outer) :],)
            self._output = outer
        return status

    def _call(self, node: Node, words: list[str], stdin: str) -> Truth:
        name, *rest = words
        match words:
            case _ if name in self._functions:
                outer, self._locals = self._locals, ["@"]
                with self._restoring(self._locals), self._up_to("return", node):
                    self.variables["@"] = _given(rest)
                    self.run([self._functions[name]])
                self._locals = outer
                return None
            case ["return" | "break" | "continue", *_] | ["exit"] | ["exit", "0"]:
                self._jumps.get(name, []).append(dict(self.variables))
                self._is_running = False
            case ["eval", *_]:
                return self.run([parse(" ".join(rest), self.reading.notes)])
            case ["source" | ".", path, *_]:
                if (script := self.script_at(path)) is not None:
                    with self._up_to("return", node):
                        self.run([parse(script, self.reading.notes)])
                self._leave_out(path, script is None and not _CHOOSES_PYTHON.search(path))
            case ["cd", folder, *_]:
                self.variables["PWD"] = (self.path_of(folder),)
            case ["set", "--", *arguments]:
                self.variables["@"] = _given(arguments)
            case ["shift"] | ["shift", "1" | "2" | "3" | "4"]:
                self.variables["@"] = self.variables.get("@", ())[int(rest[0]) if rest else 1 :]
            case ["test", *_]:
                return self._test(rest, False)
            case ["getopts", _, _] if not self.variables.get("@"):
                return False
            case ["false" | ":" | "set", *_]:
                return name != "false"
            case ["echo", *_] if not "".join(rest).startswith(("-n", "-e")):
                self._output += " ".join(rest) + "\n"
            case ["cat"] | ["pwd"]:
                self._output += stdin or self.path_of(".")
            case _:
                if name in _SETS_VARIABLES or words[:2] == ["printf", "-v"]:
                    names = re.findall(r"(?<![\w-])[A-Za-z_]\w*", " ".join(rest))
                    self.variables |= dict.fromkeys(names, (unknown(source(node)),))
                self.start(words, stdin)
                self._output += unknown(name)
                self._is_running = name != "exec" or not rest
                return True if _SUCCEEDS.fullmatch(name) else None
        return True

    def _leave_out(self, origin: str, is_missing: bool) -> None:
        if is_missing:
            self.reading.notes.append(f"The variables that {shown(origin)} sets are left out.")

    def path_of(self, path: str) -> str:
        return absolute("".join(self.variables.get("PWD", ())), path)

    def _if_arms(self, node: Node) -> Iterator[tuple[Truth, Sequence[Node]]]:
        clauses = [child for child in node.children if child.type.endswith("_clause")]
        for clause in node, *clauses:
            parts = [child for child in clause.children if not child.type.endswith("_clause")]
            then = next((index for index, part in enumerate(parts) if part.type == "then"), 0)
            yield self.run(parts[:then]), parts[then:]

    def _case_arms(self, node: Node) -> Iterator[tuple[Truth, Sequence[Node]]]:
        value = self.text(node.named_children[0])
        for item in (child for child in node.children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            matches = [self._test([value, "=", self.text(pattern)], True) for pattern in patterns]
            body = [child for child in item.children if child not in patterns]
            if item.child_by_field_name("fallthrough"):  # `;&` and `;;&` go on to later arms
                self._branch(node, [(None, body)])
                value = unknown(source(item))
            else:
                yield source(item).startswith("*)") or _any(matches), body

    def _loop(self, node: Node) -> None:
        field = node.children_by_field_name
        if node.type == "for_statement":
            values = (
                _given(self.words(field("value"))) if field("value") else self.variables.get("@")
            )
            for value in values or ():
                self.variables[source(field("variable")[0])] = (value,)
                with self._up_to("continue", node):
                    self._branch(node, [(is_known(value) or None, field("body"))])
            return
        holds = self.run(field("condition")) if node.type == "while_statement" else None
        if holds is not (node.children[0].type == "until"):  # how often it runs is left open
            with self._up_to("continue", node):
                self._branch(node, [(None, field("body"))])

    def _branch(self, node: Node, arms: Iterable[tuple[Truth, Sequence[Node]]]) -> Truth:
        """Follows the first arm that holds, and each before it that may."""
        ends, status = [], None
        for holds, body in arms:
            if holds:
                status = self.run(body)
                break
            if holds is None and self._is_running:
                before = dict(self.variables)
                self.run(body)
                ends += [self.variables] if self._is_running else []
                self.variables, self._is_running = before, True
                self._output += unknown(source(node))
        self._join(ends, node)
        return status

    def _join(self, ends: list[Variables], node: Node) -> None:
        """Goes on from here or from any of `ends`."""
        if ends:
            ends += [self.variables] if self._is_running else []
            line = source(node).partition("\n")[0][:80]
            merge = partial(either, mark=unknown(f"the outcome of `{line}`"))
            names = {name for end in ends for name in end}
            self.variables = {n: reduce(merge, (end.get(n, ()) for end in ends)) for n in names}
            self._is_running = True

    @contextmanager
    def _up_to(self, jump: str, node: Node) -> Iterator[None]:
        outer, self._jumps[jump] = self._jumps.get(jump, []), []
        yield
        ends, self._jumps[jump] = self._jumps[jump], outer
        self._join(ends, node)

    @contextmanager
    def _restoring(self, names: list[str]) -> Iterator[None]:
        before = dict(self.variables)
        yield
        for name in names:
            self.variables.pop(name, None)
        self.variables |= {name: before[name] for name in names if name in before}

    def _in_subshell(self, nodes: Sequence[Node]) -> None:
        before = dict(self.variables), self._is_running, self._jumps
        self._jumps = {}
        self.run(nodes)
        self.variables, self._is_running, self._jumps = before

    def _test_words(self, nodes: Iterable[Node]) -> Iterator[str]:
        """Flat, since the grammar gives `-a` and `-o` the wrong precedence."""
        for node in nodes:
            is_nested = node.type.endswith("_expression")
            yield from self._test_words(node.children) if is_nested else [self.text(node)]

    def _test(self, words: list[str], has_patterns: bool) -> Truth:
        if "(" in words:
            return None
        for joiners in ("||", "-o"), ("&&", "-a"):
            if at := next((index for index, word in enumerate(words) if word in joiners), 0):
                sides = [self._test(side, has_patterns) for side in (words[:at], words[at + 1 :])]
                return _any(sides) if "||" in joiners else _negated(_any(map(_negated, sides)))
        if words[:1] == ["!"]:
            return _negated(self._test(words[1:], has_patterns))
        match [self.tested(word) for word in words]:
            case [str(value)] | ["-n", str(value)]:
                return bool(value)
            case ["-z", str(value)]:
                return not value
            case [str(a), "=" | "==" | "!=" as symbol, str(b)] if "(" not in b:
                return (fnmatchcase(a, b) if has_patterns else a == b) != (symbol == "!=")
            case [str(a), str(symbol), str(b)] if symbol in _COMPARISONS:
                if all(re.fullmatch(r"-?[0-9]{1,18}", side) for side in (a, b)):
                    return bool(ARITHMETIC[_COMPARISONS[symbol]](int(a), int(b)))
        return None


def _redirects(node: Node) -> Iterator[Node]:
    """The grammar hangs those of a list's last command on the whole list."""
    while node.parent and node.parent.type in ("list", "pipeline") and not node.next_sibling:
        node = node.parent
    if node.parent and node.parent.type == "redirected_statement":
        for redirect in node.parent.children_by_field_name("redirect"):
            yield from (redirect, *redirect.children_by_field_name("redirect"))


def _require_readable(node: Node) -> None:
    after = node.next_sibling
    rest_of_line = [after] if after and after.start_point[0] == node.end_point[0] else []
    for part in [node, *rest_of_line, *(node.children if node.type == "command" else ())]:
        if part.is_error or part.is_missing:
            raise UnreadableScript(
                f"cannot read line {part.start_point[0] + 1} as shell: a quote or a block may not "
                f"be closed at {shown(source(part))!r:.40}",
                remedy=WAY_OUT,
            )


def _given(words: Iterable[str]) -> tuple[str, ...]:
    return tuple(word for word in words if word != NO_ARGUMENTS)


def _negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def _any(truths: Iterable[Truth]) -> Truth:
    found = set(truths)
    return True in found or (None if None in found else False)

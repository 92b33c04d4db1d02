"""Reads the flags that bear on the all-reduce from a server's arguments and its --config file."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from fiar.capacity import dtype_name
from fiar.errors import UsageError
from fiar.serving.config_files import MAX_DEPTH, merged, parse_object
from fiar.serving.hidden_sizes import read_count
from fiar.tools.plan import unknowns
from fiar.tools.plan.manifests import as_flags, load_yaml
from fiar.tools.plan.server_command import ServerCommand

Reader = Callable[[str, str], Any]  # of a value, and the name by which errors call it
# A flag's spellings, with spaces between them. The first gives its key and may be abbreviated.
Flags = Mapping[str, Reader]

_FLAG = re.compile(r"--?[A-Za-z]")
_TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_TRUTH |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
_OPPOSITES = {"no": "--", "disable": "--enable-", "enable": "--disable-"}
_LOOKS_LIKE_A_SWITCH = re.compile(r"--(no|enable|disable|use|skip|trust|async)-")
_HOLDS_FLAGS = re.compile(r"(?i)\$@|args|flags|opts|options")


def read_text(text: str, name: str) -> str:
    return text


def read_truth(text: str, name: str) -> bool:
    if (truth := _TRUTH.get(text.strip().lower())) is None:
        raise UsageError(f"{name} must be 1 or 0, not {text!r:.60}")
    return truth


def read_limit(text: str, name: str) -> int | None:
    return None if text.lower() in ("auto", "-1", "none") else read_count(text, name)


def read_counts(text: str, name: str) -> list[int]:
    return [read_count(word, name) for word in text.split()]


def read_dtype_flag(text: str, name: str) -> str | None:
    return None if text.lower() == "auto" else dtype_name(text)


def read_object(text: str, name: str) -> dict[str, Any]:
    if text.isdecimal():  # older recipes give vLLM's compilation mode alone
        return {"mode": text}
    return {} if text.strip() in ("", "None") else parse_object(text, name)


def one_of(*choices: str) -> Reader:
    def read(text: str, name: str) -> str:
        if text.strip().lower() not in choices:
            raise UsageError(f"{name} must be one of {', '.join(choices)}, not {text!r:.60}")
        return text.strip().lower()

    return read


@dataclass(frozen=True)
class Arguments:
    flags: SimpleNamespace  # an attribute for each flag's key, None unless it was given
    overridden: set[str]  # the keys that were given before --
    ignored: list[str]  # names alone, since a value may be a secret
    gaps: list[str]  # what may change any verdict
    notes: list[str]


@dataclass(frozen=True)
class _Given:
    key: str
    name: str  # as it was spelled, with any dotted keys
    text: str
    read: Reader

    def value(self) -> Any:
        flag, *path = unknowns.without_marks(self.name).split(".")
        unknowns.require_known(flag, self.name + self.text)
        if not path:
            return self.read(self.text, flag)
        if self.read is not read_object or len(path) > MAX_DEPTH:
            raise UsageError(f"{flag} has no key {'.'.join(path)!r:.60}")
        value = self.text.split(",") if path[-1].endswith("+") else _scalar(self.text)
        for key in reversed(path):
            value = {key: value}
        return read_object(json.dumps(value), flag)  # which holds it to the limits of any JSON


@dataclass
class _Scanned:
    given: list[_Given] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    # Each other word, and the ignored flag before it, whose value it may be.
    loose: list[tuple[str, str]] = field(default_factory=list)


def read_arguments(
    command: ServerCommand, flags: Flags, overrides: Sequence[str] = ()
) -> Arguments:
    """`overrides` are typed for fiar itself: they win, add to JSON, and must all be known."""
    own, typed, filed = scan(overrides, flags), scan(command.arguments, flags), _Scanned()
    if strays := [*own.ignored, *(word for word, _ in own.loose[1:])]:
        raise UsageError(
            f"{strays[0]!r:.60} is no option of fiar plan for {command.engine}",
            remedy="Put a whole command after --",
        )
    if files := [given for given in typed.given + own.given if given.key == "config"]:
        path = files[-1].value()
        match load_yaml(command.read(path), path):
            case [dict(settings)]:
                filed = scan(as_flags(settings), flags)
            case _:
                raise UsageError(f"{path} must hold lines such as `tensor-parallel-size: 8`")
    if positional := _positional_model(command, typed, filed):
        typed.given.append(_Given("model", "MODEL", positional, read_text))
    own.given += [_Given("model", "MODEL", word, read_text) for word, _ in own.loose]

    overridden = {given.key for given in own.given}
    replaced = {given.key for given in own.given if given.read is not read_object}
    values, notes = _combined(
        given for given in filed.given + typed.given if given.key not in replaced
    )
    for given in own.given:
        values = merged(values, {given.key + "+" * (given.read is read_counts): given.value()})

    gaps = []
    for word, flag in typed.loose + filed.loose:
        name = unknowns.shown(word)
        may_be_flags = word != positional and (_stands_alone(flag) or _HOLDS_FLAGS.search(name))
        if word and may_be_flags and not unknowns.without_marks(word):
            if unknowns.unset_as_empty(word) or "tensor_parallel_size" not in values:
                unknowns.require_known("the list of flags", word)
            gaps.append(f"{name} is not set, and may hold more flags")
    namespace = SimpleNamespace(**{_key(names): values.get(_key(names)) for names in flags})
    return Arguments(
        namespace, overridden, [*dict.fromkeys(typed.ignored + filed.ignored)], gaps, notes
    )


def scan(words: Iterable[str], flags: Flags) -> _Scanned:
    """Takes underscores for dashes, abbreviations, `--a=1`, `-a1` and `--a.b.c 1`."""
    scanned, rest, previous = _Scanned(), list(words)[::-1], ""
    while rest:
        word = rest.pop()
        if not _FLAG.match(word):
            scanned.loose.append((word, previous))
            previous = ""
            continue
        if re.match(r"[^=\s]+\s+\S", word):  # a list's item such as "-tp 8", for a shell to split
            rest += word.split()[::-1]
            continue
        word = re.sub(r"^(-[A-Za-z]+)(\d+)$", r"\1=\2", re.sub(r"^-O(?=\.)", "-cc", word))
        spelled, equals, text = word.partition("=")
        name = unknowns.without_marks(spelled).partition(".")[0].replace("_", "-")
        names, is_negated = _find(name, flags)
        previous = "" if names or equals else name
        if not names:
            scanned.ignored.append(name)
            continue
        if flags[names] is read_truth:
            if not equals:
                text = rest.pop() if rest and rest[-1].lower() in ("true", "false") else "true"
            text = str(read_truth(unknowns.require_known(name, text), name) != is_negated)
        elif not equals:
            if not rest or _FLAG.match(rest[-1]):
                raise UsageError(f"{name} needs a value")
            text = rest.pop()
        while flags[names] is read_counts and rest and re.fullmatch(r"\d+[kK]?", rest[-1]):
            text += f" {rest.pop()}"
        scanned.given.append(_Given(_key(names), spelled, text, flags[names]))
    return scanned


def _key(names: str) -> str:
    return names.split()[0].removeprefix("--").replace("-", "_")


def _find(name: str, flags: Flags) -> tuple[str, bool]:
    """The flag that `name` means, and whether it is negated."""
    opposite = re.sub(r"^--(no|disable|enable)-", lambda found: _OPPOSITES[found[1]], name)
    for names, read in flags.items():
        if {name, f"-{name}"} & set(names.split()):
            return names, False
        if read is read_truth and opposite in names.split():
            return names, True
    longer = [names for names in flags if names.startswith(name)]
    if len(longer) > 1:
        raise UsageError(f"{name} could be any of {', '.join(n.split()[0] for n in longer)}")
    return "".join(longer), False


def _positional_model(command: ServerCommand, typed: _Scanned, filed: _Scanned) -> str | None:
    """Among flags that the plan does not know, a model can look like a flag's value."""
    if command.arguments and not command.arguments[0].startswith("-"):
        return command.arguments[0]
    if any(given.key == "model" for given in typed.given):
        return None
    is_needed = not any(given.key == "model" for given in filed.given)

    def evidence(word: str, flag: str) -> tuple[bool, ...]:
        is_path = "/" in word or os.path.exists(word)
        has_config = os.path.exists(os.path.join(word, "config.json"))
        weaker = (has_config, is_path, not flag) if is_needed else ()
        return _stands_alone(flag) and is_path, *weaker

    best = max(reversed(typed.loose), key=lambda loose: evidence(*loose), default=None)
    return best[0] if best and any(evidence(*best)) else None


def _stands_alone(previous_flag: str) -> bool:
    return not previous_flag or bool(_LOOKS_LIKE_A_SWITCH.match(previous_flag))


def _combined(flags: Iterable[_Given]) -> tuple[dict[str, Any], list[str]]:
    """As in vLLM, the last of each flag wins whole. Dotted flags of one spelling make one."""
    plain, dotted = [], dict[tuple[str, str], dict[str, Any]]()
    for given in flags:
        if "." in given.name:
            spelling = given.key, given.name.partition(".")[0].replace("_", "-")
            dotted[spelling] = merged(dotted.get(spelling, {}), given.value())
        else:
            plain.append((given.key, given.value()))
    pairs = plain + [(key, value) for (key, _), value in dotted.items()]
    values = dict(pairs)
    lost = {key for key, value in pairs if isinstance(value, dict) and value != values[key]}
    return values, [
        f"--{key.replace('_', '-')} is given more than once. Only the last counts, and dotted "
        "flags come last."
        for key in sorted(lost)
    ]


def _scalar(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(UsageError):
        return read_count(text, "")
    return text

"""Picks the flags that matter out of a server's arguments, knowing nothing of the others."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from fiar.deployment.widths import MAX_WIDTH
from fiar.errors import UsageError

_FLAG = re.compile(r"--?[A-Za-z]")
_NUMBER = re.compile(r"(\d{1,3}(?:[,_]\d{3}){1,3}|\d{1,12})|(\d{1,9}(?:\.\d{1,6})?)([kKmM])", re.A)
_MULTIPLIERS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_TRUTH = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_TRUTH |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
_LOOKS_LIKE_A_SWITCH = re.compile(r"--(no|enable|disable|use|skip|trust|async)-")
_HOLDS_FLAGS = re.compile(r"(?i)\$.{0,80}?([@*]|args|flags|opts|options)")
_UNEXPANDED = re.compile(r"\$[\w{(@*]|`|<\w")


def read_count(text: str) -> int:
    """As in vLLM, 8k is 8000 and 8K is 8192."""
    number = 0
    if match := _NUMBER.fullmatch(text.strip()):
        digits = re.sub("[,_]", "", match[1] or match[2])
        number = int(Fraction(digits) * _MULTIPLIERS.get(match[3], 1))
    if not 1 <= number <= MAX_WIDTH:
        raise UsageError(f"expected a number from 1 to {MAX_WIDTH}, not {text!r:.60}")
    return number


def read_truth(text: str) -> bool:
    if (truth := _TRUTH.get(text.strip().lower())) is None:
        raise UsageError(f"expected 1 or 0, not {text!r:.60}")
    return truth


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.strip().lower() not in choices:
            raise UsageError(f"expected one of {', '.join(choices)}, not {text!r:.60}")
        return text.strip().lower()

    return read


def read_value(name: str, text: str, read: Callable[[str], Any]) -> Any:
    """`read(text)`, with errors that name the flag or variable."""
    try:
        return read(text)
    except UsageError as error:
        raise UsageError(f"{name}: {error.args[0]}", remedy=variable_remedy(text)) from None


def variable_remedy(text: str) -> str | None:
    if not _UNEXPANDED.search(text):
        return None
    return "Export the variable or write its value in: fiar runs no part of the command"


@dataclass(frozen=True)
class ServerFlag:
    """The first name may be abbreviated. With `read_truth` it is a switch, and has a --no- form."""

    names: tuple[str, ...]
    read: Callable[[str], Any]
    help: str
    takes_several: bool = False  # numbers
    opposite: str | None = None
    lookalike: str = ""  # another flag, to which older releases give the abbreviations of both

    @property
    def key(self) -> str:
        return self.names[0].removeprefix("--").replace("-", "_")

    @property
    def negations(self) -> tuple[str, ...]:
        if self.read is not read_truth:
            return ()
        return f"--no-{self.names[0][2:]}", *filter(None, [self.opposite])


@dataclass(frozen=True)
class GivenFlag:
    flag: ServerFlag
    name: str  # as it was spelled
    path: tuple[str, ...]  # the keys of a dotted flag
    texts: tuple[str, ...]

    @property
    def is_unexpanded(self) -> bool:
        return any(map(_UNEXPANDED.match, self.texts))

    def value(self) -> Any:
        values = [read_value(self.name, text, self.flag.read) for text in self.texts]
        return values if self.flag.takes_several else values[0]


@dataclass
class ScannedArguments:
    given: list[GivenFlag] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # names alone: a value may be a secret
    # Each other word, with the ignored flag just before it, whose value it may be.
    loose: list[tuple[str, str | None]] = field(default_factory=list)

    def likeliest_model(self, *, is_needed: bool) -> str | None:
        """The loose word that is the model. Unless one `is_needed`, it must be no flag's value."""

        def evidence(word: str, flag: str | None) -> tuple[bool, ...]:
            is_path = "/" in word or os.path.exists(word)
            has_config = os.path.exists(os.path.join(word, "config.json"))
            weaker = (has_config, is_path, flag is None) if is_needed else ()
            return _stands_alone(flag) and is_path, *weaker

        best = max(reversed(self.loose), key=lambda each: evidence(*each), default=None)
        return best[0] if best and any(evidence(*best)) else None

    def unexpanded(self, model: str | None) -> list[str]:
        """Variables that are not set, and stand where more flags could."""
        return [
            word
            for word, flag in self.loose
            if _HOLDS_FLAGS.match(word)
            or (word != model and _UNEXPANDED.match(word) and _stands_alone(flag))
        ]


def _stands_alone(previous_flag: str | None) -> bool:
    return previous_flag is None or bool(_LOOKS_LIKE_A_SWITCH.match(previous_flag))


def scan_arguments(words: Iterable[str], flags: Sequence[ServerFlag]) -> ScannedArguments:
    """Takes underscores for dashes, abbreviations, `--a=1`, `-a1` and `--a.b.c 1`."""
    scanned, rest = ScannedArguments(), list(words)[::-1]
    previous = None
    while rest:
        word = rest.pop()
        if not _FLAG.match(word):
            scanned.loose.append((word, previous))
            previous = None
            continue
        spelled, equals, text = re.sub(r"^(-[A-Za-z]+)(\d+)$", r"\1=\2", word).partition("=")
        name, *path = spelled.split(".")
        flag, is_negated = _find_flag(name.replace("_", "-"), flags)
        previous = None if flag or equals else name.replace("_", "-")
        if flag is None:
            scanned.ignored.append(name.split()[0])
            continue
        if flag.read is read_truth:
            if not equals:
                text = rest.pop() if rest and rest[-1].lower() in ("true", "false") else "true"
            text = str(read_value(name, text, read_truth) != is_negated)
        elif not equals:
            if not rest or _FLAG.match(rest[-1]):
                raise UsageError(f"{spelled} needs a value")
            text = rest.pop()
        texts = [text]
        while flag.takes_several and rest and _NUMBER.fullmatch(rest[-1]):
            texts.append(rest.pop())
        scanned.given.append(GivenFlag(flag, name, tuple(path), tuple(texts)))
    return scanned


def _find_flag(name: str, flags: Sequence[ServerFlag]) -> tuple[ServerFlag | None, bool]:
    """The flag that `name` means, and whether it is negated."""
    for flag in flags:
        if name in flag.names or f"-{name}" in flag.names or name in flag.negations:
            return flag, name in flag.negations
    longer = {
        full: (flag, full in flag.negations)
        for flag in flags
        for full in (flag.names[0], *flag.negations)
        if full.startswith(name) and not flag.lookalike.startswith(name)
    }
    if len(longer) > 1:
        raise UsageError(f"{name} could be any of {', '.join(longer)}")
    return next(iter(longer.values()), (None, False))

"""Values that only running a launch file would tell.

Each is a mark inside a word, so it follows the word through variables, functions and nested shells,
and matters only if it reaches a setting that the plan reads. A mark spells its source in
hexadecimal, which no shell or YAML parser takes for syntax.
"""

import re

from fiar.errors import UsageError

WAY_OUT = (
    "Export the value, or put `fiar plan --` before the server's command in the script, so that "
    "the shell works it out"
)
_MARK = re.compile("([\ue000\ue001])((?:[0-9a-f]{2})*)\ue002")
_MAX_MERGED_CHARACTERS = 1 << 13
_UNKNOWN, _UNSET = "\ue000", "\ue001"


def unknown(source: str) -> str:
    return f"{_UNKNOWN}{' '.join(shown(source).split())[:120].encode().hex()}\ue002"


def unset(source: str) -> str:
    """A variable that is not set here. It is empty in a test, but is no value for a flag."""
    return unknown(source).replace(_UNKNOWN, _UNSET)


def is_known(text: str) -> bool:
    return not _MARK.search(text)


def sources(text: str) -> list[str]:
    return [bytes.fromhex(digits).decode(errors="replace") for _, digits in _MARK.findall(text)]


def shown(text: str) -> str:
    return _MARK.sub(lambda mark: sources(mark[0])[0], text)


def without_marks(text: str) -> str:
    return _MARK.sub("", text)


def unset_as_empty(text: str) -> str:
    return _MARK.sub(lambda mark: mark[0] if mark[1] == _UNKNOWN else "", text)


def require_known(name: str, text: str) -> str:
    if mark := _MARK.search(text):
        state = "is not set" if mark[1] == _UNSET else "cannot be known without running it"
        raise UsageError(f"{name} depends on {shown(mark[0])}, which {state}", remedy=WAY_OUT)
    return text


def either(first: tuple[str, ...], second: tuple[str, ...], mark: str) -> tuple[str, ...]:
    """A variable after a branch that may have run: the shared start, then both ends, marked.

    So a branch that only adds flags of no concern to the plan does no harm.
    """
    if first == second:
        return first
    is_array = max(len(first), len(second)) > 1
    left, right = (items if is_array else "".join(items).split() for items in (first, second))
    pairs = enumerate(zip(left, right, strict=False))
    shared = next((index for index, (a, b) in pairs if a != b), min(len(left), len(right)))
    ends = (
        re.sub(r"(?<=[^\s\ue002])(?!\S)", mark, item) for item in (*left[shared:], *right[shared:])
    )
    is_long = sum(map(len, first + second)) > _MAX_MERGED_CHARACTERS  # branches can double it
    items = (*left[:shared], *([mark] if is_long else ends))
    return items if is_array else (" ".join(items),)

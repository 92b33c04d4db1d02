"""The tables in known_failures.toml and log_patterns.toml, and what one line matches of them.

RE2 tries all patterns in one pass, in time that is linear in the text whatever the text is.
"""

import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any, Literal

import re2

Engine = Literal["vllm", "sglang"]


@dataclass(frozen=True, eq=False)
class KnownFailure:
    """One way to fail. Its `role` says how it stands to the others in a log:

    hardware  explains all else
    cause     is a failure in its own right
    warning   is one unless the server goes on, and explains the symptoms after it
    suspect   is one if it comes first, and otherwise follows from what does
    symptom   follows from any of those, and is the root only without one
    notice    is worth telling only if nothing else is wrong
    step      begins a step of start-up, and tells where a log that shows no error stopped
    hint      is no failure, but may explain a hang
    echo      says that something failed but not what, and is never a cause
    harmless  only has the words of a failure
    """

    name: str
    role: str = "cause"
    kind: str = ""
    confidence: Literal["certain", "likely", "possible"] = "certain"
    says: list[str] = field(default_factory=list)
    says_in: dict[str, list[str]] = field(default_factory=dict)  # patterns that need a place
    message: str = ""  # a capacity error, whose numbers are read however it is wrapped
    outlasts_start: bool = False  # still a cause if it was only a warning and the server came up
    is_vague: bool = False  # another of its kind in the same log explains more
    cause: str = ""
    remedy: str = ""
    vllm: str = ""  # more of the remedy, for that engine's users
    vllm_in: dict[str, str] = field(default_factory=dict)  # more of it, by place
    sglang: str = ""
    switch_off: str = ""  # what switching the failed all-reduce off would be good for
    command: str = ""

    def full_remedy(self, places: Collection[str], engine: Engine | None) -> str:
        """With the settings of `engine` or else of both, for a traceback through `places`."""
        shown = next((place for place in SWITCHES if place in places), None)
        purpose = self.switch_off or (shown and "To do without the all-reduce that failed")
        by_place = next((text for place, text in self.vllm_in.items() if place in places), "")
        sentences = [self.remedy]
        for name, own in ("vLLM", f"{self.vllm} {by_place}".strip()), ("SGLang", self.sglang):
            if engine not in (None, name.lower()):
                continue
            if own:
                sentences.append(f"In {name}, {own}")
            if purpose:
                switch = SWITCHES[shown or "flashinfer"][name.lower()]
                sentences.append(f"{purpose} in {name}, {switch}.")
        return " ".join(sentences)


def squeeze(text: str) -> str:
    """Lower case, with no spaces or decoration: the same however it was wrapped."""
    return re.sub(r"[^a-z0-9:()_.]+", "", text.lower())


def _squeezed_pattern(template: str) -> re.Pattern[str]:
    fields = {
        "n": r"(\d{1,15})(?:\.0)?",  # a fractional size limit makes vLLM's token counts floats
        "digit": r"([1248])",
        "name": r"(\w{1,80}?)",
    }
    parts = re.split(r"\{(\w+)\}", template)
    parts[::2] = [re.escape(squeeze(text)) for text in parts[::2]]
    parts[1::2] = [fields[name] for name in parts[1::2]]
    return re.compile("".join(parts))


def _read_rows(rows: dict[str, dict[str, Any]]) -> list[KnownFailure]:
    known: dict[str, KnownFailure] = {}
    unmatched: dict[str, Any] = {"says": [], "says_in": {}, "message": ""}
    for name, row in rows.items():
        base = known[row.pop("like")] if "like" in row else KnownFailure(name)
        known[name] = replace(base, **{"name": name, **unmatched, **row})
    return list(known.values())


_TABLE, _LOG = (
    tomllib.loads(files(__package__).joinpath(name).read_text(encoding="utf-8"))
    for name in ("known_failures.toml", "log_patterns.toml")
)
KNOWN_FAILURES = _read_rows(_TABLE["failure"])
# Each with the row that stands for it where FlashInfer only warns.
CAPACITY_MESSAGES = [
    (_squeezed_pattern(known.message), known, replace(known, role="notice"))
    for known in KNOWN_FAILURES
    if known.message
]
SWITCHES: dict[str, dict[str, str]] = _TABLE["switches"]
ENGINES: dict[Engine, str] = _LOG["engines"]
SETTINGS: list[str] = _LOG["settings"]
LINGERING_PLACES: dict[str, str] = _LOG["lingering_places"]
PLACES: dict[str, str] = _LOG["places"] | LINGERING_PLACES
RECOVERY: dict[str, str] = _LOG["recovery"]
SYNTAX: dict[str, str] = _LOG["syntax"]

# Each pattern of a failure, with its row and the place that it needs. The first that holds counts.
RULES = [
    (pattern, known, place)
    for known in KNOWN_FAILURES
    for place, patterns in (("", known.says), *known.says_in.items())
    for pattern in patterns
]
_PATTERNS = [
    *(pattern for pattern, _, _ in RULES),
    *(pattern for table in (ENGINES, PLACES, RECOVERY, SYNTAX) for pattern in table.values()),
    *SETTINGS,
]


def _compile_patterns() -> re2.Set:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.case_sensitive = False
    options.max_mem = 32 << 20
    patterns = re2.Set.SearchSet(options)
    for pattern in _PATTERNS:
        patterns.Add(pattern)
    patterns.Compile()
    return patterns


_PATTERN_SET = _compile_patterns()


def matching_patterns(line: str) -> set[str]:
    return {_PATTERNS[index] for index in _PATTERN_SET.Match(line.encode(errors="replace")) or ()}

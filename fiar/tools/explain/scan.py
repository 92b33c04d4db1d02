"""One pass over a log of any size, in bounded memory.

It follows each process's tracebacks, and keeps the first line of each known failure.
"""

import re
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from functools import lru_cache

from fiar.tools.explain import known_failures as table
from fiar.tools.explain.known_failures import Engine, KnownFailure, matching_patterns, squeeze
from fiar.tools.explain.log import NumberedLines, printed_lines
from fiar.tools.explain.prefixes import HEAD_CHARS, Clock, Origin, split_prefix, worker_name

MAX_CAPACITY_ERRORS = 1000
_MAX_PROCESSES = 4096
_MAX_HIDDEN_SIZES = 256
_MAX_QUOTE_CHARS = 400
_REACH_LINES = 200  # of a frame, a place or a wrapped message, with all ranks' lines interleaved
_CHAINED_LINES = 4  # from an exception to the next traceback of its chain
_LEVEL = re.compile(r"\b(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b|(?<=\[)W(?=\d{3,4} | \w+\.c)")
_TIME_OF_DAY = re.compile(r":(?<=[ T]\d\d:)\d\d:\d\d(?:[.,]\d+)?")
_SOURCE_COLUMN = re.compile(r"  [\w.-]{1,80}\.py:\d+ *$")  # of rich's log handler
# Parsing a line is slow, so outside a traceback only those that match one of these are parsed.
_WORTH_PARSING = {
    *(pattern for pattern, known, _ in table.RULES if known.role != "harmless"),
    *(table.SYNTAX[name] for name in ("traceback", "frame", "capacity")),
    *table.LINGERING_PLACES.values(),
    *table.SETTINGS,
    table.RECOVERY["all"],
}


@dataclass(frozen=True)
class Quote:
    line: int
    text: str
    origin: Origin
    time_s: int | None
    places: frozenset[str]  # what its traceback went through


@dataclass(eq=False)
class Failure:
    known: KnownFailure
    first: Quote
    last_line: int
    only_warned: bool
    ranks: set[int] = field(default_factory=set)


@dataclass
class CapacityError:
    """One message with one set of numbers, however often it is repeated."""

    known: KnownFailure
    fields: tuple[str, ...]
    first: Quote
    settings: dict[str, str]  # as the log had last given them
    count: int = 0
    workers: set[str] = field(default_factory=set)


class _Line:
    """What one printed line is, apart from the lines around it."""

    def __init__(self, text: str) -> None:
        self.patterns = matching_patterns(text)
        self.syntax, self.places, self.recoveries = (
            {name for name, pattern in patterns.items() if pattern in self.patterns}
            for patterns in (table.SYNTAX, table.PLACES, table.RECOVERY)
        )
        self.rules = [rule[1:] for rule in table.RULES if rule[0] in self.patterns]
        prefix, body = split_prefix(text)
        self.level = ["", *_LEVEL.findall(prefix)][-1]  # a collector may put its own before it
        self.worker = worker_name(prefix)
        self.origin = Origin.of(text)
        self.blamed = self.origin.blaming(body)
        self.indent = len(body) - len(body.lstrip())
        self.squeezed = squeeze(_SOURCE_COLUMN.sub("", body))
        self.is_exception = "exception" in self.syntax and "code" not in self.syntax
        self.is_frame = "frame" in self.syntax and not self.is_exception


_cached_line = lru_cache(maxsize=2048)(_Line)


def _parse(text: str) -> _Line:
    """A flood repeats a few lines with other times."""
    return _Line(text) if len(text) > 1024 else _cached_line(_TIME_OF_DAY.sub(":00:00", text))


@dataclass
class _Process:
    """What a process has printed lately."""

    origin: Origin = field(default_factory=Origin)  # of its traceback
    last_line: int = 0
    frame_line: int | None = None  # the last frame of a traceback that is not yet over
    frame_indent: int = 0
    places: dict[str, int] = field(default_factory=dict)  # each with the line that showed it
    raised: Quote | None = None  # the exception that ended its last traceback
    tail: str = ""  # its last lines, squeezed and joined
    tail_lines: list[int] = field(default_factory=list)  # of each character

    def end_traceback(self) -> None:
        self.frame_line = None
        self.places = {
            name: line for name, line in self.places.items() if name in table.LINGERING_PLACES
        }

    def follow(self, number: int, line: _Line) -> bool:
        """Whether the line is a traceback's frame or source code, whose words report nothing."""
        is_header = "traceback" in line.syntax
        if is_header or number - (self.frame_line or number) > _REACH_LINES:
            self.end_traceback()
        is_apart = self.frame_line is None and number - self.last_line > _CHAINED_LINES
        if line.origin.names_a_process or is_apart:
            self.origin, self.raised = line.origin, None if is_apart else self.raised
        self.last_line = number
        is_deeper = self.frame_line is not None and line.indent > self.frame_indent
        if is_header or line.is_frame:
            self.frame_line, self.frame_indent = number, line.indent
        is_source = line.is_frame or "code" in line.syntax or (is_deeper and not line.is_exception)
        for name in line.places:
            if not is_source if name in table.LINGERING_PLACES else self.frame_line is not None:
                self.places[name] = number
        return is_source


class Scan:
    """Reads `lines` to their end, and holds what they show."""

    def __init__(self, lines: NumberedLines) -> None:
        self.failures: dict[KnownFailure, Failure] = {}
        self.overcome: dict[KnownFailure, Failure] = {}  # warnings that the server got past
        self.step: Failure | None = None  # of start-up, begun and not ended
        self.unknown: Quote | None = None  # the first other exception since the server came up
        self.capacity_errors: dict[tuple[str, ...], CapacityError] = {}
        self.uncounted_errors = 0  # occurrences of those past the first MAX_CAPACITY_ERRORS
        self.first_settings: dict[str, str] = {}
        self.hidden_sizes: set[int] = set()
        self.patterns: set[str] = set()  # all that any line matched
        self._settings: dict[str, str] = {}
        self._started_line = self._started_time_s = 0  # where and when the server last came up
        self._pending: list[Failure] = []  # warnings with no failure after them
        self._processes: dict[Origin, _Process] = defaultdict(_Process)
        self._process = _Process()
        self._recent: deque[str] = deque(maxlen=1000)
        self._clock = Clock()
        self._traceback_until = self._message_until = 0  # line numbers
        for number, text in lines:
            self._skim(number, text)
        for failure in self.failures.values():
            failure.first = self._completed(failure.first)

    @property
    def engine(self) -> Engine | None:
        return next((name for name, mark in table.ENGINES.items() if mark in self.patterns), None)

    def was_survived(self, failure: Failure) -> bool:
        """Where hosts' logs were put end to end, a later line can be of an earlier start."""
        is_newer = 0 < self._started_time_s < (failure.first.time_s or 0)
        return failure.last_line < self._started_line and not is_newer

    def _skim(self, number: int, text: str) -> None:
        self._recent.append(text[:HEAD_CHARS])
        patterns = matching_patterns(text)
        self.patterns |= patterns
        if table.SYNTAX["capacity"] in patterns:
            self._message_until = number + _REACH_LINES
        is_alert = self._pending or self.step or number <= self._traceback_until
        if number <= self._message_until or (patterns if is_alert else patterns & _WORTH_PARSING):
            for printed in printed_lines(text):
                line = _parse(printed)
                if "request" in line.syntax:  # the rest is a user's text
                    break
                self._read_settings(line, printed)
                if line.level != "DEBUG":
                    self._read(number, line, printed)

    def _read_settings(self, line: _Line, text: str) -> None:
        for pattern in filter(line.patterns.__contains__, table.SETTINGS):
            for match in re.finditer(pattern, text):
                settings = match.groupdict()
                if "hidden" in settings and len(self.hidden_sizes) < _MAX_HIDDEN_SIZES:
                    self.hidden_sizes.add(int(settings["hidden"]))
                self._settings = self._settings | settings
                self.first_settings = settings | self.first_settings

    def _read(self, number: int, line: _Line, text: str) -> None:
        if line.origin.names_a_process:  # any other line goes on from the one before it
            if len(self._processes) > _MAX_PROCESSES:
                self._processes.clear()
            self._process = self._processes[line.origin]
        process = self._process
        is_source = process.follow(number, line)
        if process.frame_line:
            self._traceback_until = process.frame_line + _REACH_LINES
        places = {name for name, shown in process.places.items() if number - shown <= _REACH_LINES}
        origin, time_s = line.blamed, self._clock.read(text)
        if process.frame_line and process.origin.names_a_process and not origin.names_a_process:
            origin = process.origin  # SGLang has a prefix on a traceback's first line only
        quote = Quote(number, text, origin, time_s, frozenset({"", *places, *line.places}))
        if not is_source:
            self._read_report(line, quote, process)
        if number <= self._message_until:
            self._read_capacity_errors(line, quote, process)

    def _read_report(self, line: _Line, quote: Quote, process: _Process) -> None:
        """A line that is neither a frame nor source code."""
        is_warning = line.level in ("INFO", "WARNING", "W")
        ends_traceback = line.is_exception and process.frame_line is not None
        if ends_traceback:
            process.raised = quote
            process.end_traceback()
        rows = [known for known, place in line.rules if place in quote.places]
        for hint in (known for known in rows if known.role == "hint"):
            self._keep(hint, quote, only_warned=True)
        known = next((known for known in rows if known.role != "hint"), None)
        if known and known.role == "step":
            self.step = Failure(known, _shortened(quote), quote.line, only_warned=True)
        elif known and known.role != "harmless":
            if known.role == "echo":  # a shell's "Killed" after this is not the compiler's
                process.places.clear()
            goes_on = known.role in ("warning", "notice") and not line.is_exception
            self._keep(known, quote, is_warning or goes_on)
        elif not known and line.is_exception and (ends_traceback or self.step) and not is_warning:
            self.unknown = self.unknown or _shortened(quote)
            self._overcome("all")  # it died of something else
        for kind in line.recoveries:
            self._overcome(kind)
        if line.recoveries & {"all", "start-up"}:
            self.step = None
        if "all" in line.recoveries:
            self._started_line, self.unknown = quote.line, None
            self._started_time_s = max(self._started_time_s, quote.time_s or 0)
            self._processes.clear()
            self._process = _Process()

    def _keep(self, known: KnownFailure, quote: Quote, only_warned: bool) -> None:
        failure = self.failures.get(known)
        if failure is None:
            # Searching for the rank and host is slow, so a warning that comes back goes without.
            first = _shortened(quote if known in self.overcome else self._completed(quote))
            failure = self.failures[known] = Failure(known, first, quote.line, only_warned)
        elif quote.time_s and quote.time_s < (failure.first.time_s or 0):
            failure.first = _shortened(quote)  # ranks' logs were put end to end
        elif quote.origin.rank is not None and failure.first.origin == Origin():
            # A compiler's own lines name no rank.
            failure.first = replace(failure.first, origin=quote.origin)
        failure.last_line = quote.line
        failure.only_warned &= only_warned
        if quote.origin.rank is not None:
            failure.ranks.add(quote.origin.rank)
        if not failure.only_warned:
            self._pending.clear()
        elif not known.outlasts_start and known.role != "hint" and failure not in self._pending:
            self._pending.append(failure)

    def _overcome(self, kind: str) -> None:
        for failure in list(self._pending):
            if kind in ("all", failure.known.kind):
                self._pending.remove(failure)
                self.overcome.setdefault(failure.known, self.failures.pop(failure.known))

    def _completed(self, quote: Quote) -> Quote:
        return replace(quote, origin=quote.origin.completed(self._recent))

    def _read_capacity_errors(self, line: _Line, quote: Quote, process: _Process) -> None:
        """In the process's lines joined, since a terminal or a logger may have wrapped them."""
        text = process.tail + line.squeezed
        numbers = process.tail_lines + [quote.line] * len(line.squeezed)
        end = max(len(text) - _MAX_QUOTE_CHARS, 0)
        for message, raised, warned in table.CAPACITY_MESSAGES:
            for match in message.finditer(text):
                key = raised.name, *match.groups()
                start, end = match.start(), max(end, match.end())
                before = text[max(start - _MAX_QUOTE_CHARS, 0) : start]
                known = warned if "insufficientforproblemsize" in before else raised
                first = replace(process.raised or quote, line=numbers[start])
                self._keep(known, first, only_warned=known is warned)
                if key not in self.capacity_errors:
                    if len(self.capacity_errors) == MAX_CAPACITY_ERRORS:
                        self.uncounted_errors += 1
                        continue
                    self.capacity_errors[key] = CapacityError(
                        known, match.groups(), replace(first, text=""), self._settings
                    )
                error = self.capacity_errors[key]
                error.count += 1
                if line.worker and len(error.workers) < _MAX_PROCESSES:
                    error.workers.add(line.worker)
        process.tail, process.tail_lines = text[end:], numbers[end:]


def _shortened(quote: Quote) -> Quote:
    body = split_prefix(quote.text)[1].strip()
    return replace(quote, text=body[:_MAX_QUOTE_CHARS] + "..." * (len(body) > _MAX_QUOTE_CHARS))

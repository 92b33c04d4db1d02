"""From a log's bytes to the lines that were printed, whatever runtime or logger stored them."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from fiar.errors import UsageError

MAX_LINE_CHARS = 1 << 20  # a longer line is read in pieces
NumberedLines = Iterable[tuple[int, str]]

# The escape character itself, and as JSON, Python, rsyslog and `cat -v` spell it.
_COLOUR = re.compile(r"(?:\x1b|\\u001[bB]|\\x1b|#033|\^\[|\u241b)\[[0-9;?]{0,40}[A-Za-z]")
_CRI_RECORD = re.compile(
    r"(?P<pod>\[pod/\S{1,400}\] )?\d{4}-\d\d-\d\dT\S{8,30} (?P<stream>stdout|stderr) "
    r"(?:P|(?P<last>F))(?: |$)(?P<text>.*)"
)
_DOCKER_RECORD = re.compile(
    r'(?P<pod>)\{"log":"(?P<text>(?:[^"\\]++|(?P<last>\\n(?="))|\\.)*+)","stream":"(?P<stream>\w+)"'
)
_ESCAPED_BREAK = re.compile(r"(?<!\\)\\++[nr]|[\r\n]")
_ESCAPED_OTHER = re.compile(r"(?<!\\)\\++(?:t|u[0-9a-fA-F]{4})")
_JSON_RECORD = re.compile(r'(.{0,256}?)(\{\s*".*\}),?\s*')
_TEXT_KEYS = ("log", "message", "msg", "MESSAGE", "text", "textPayload", "line", "event", "error")
# Other fields of a JSON record, and the prefix that each would have been.
_PREFIX_KEYS = {
    "[{}] ": ("time", "timestamp", "@timestamp", "ts", "asctime"),
    "[host={}] ": ("host", "hostname", "_HOSTNAME", "node", "node_name", "pod", "pod_name"),
    "[rank{}] ": ("rank", "global_rank", "tp_rank"),
    "({} pid=0) ": ("processName", "process_name", "worker"),
    "[ {}] ": ("level", "levelname", "severity"),
}


class Log:
    """A log that is read once. One that breaks off ends early, and `damage` says why."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self._stream, self._name = stream, name
        self.lines = 0
        self.damage: str | None = None

    def __iter__(self) -> Iterator[tuple[int, str]]:
        """Each line with its number in the file, and without colours."""
        for number, line in _join_partial_records(self._read()):
            yield number, _COLOUR.sub("", line)

    def _read(self) -> Iterator[tuple[int, str]]:
        from xopen import xopen

        number = 1
        try:
            file = xopen(
                self._stream, "rt", threads=0, encoding="utf-8-sig", errors="replace", newline="\n"
            )
            while text := file.readline(MAX_LINE_CHARS):
                if text.startswith(("PK\x03\x04", "LPKSHHRH", "%PDF-", "\ufffdPNG")):
                    raise ValueError("it is an archive, a journal or a picture: give its text")
                # Rotation leaves zeros, and a web page no-break spaces.
                text = text.replace("\0", "").replace("\xa0", " ")
                # Before a line feed, a carriage return is a progress bar's and starts no line.
                for line in [text] if text.endswith("\n") else re.findall(r"[^\r]*\r|.+", text):
                    self.lines = number
                    yield number, line.rstrip("\r\n")
                    number += line.endswith(("\r", "\n"))
        except Exception as error:  # each decompressor has errors of its own
            if not self.lines:
                raise UsageError(f"cannot read {self._name}: {error}") from None
            self.damage = str(error)


def _join_partial_records(lines: NumberedLines) -> Iterator[tuple[int, str]]:
    """Kubernetes and Docker cut a long line into several records, for each stream apart.

    Records that no last one follows stay as they are: some collectors strip Docker's mark of it.
    """
    waiting: dict[tuple[str, ...], list[tuple[int, re.Match[str]]]] = {}
    waiting_chars = 0
    for number, line in lines:
        record = _CRI_RECORD.match(line) or _DOCKER_RECORD.match(line)
        if not record:
            yield number, line
            continue
        stream = record.group("pod", "stream")
        waiting.setdefault(stream, []).append((number, record))
        waiting_chars += len(line)
        if record["last"]:
            (first_number, first), *_ = parts = waiting.pop(stream)
            waiting_chars -= sum(len(part.string) for _, part in parts)
            start, end = first.span("text")
            text = "".join(part["text"] for _, part in parts)
            yield first_number, first.string[:start] + text + first.string[end:]
        elif waiting_chars > MAX_LINE_CHARS:
            yield from _unjoined(waiting.values())
            waiting, waiting_chars = {}, 0
    yield from _unjoined(waiting.values())


def _unjoined(streams: Iterable[list[tuple[int, re.Match[str]]]]) -> NumberedLines:
    return sorted((number, part.string) for parts in streams for number, part in parts)


def printed_lines(line: str) -> list[str]:
    """The lines in one line of the file. A JSON record's fields become the prefix of each."""
    lead, record = _json_record(line)
    texts = [
        value
        for key, value in record.items()
        if isinstance(value, str) and (key in _TEXT_KEYS or "\n" in value)
    ]
    if texts:
        line = f"{lead} ".lstrip() + "\n".join(texts)
    prefix = _prefix_for(record) if texts else ""
    return [prefix + text for text in _ESCAPED_BREAK.split(_ESCAPED_OTHER.sub(" ", line)) if text]


def _json_record(line: str) -> tuple[str, dict[str, Any]]:
    """What stands before the record, and its fields."""
    try:
        match = _JSON_RECORD.fullmatch(line)
        return (match[1].strip(), json.loads(match[2])) if match else ("", {})
    except (ValueError, RecursionError):
        return "", {}


def _prefix_for(record: dict[str, Any]) -> str:
    if isinstance(pod := record.get("kubernetes"), dict):
        record = pod | record
    prefix = ""
    for template, keys in _PREFIX_KEYS.items():
        values = (record[key] for key in keys if isinstance(record.get(key), str | int))
        if (value := next(values, "")) != "":
            prefix += template.format(str(value)[:80])
    return prefix

"""One message, in the forms that logs reach an operator in."""

import bz2
import gzip
import io
import json
import lzma
import re
import textwrap
import tracemalloc
from itertools import chain, repeat

import pytest

from fiar.tools.explain.log import MAX_LINE_CHARS, Log
from fiar.tools.explain.scan import MAX_CAPACITY_ERRORS, Scan

ERROR = (
    "ValueError: The buffer size in the given workspace is insufficient for the given problem "
    "size. Buffer: 698368 bytes, Required: 802816 bytes."
)
OTHERS = {
    "trtllm": (
        "  - token_num (6554) * hidden_dim (2560) exceeds workspace max_token_num (8192) * "
        "hidden_dim (2048). This may cause Illegal Memory Access.",
        ("6554", "2560", "8192", "2048"),
    ),
    "vllm_assertion": (
        "AssertionError: Current tensor size 1835008 is larger than max token num 73 * hidden "
        "size 7168 * element size 2",
        ("1835008", "73", "7168", "2"),
    ),
    "attention": (
        "Buffer overflow when allocating memory for batch_prefill_tmp_v with size 536870912 and "
        "alignment 16, but only 413138944 bytes available in AlignedAllocator.",
        ("batch_prefill_tmp_v", "536870912", "16", "413138944"),
    ),
}
PREFIXES = [
    "",
    "(Worker_TP{rank} pid=41{rank}) ERROR 08-03 10:15:42 [multiproc_executor.py:1007] ",
    "\x1b[0;36m(Worker_TP{rank} pid=41{rank})\x1b[0;0m \x1b[31mERROR\x1b[0m 08-03 10:15:42 ",
    "(RayWorkerWrapper pid=41{rank}, ip=10.0.0.2) ",
    "[rank{rank}]: ",
    "{rank}: ",
    "[1,{rank}]<stderr>:",
    "2026-08-03T10:15:42.123456789Z stderr F (Worker_TP{rank} pid=4) ",
    "2026-08-03 10:15:42,123 - ERROR - ",
    "[2026-08-03 10:15:42 TP{rank}] ",
    "Aug  3 10:15:42 node7 vllm[8812]: ",
    "vllm-1  | ",
    "E0803 10:15:42.123456 8812 core.py:77] ",
]
FILLER = "INFO 08-03 10:15:41 [loggers.py:1] Avg prompt throughput: 12.5 tokens/s \u2588\n"
TEXT = FILLER * 2 + "".join(f"{PREFIXES[1].format(rank=n)}{ERROR}\n" for n in range(8)) + FILLER


def hard_wrap(text, width):
    return [text[at : at + width] for at in range(0, len(text), width)]


def records(lines, key="log"):
    return "".join(json.dumps({key: line, "time": "10:15:42", "pid": 7}) + "\n" for line in lines)


def seen(contents):
    errors = Scan(Log(io.BytesIO(contents), "log")).capacity_errors.values()
    return [(error.known.name, error.fields, error.count) for error in errors]


FILES = {
    "plain": TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": TEXT.encode("utf-16-le"),
    "utf-16-be": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "utf-16 appended": FILLER.encode() * 100 + TEXT.encode("utf-16"),
    "rotated": bytes(10_000) + TEXT.encode(),
    "binary noise": bytes(range(1, 256)) + b"\n" + TEXT.encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip members": gzip.compress(TEXT[:400].encode()) + gzip.compress(TEXT[400:].encode()),
    "gzip utf-16": gzip.compress(TEXT.encode("utf-16")),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "coloured numbers": re.sub(r"\d+|Required", "\x1b[1;36m\\g<0>\x1b[0m", TEXT).encode(),
    "terminal wrap": "\r\n".join(chain(*(hard_wrap(s, 60) for s in TEXT.split("\n")))).encode(),
    "json lines": records(TEXT.splitlines(keepends=True)).encode(),
    "json colours": records(re.sub(r"\d+", "\x1b[1m\\g<0>\x1b[0m", TEXT).split("\n")).encode(),
    "json wrapped inside": records([textwrap.fill(TEXT, 37)], "unusual").encode(),
    "json in json": records([records([textwrap.fill(TEXT, 37)], "message")]).encode(),
    "json a record a piece": records(hard_wrap(ERROR, 50) * 8).encode(),
    "separators": TEXT.replace("698368", "**698,368**").replace(" b", "\xa0b").encode(),
    "box": "".join(f"\u2502 {s:<50} \u2502\n" for s in textwrap.wrap(ERROR, 50) * 8).encode(),
}


@pytest.mark.parametrize("form", FILES)
def test_every_form_reads_like_the_clean_log(cli, tmp_path, form):
    (tmp_path / "log").write_bytes(FILES[form])
    flags = ("--tp", 8, "--hidden", 7168)
    report = cli.json("explain", tmp_path / "log", *flags)
    assert report == cli.json("explain", "-", *flags, input=FILES[form])
    (finding,) = report["findings"]
    assert [finding[key] for key in ("buffer_bytes", "required_bytes", "count")] == [
        698368,
        802816,
        8,
    ]
    assert [(c["strategy"], c["tokens"]) for c in finding["candidates"]] == [("oneshot", [7, 7])]


@pytest.mark.parametrize(("old", "new"), [("\n", "\r"), ("\n", "\r\n"), (" ", "\xa0")])
def test_lines_workers_and_settings_survive_too(cli, old, new):
    log = "dtype=torch.float16, max_seq_len=8, tensor_parallel_size=16,\n" + TEXT
    clean = cli.json("explain", "-", input=log.encode())
    assert cli.json("explain", "-", input=log.replace(old, new).encode()) == clean


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize("wrap", [textwrap.wrap, hard_wrap])
def test_a_wrap_at_any_width_with_a_prefix_on_every_line(prefix, wrap):
    messages = {"mnnvl": (ERROR, ("698368", "802816")), **OTHERS}
    for kind, (message, fields) in messages.items():
        for width in range(40, len(message) + 1, 1 if kind == "mnnvl" else 3):
            text = "".join(f"{prefix.format(rank=3)}{piece}\n" for piece in wrap(message, width))
            assert seen((text * 2).encode()) == [(kind, fields, 2)], text


@pytest.mark.parametrize("prefix", PREFIXES[1:8])
def test_ranks_may_interleave_their_wrapped_lines(prefix):
    pieces = hard_wrap(ERROR, 110)
    text = "".join(f"{prefix.format(rank=n)}{piece}\n" for piece in pieces for n in range(8))
    assert seen(text.encode()) == [("mnnvl", ("698368", "802816"), 8)]


def test_a_message_may_lie_across_the_pieces_of_a_long_line(cli):
    log = "." * (MAX_LINE_CHARS - len(ERROR) + 20) + ERROR + "\n" + FILLER
    report = cli.json("explain", "-", input=log)
    assert [(finding["line"], finding["count"]) for finding in report["findings"]] == [(1, 1)]
    assert report["lines"] == 2


def test_a_progress_bar_is_one_line(cli):
    log = f"10%\r50%\r100%\n{ERROR}\n"
    assert cli.json("explain", "-", input=log.encode())["findings"][0]["line"] == 2


def test_memory_does_not_grow_with_the_log():
    long_line = (ERROR + " " * 1000) * 256
    tracemalloc.start()
    scan = Scan(enumerate(repeat(long_line, 40), 1))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [error.count for error in scan.capacity_errors.values()] == [40 * 256]
    assert peak_bytes < 10 * len(long_line)


def test_distinct_messages_are_bounded_and_the_rest_counted(cli):
    lines = [ERROR.replace("802816", str(802816 + 32 * n)) for n in range(MAX_CAPACITY_ERRORS + 5)]
    log = "\n".join(lines)
    report = cli.json("explain", "-", "--tp", 8, "--hidden", 7168, input=log)
    assert len(report["findings"]) == MAX_CAPACITY_ERRORS
    assert report["notes"][0].startswith("5 messages")


def test_a_gzip_that_breaks_off_gives_what_it_has(cli):
    data = gzip.compress((TEXT + "".join(f"step {n}\n" for n in range(5000))).encode())
    report = cli.json("explain", "-", input=data[: len(data) // 2])
    assert report["findings"][0]["count"] == 8
    assert "could be read" in report["notes"][0]


def test_what_cannot_be_read_is_refused(cli, tmp_path):
    assert "No such file" in cli.refusal("explain", tmp_path / "gone.log")
    assert "Is a directory" in cli.refusal("explain", tmp_path)
    assert "an archive" in cli.refusal("explain", "-", input=b"PK\x03\x04....")
    assert "cannot read" in cli.refusal("explain", "-", input=b"\x1f\x8bnot gzip at all")

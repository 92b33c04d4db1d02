"""`fiar compare` on small servers: its figures and verdicts, and every way that a run can end."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from fiar.tools.compare import processes
from fiar.tools.compare.comparison import Row, gain, outputs_agree, verdict

SHORT = ("compare", "--concurrency", 1, "--repeats", 2)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Gives the command of a server from its two scripts, and checks that no process is left."""
    program = tmp_path / "vllm"
    words = [sys.executable, "-S", str(Path(__file__).with_name("toy.py"))]
    program.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    for name in "VLLM_API_KEY", "OPENAI_API_KEY":
        monkeypatch.delenv(name, raising=False)
    (pids := tmp_path / "pids").touch()

    def command(stock=None, fiar=None):
        common = {"pids": str(pids), "rates": [100, 100]}
        scripts = json.dumps([common | (stock or {}), common | (fiar or {})])
        return ["vllm", "serve", "--scripts", scripts]

    yield command
    left = [
        psutil.Process(pid) for pid in map(int, pids.read_text().split()) if psutil.pid_exists(pid)
    ]
    left = [process for process in left if process.status() != psutil.STATUS_ZOMBIE]
    for process in left:
        process.kill()
    assert not left


def test_the_table_the_json_and_the_plot(cli, toy, tmp_path):
    command = toy({"rates": [99, 101, 400, 440]}, {"rates": [119, 121, 420, 440]})
    flags = "--concurrency", 8, 1, "--repeats", 2, "--client-args", "--model 'a b'"
    result = cli.run("compare", *flags, "--plot", tmp_path / "a.svg", "--", *command)
    assert result.exit_code == 0, result.output
    text = " ".join(result.stdout.split())
    for words in (
        "1 stock 100.0 2.0% 10.00 2.50 1 fiar 120.0 1.7% 8.33 2.50 1.20x, faster",
        "8 fiar 430.0 4.7% 18.61 2.50 1.02x, within noise",
        "1001 90.0%",
        "Greedy outputs agree, ties aside. Verdict: faster with fiar.",
    ):
        assert words in text
    assert "fiar: concurrency 8, run 2 of 2: 440.0 tokens/s" in result.stderr
    assert "Verdict: faster" in (tmp_path / "a.svg").read_text()
    [saved] = tmp_path.glob("fiar-compare-*/compare.json")
    report = json.loads(saved.read_text())
    assert (report["outputs_agree"], report["verdict"]) == (True, "faster")
    assert (report["stock"]["kv_cache_tokens"], report["stock"]["fiar_share"]) == (1000, None)
    assert report["fiar"]["startup_s"] > 0
    assert {"concurrency": 1, "tokens_per_s": 100, "spread": 0.02}.items() <= report["stock"][
        "rows"
    ][0].items()

    seeds = {"stock": [], "fiar": []}
    for path in sorted(saved.parent.glob("*-client-*.json")):
        arguments = json.loads(path.read_text())["arguments"]
        assert arguments[-2:] == ["--model", "a b"]
        seeds[path.name.partition("-")[0]].append(arguments[arguments.index("--seed") + 1])
    assert seeds["stock"] == seeds["fiar"] == list("0123")


def test_a_launcher_that_leaves_a_server_with_a_key_in_the_background(cli, toy):
    script = shlex.join([*toy(*[{"keys": ["k"]}] * 2), "--api-key", "k"]) + " &"
    report = json.loads(cli.text(*SHORT, "--json", "--", "sh", "-c", script))
    assert (report["verdict"], report["outputs_agree"]) == ("within noise", True)


def test_outputs_that_differ_fail_the_command(cli, toy):
    result = cli.run(*SHORT, "--", *toy(fiar={"last_token": {"b": -3.0, "c": -0.1}}))
    assert result.exit_code == 1
    assert "outputs DIFFER" in result.stdout


def output(*tops):
    return [(max(top, key=top.get), top) for top in tops]


A, B_BY_A_TIE, C_BY_A_TIE = {"a": 0.0}, {"b": -0.6, "c": -0.8}, {"b": -0.7, "c": -0.69}


@pytest.mark.parametrize(
    ("stock", "fiar", "expected"),
    [
        (output(A, B_BY_A_TIE, A), output(A, C_BY_A_TIE, {"z": 0.0}), True),
        (output(A, B_BY_A_TIE), output(A, {"b": -5.0, "c": 0.0}), False),
        (output(B_BY_A_TIE), output({"z": 0.0}), False),
        (output(A, A), output(A), False),
        (output(A), None, False),
        (None, output(A), None),
    ],
    ids=["a tie", "a tie to one only", "an unlikely token", "cut short", "refused", "no logprobs"],
)
def test_only_a_tie_excuses_another_token(stock, fiar, expected):
    assert outputs_agree([stock], [fiar]) is expected


@pytest.mark.parametrize(
    ("rate", "spread", "repeats", "expected"),
    [
        (105, 0.02, 3, "faster"),
        (95, 0.02, 3, "slower"),
        (103, 0.02, 3, "within noise"),
        (100.5, 0, 3, "within noise"),
        (150, 0, 1, "within noise"),
    ],
)
def test_a_difference_must_exceed_both_spreads(rate, spread, repeats, expected):
    stock, fiar = Row(1, 100, 10, spread, None, 3), Row(1, rate, 10, spread, None, repeats)
    assert gain(stock, fiar)["verdict"] == expected


def test_a_loss_at_one_concurrency_is_never_hidden():
    assert verdict(["faster", "faster", "slower"]) == "mixed"
    assert verdict(["within noise", "slower"]) == "slower"


@pytest.mark.parametrize(
    ("fiar", "words"),
    [
        ({"dies_at_start": True}, "exited with status 1. Its log ends:\n  ValueError: no such"),
        ({"rates": [100, "die"]}, "an illegal memory access was encountered\nFor the cause"),
        ({"rates": [-1]}, "completed 3 of 4 requests"),
        ({"fiar": False}, "shows no sign of fiar"),
        ({"says": "fiar: vLLM keeps its own all-reduce: why"}, "keeps its own all-reduce: why. "),
    ],
    ids=["at its start", "under load", "failed requests", "the switch is lost", "fiar is off"],
)
def test_a_server_that_fails_is_named_and_stocks_figures_are_kept(cli, toy, fiar, words):
    result = cli.run(*SHORT, "--json", "--", *toy(fiar=fiar))
    assert result.exit_code == 1
    assert "Error: the server with fiar " in result.stderr
    assert words in result.stderr
    report = json.loads(result.stdout)
    assert (report["stock"]["rows"][0]["tokens_per_s"], report["verdict"]) == (100, None)


def test_a_server_that_never_gets_ready_is_ended_even_if_it_resists(cli, toy, monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_S", 0.5)
    command = toy({"never_ready": True, "ignores_sigterm": True})
    result = cli.run(*SHORT, "--timeout", 1, "--", *command)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "the server without fiar was not ready after 1 s" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_was_measured(toy, tmp_path, number):
    arguments = [*map(str, SHORT), "--json", "--", *toy(fiar={"rates": [120, "hang"]})]
    with subprocess.Popen(
        [sys.executable, "-m", "fiar", *arguments],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        while not (tmp_path / "hanging").exists():
            assert process.poll() is None
            time.sleep(0.05)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        report = json.loads(process.communicate()[0])
    assert len(started) == 3  # the server, its worker and the client
    assert not any(map(processes._is_running, started))
    assert process.returncode == 1
    assert [report[side]["rows"][0]["tokens_per_s"] for side in ("stock", "fiar")] == [100, 120]
    assert report["verdict"] is None


def test_another_server_on_the_port_is_never_measured(cli, toy):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        for arguments in (
            ["--", *toy(), "--port", port],
            ["--url", f"http://127.0.0.1:{port}", "--", *toy()],
            ["--", *toy({"announces": port})],
        ):
            assert f":{port} is already in use" in cli.refusal(*SHORT, *arguments)


def test_bad_input_is_refused(cli, toy):
    for arguments, words in (
        ([], "COMMAND"),
        (["--", "no-such-server"], "cannot start the server without fiar, 'no-such-server'"),
        (["--", *toy({"fiar": True})], "switches fiar on by itself"),
        (["--", *toy({"engine": "tgi"})], "'tgi', not vLLM or SGLang"),
        (["--repeats", 1, "--", "true"], "--repeats"),
        (["--url", "127.0.0.1:port", "--", "true"], "--url"),
        (["--client-args", "'", "--", "true"], "--client-args"),
        (["--plot", "missing/a.png", "--", "true"], "cannot write"),
    ):
        assert words in cli.refusal("compare", *arguments)

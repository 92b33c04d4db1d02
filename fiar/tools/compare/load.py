"""The load, which the engine's own benchmark client makes."""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from fiar.tools.compare.processes import POLL_S, ProcessTree
from fiar.tools.compare.server import Server, flag_value

_REQUESTS_PER_SLOT = 4


@dataclass(frozen=True)
class Load:
    concurrencies: tuple[int, ...]
    repeats: int
    input_tokens: int
    output_tokens: int
    client_arguments: list[str]  # these come last, and so outrank fiar's


class Sample(NamedTuple):
    tokens_per_s: float  # output tokens, of all requests together
    tpot_ms: float  # the median request's time per output token
    acceptance_length: float | None  # tokens per step, with a drafter


def run_client(
    server: Server, load: Load, concurrency: int, seed: int, timeout_s: float, log: Path
) -> Sample:
    """One run of the client. Its output goes to `log`, and its own result beside that."""
    result_path = log.with_suffix(".json")
    command = [
        *_engines_arguments(server, concurrency, result_path),
        *("--base-url", server.url, "--model", server.model_path),
        *("--served-model-name", server.model_name, "--temperature", "0", "--disable-tqdm"),
        *("--random-input-len", load.input_tokens, "--random-output-len", load.output_tokens),
        *("--max-concurrency", concurrency, "--num-prompts", _REQUESTS_PER_SLOT * concurrency),
        *("--seed", seed, *load.client_arguments),
    ]
    variables = {
        "PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]),
        "OPENAI_API_KEY": server.api_key,
        "no_proxy": f"{urlsplit(server.url).hostname},{os.environ.get('no_proxy', '')}",
    }
    deadline_s = time.monotonic() + timeout_s
    with ProcessTree("the benchmark client", list(map(str, command)), variables, log) as client:
        while client.leader.poll() is None:
            server.processes.require_running()
            if time.monotonic() > deadline_s:
                raise server.processes.failure(f"did not serve the load within {timeout_s:g} s")
            time.sleep(POLL_S)
        server.processes.require_running()
        if client.leader.returncode or not result_path.exists():
            raise client.failure(f"exited with status {client.leader.returncode} and no result")
    result = json.loads(result_path.read_text(encoding="utf-8"))
    requests = int(flag_value(list(map(str, command)), "--num-prompts") or 0)
    if result["completed"] < requests or not result["output_throughput"]:
        raise server.processes.failure(f"completed {result['completed']} of {requests} requests")
    acceptance_length = result.get("spec_decode_acceptance_length") or result.get("accept_length")
    return Sample(result["output_throughput"], result["median_tpot_ms"], acceptance_length)


def _engines_arguments(server: Server, concurrency: int, result_path: Path) -> list[object]:
    """Prompts of random tokens, all of one length, after one round to warm up."""
    if server.engine == "sglang":
        return [
            *(sys.executable, "-m", "sglang.benchmark.server_traffic", "--backend", "sglang"),
            *("--dataset-name", "random-ids", "--random-range-ratio", 1),
            *("--warmup-requests", concurrency, "--output-file", result_path),
        ]
    arguments: list[object] = [
        *("vllm", "bench", "serve", "--dataset-name", "random", "--ignore-eos"),
        *("--num-warmups", concurrency, "--save-result", "--result-filename", result_path),
    ]
    for flag in "--tokenizer", "--tokenizer-mode":
        if value := flag_value(server.command, flag):
            arguments += [flag, value]
    if "--trust-remote-code" in " ".join(server.command).split():
        arguments.append("--trust-remote-code")
    return arguments

"""A whole engine on the stand-in, in an interpreter of its own, as a user would start it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.vllm.device import environment

PROMPTS = [[1, 2, 3, 4, 5], list(range(40, 100))]
TIMEOUT_S = 1500  # a start takes about 100 s on two idle cores


@dataclass
class Run:
    log: str
    result: dict | None  # None if the engine failed


@contextmanager
def process_tree(command, env, log_path):
    """Starts `command`, and at the end kills it with all that it started."""
    with open(log_path, "w") as log:
        process = subprocess.Popen(
            command, env=env, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(Path(log_path).read_text())


def run_engine(folder, arguments, env=None, rpc=()):
    """Starts LLM(**arguments), continues PROMPTS, and calls the workers' methods in `rpc`."""
    with tempfile.TemporaryDirectory() as scratch:
        log, output = Path(scratch, "log"), Path(scratch, "result.json")
        command = [sys.executable, "-m", __name__, json.dumps([arguments, rpc, str(output)])]
        with process_tree(command, environment(folder) | (env or {}), log) as process:
            process.wait(TIMEOUT_S)
        return Run(log.read_text(), json.loads(output.read_text()) if output.exists() else None)


def _main(arguments, rpc, output):
    from vllm import LLM, SamplingParams

    llm = LLM(**arguments)
    sampling = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    answers = llm.generate([{"prompt_token_ids": each} for each in PROMPTS], sampling)

    def pairs(steps):
        return [(token, each.logprob) for step in steps if step for token, each in step.items()]

    result = {
        "prompts": [pairs(each.prompt_logprobs) for each in answers],
        "continuations": [pairs(each.outputs[0].logprobs) for each in answers],
        **{name: llm.collective_rpc(name) for name in rpc},
    }
    Path(output).write_text(json.dumps(result))


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))

"""One engine in its own process: `python -m tests.vllm_gpu.engine ARGUMENTS RESULT [--stall]`."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.vllm_gpu import stall
from tests.vllm_gpu.cases import REQUESTS
from tests.vllm_gpu.models import VOCABULARY

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",  # it needs a GPU per rank
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # it would compile a kernel for every batch size
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one process fewer, and the same batches in each run
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
# fiar's gathers and GEMMs run by default only where they are timed faster, as they may not be here.
_FIAR = {"FIAR_VLLM": "1", "FIAR_BACKEND": "cuda", "FIAR_GEMM": "always"}
_STOCK = {"FIAR_VLLM": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}


class EngineFailed(Exception):
    pass


class Engine:
    """Starts at once. Leaving its `with` block ends it and its workers."""

    def __init__(self, case, models_folder, folder, stock):
        name = f"{case.name}-{'stock' if stock else 'fiar'}"
        self._log, self._result = folder / f"{name}.log", folder / f"{name}.json"
        self._result.unlink(missing_ok=True)
        arguments = json.dumps(case.arguments(models_folder, stock))
        variables = _ENVIRONMENT | (_STOCK if stock else _FIAR)
        variables["VLLM_CACHE_ROOT"] = str(models_folder.with_name(name))  # empty, so it compiles
        flags = ["--stall"] if case.stalls and not stock else []
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, arguments, self._result, *flags],
                env=os.environ | variables,
                stdout=log,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def result(self, deadline):
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise EngineFailed(f"an engine ran out of time. See {self._log}") from None
        if status:
            raise EngineFailed(f"an engine exited with status {status}. See {self._log}")
        return json.loads(self._result.read_text())


def _serve(arguments, result_file, stalls):
    from vllm import LLM

    llm = LLM(**arguments)
    has_fiar = os.environ["FIAR_VLLM"] == "1"
    health_before = has_fiar and llm.collective_rpc("fiar_health")
    llm.collective_rpc("start_trace")
    answers = _generate(llm)
    counters = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    result = {
        "answers": answers,
        "drafted": counters.get("vllm:spec_decode_num_draft_tokens", 0),
        "accepted": counters.get("vllm:spec_decode_num_accepted_tokens", 0),
        "launches": llm.collective_rpc("finish_trace")[0],
    }
    if has_fiar:
        result["stats"] = llm.collective_rpc("fiar_stats")
        result["health"] = health_before, llm.collective_rpc("fiar_health")
    if stalls:
        result["stall"] = stall.observe(llm)
    result_file.write_text(json.dumps(result))
    llm.llm_engine.engine_core.shutdown()


def _generate(llm):
    from vllm import SamplingParams

    greedy = {"temperature": 0, "ignore_eos": True, "logprobs": VOCABULARY, "detokenize": False}
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt, _ in REQUESTS],
        [SamplingParams(max_tokens=length, **greedy) for _, length in REQUESTS],
        use_tqdm=False,
    )
    return [
        {
            "tokens": list(answer.token_ids),
            "logits": [[step[id].logprob for id in range(VOCABULARY)] for step in answer.logprobs],
        }
        for answer in (output.outputs[0] for output in outputs)
    ]


if __name__ == "__main__":
    _serve(json.loads(sys.argv[1]), Path(sys.argv[2]), "--stall" in sys.argv[3:])

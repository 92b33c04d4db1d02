"""Starts an engine in a process of its own. Run as a module, this is that process."""

import json
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]
SGLANG = Path(sys.prefix, "sglang")
TIMEOUT_S = 600
TARGET, DRAFTER = 256, 1024
PROMPTS = [[7, 200, 127], list(range(70, 127))]  # no near tie follows, for rounding to decide
NEW_TOKENS = 8
PHASES = "prefill", "decode", "speculative_draft"


def run_python(*words, **variables):
    assert SGLANG.is_dir(), "SGLang is missing: scripts/test.sh installs it"
    models = pkgutil.iter_modules([str(SGLANG / "sglang/srt/models")])
    environment = {
        **{name: text for name, text in os.environ.items() if not name.startswith("SGLANG_")},
        **dict.fromkeys(("FIAR_SGLANG", "FIAR_BACKEND", "FIAR_MAX_WORKSPACE", "FIAR_PROFILE"), ""),
        "PYTHONPATH": os.pathsep.join(map(str, (SGLANG, ROOT))),
        "SGLANG_DISABLED_MODEL_ARCHS": ",".join({model.name for model in models} - {"qwen3"}),
        # There is no GPU.
        "CUDA_VISIBLE_DEVICES": "",
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_NCCL_SO_PATH": os.devnull,
        "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # required, and without AMX unused
        "OMP_NUM_THREADS": "1",
        # Nothing leaves the loopback interface.
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        **variables,
    }
    return subprocess.run(
        [sys.executable, *words],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_S,
        check=False,
    )


def run_engine(target, drafter, variables, *, probes=(), spawns=False, stalls=False, **more):
    """SGLang spawns its processes. Forked ones share one import, in a third of the time."""
    arguments = {
        "model_path": target,
        "device": "cpu",
        "tp_size": 2,
        "skip_tokenizer_init": True,
        "context_length": 256,
        "max_total_tokens": 1024,
        "max_running_requests": 4,
        "disable_overlap_schedule": True,
        # By name for each phase, since SGLang would put the default aside for want of AMX.
        **{f"{phase}_attention_backend": "intel_amx" for phase in PHASES},
        "log_level": "info",
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": drafter,
        "speculative_num_steps": 2,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 3,
        **more,
    }
    with tempfile.NamedTemporaryFile("r") as result, tempfile.TemporaryDirectory() as metrics:
        job = json.dumps([result.name, arguments, probes, spawns, stalls])
        log = run_python("-m", __name__, job, PROMETHEUS_MULTIPROC_DIR=metrics, **variables).stdout
        text = result.read()
    assert bool(text) != stalls, log[-6000:]
    return SimpleNamespace(log=log, **json.loads(text or "{}"))


def read_metrics():
    """As SGLang's /metrics does, once the idle schedulers have had time to refresh them."""
    from prometheus_client.multiprocess import MultiProcessCollector

    time.sleep(3)
    samples = (
        sample for family in MultiProcessCollector(None).collect() for sample in family.samples
    )
    return [sample[:3] for sample in samples if sample.name.startswith("fiar_")]


def serve(result_path, arguments, probes, spawns, stalls):
    from sglang.srt.entrypoints.engine import Engine

    if not spawns:
        import sglang.srt.model_executor.model_runner  # noqa: F401

        multiprocessing.set_start_method("fork")
        multiprocessing.set_start_method = lambda *args, **kwargs: None
    if probes:
        from tests.sglang.probes import run_in_schedulers

        run_in_schedulers(probes)
    if stalls:
        from tests.sglang.probes import stall_rank_1

        stall_rank_1()
    engine = Engine(**arguments)
    try:
        replies = engine.generate(
            input_ids=PROMPTS,
            sampling_params={"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True},
            return_logprob=True,
        )
        scored = [reply["meta_info"]["output_token_logprobs"] for reply in replies]
        metrics = read_metrics() if arguments.get("enable_metrics") else None
        [state] = engine.get_server_info()["internal_states"]
        result = {
            "tokens": [reply["output_ids"] for reply in replies],
            "logprobs": [[entry[0] for entry in reply] for reply in scored],
            "stats": state.get("fiar_stats"),
            "metrics": metrics,
            "probes": state.get("probes"),
        }
        Path(result_path).write_text(json.dumps(result))
    finally:
        engine.shutdown()


if __name__ in ("__main__", "__mp_main__"):
    from tests.sglang import sgl_kernel

    sys.modules["sgl_kernel"] = sgl_kernel
if __name__ == "__main__":
    serve(*json.loads(sys.argv[1]))

"""`fiar compare` from end to end: real servers on CPU ranks, loaded by their own clients."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sglang.engine import ROOT, SGLANG, run_python
from tests.vllm.device import environment, models

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800)]
COMPARE = "-m fiar compare --json --concurrency 2 --repeats 2 --input-len 8 --output-len 8 --"


@pytest.fixture
def model(tmp_path):
    """With a tokenizer of single bytes, since the clients send text."""
    from tokenizers import Tokenizer, decoders, pre_tokenizers
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    path = models.qwen3(tmp_path, 256, weights=True)
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    return path


def arguments(*server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    return [*COMPARE.split(), *map(str, server), "--host", "127.0.0.1", "--port", port]


def check(report, least_share):
    assert report["outputs_agree"] is True
    assert report["verdict"]
    assert report["stock"]["fiar_share"] is None
    assert report["fiar"]["fiar_share"] > least_share
    for run in report["stock"], report["fiar"]:
        [row] = run["rows"]
        assert min(run["kv_cache_tokens"], row["tokens_per_s"], row["tpot_ms"]) > 0


def test_vllm(model, tmp_path):
    flags = (
        "--tensor-parallel-size 2 --distributed-executor-backend mp --max-model-len 256 "
        "--max-num-batched-tokens 256 --max-num-seqs 2 --kv-cache-memory-bytes 33554432 "
        "--compilation-config.mode 0 --compilation-config.cudagraph_mode NONE "
        "--kernel-config.enable_jit_warmup false --served-model-name tiny --api-key key"
    )
    variables = environment(tmp_path) | {"TMPDIR": str(tmp_path), "FIAR_BACKEND": "host"}
    variables["VLLM_ALLREDUCE_USE_FLASHINFER"] = "1"
    vllm = Path(sys.executable).with_name("vllm")
    command = [sys.executable, *arguments(vllm, "serve", model, *flags.split())]
    check(json.loads(subprocess.check_output(command, env=variables)), 0.9)


def test_sglang(model, tmp_path):
    (tmp_path / "sgl_kernel.py").write_text(
        "import sys\nfrom tests.sglang import sgl_kernel\nsys.modules[__name__] = sgl_kernel\n"
    )
    flags = (
        "--device cpu --tp-size 2 --context-length 256 --max-total-tokens 1024 --enable-metrics "
        "--max-running-requests 4 --disable-overlap-schedule --served-model-name tiny "
        "--prefill-attention-backend intel_amx --decode-attention-backend intel_amx"
    )
    server = sys.executable, "-m", "sglang.launch_server", "--model-path", model, *flags.split()
    path = os.pathsep.join(map(str, (tmp_path, SGLANG, ROOT)))
    result = run_python(*arguments(*server), PYTHONPATH=path, TMPDIR=str(tmp_path))
    assert result.returncode == 0, result.stdout
    [saved] = tmp_path.glob("fiar-compare-*/compare.json")
    check(json.loads(saved.read_text()), 0.2)  # 1 of 4: two plain sums and the gather stay

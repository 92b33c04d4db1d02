"""A pretrained model under Transformers' own tensor parallelism."""

import json
import sys

import pytest
import torch

from tests.distributed import jobs

LAYERS = 2  # of 30 alike, which take each rank minutes to compile


@pytest.mark.release
def test_smollm2_on_3_ranks_writes_the_unsharded_text(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.transformers_tp import MODEL, NEW_TOKENS, generate

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    whole = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, num_hidden_layers=LAYERS
    )
    # So few layers would repeat one token, which a wrong sum might leave as it is.
    whole.generation_config.no_repeat_ngram_size = 1
    for part in whole, tokenizer:
        part.save_pretrained(tmp_path / "model")
    expected = generate(whole, tokenizer)

    options = "--repeats=0", f"--model={tmp_path / 'model'}"
    program = [sys.executable, "-m", "benchmarks.transformers_tp", *options]
    uncached = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0"}  # a hit has no report
    job = jobs.on_this_host("torchrun", 3, program, tmp_path, **uncached)
    output, _ = jobs.run(*job, timeout_s=800)
    result = json.loads(output)
    assert result["texts"] == {"fiar": expected}
    sums = 1 + 2 * LAYERS  # the embedding, then attention and MLP
    assert result["graphs"] == [f"{sums} all-reduces fused with RMSNorm, 0 alone"] * 2
    assert sum(result["calls"].values()) == sums * NEW_TOKENS

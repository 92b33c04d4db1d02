"""A pretrained model under Transformers' own tensor parallelism."""

import json
import sys

import pytest
import torch

from tests.cluster import jobs


@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_smollm2_on_3_ranks_writes_the_unsharded_text():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks.transformers_tp import MODEL, NEW_TOKENS, generate

    whole = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = generate(whole, AutoTokenizer.from_pretrained(MODEL))

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 3]
    command = [*torchrun, "--master-addr", "127.0.0.1", "--master-port", jobs.free_port()]
    env = jobs.environment() | {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0"}  # a hit has no report
    output, _ = jobs.run(
        [*command, "-m", "benchmarks.transformers_tp", "--repeats=0"], env, timeout_s=1700
    )
    result = json.loads(output)
    assert result["texts"] == {"fiar": expected}
    sums = 1 + 2 * whole.config.num_hidden_layers  # the embedding, then attention and MLP
    assert result["graphs"] == [f"{sums} all-reduces fused with RMSNorm, 0 alone"] * 2
    assert sum(result["calls"].values()) == sums * NEW_TOKENS

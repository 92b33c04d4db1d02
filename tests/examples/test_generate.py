"""The example that writes text, under torchrun on two ranks."""

import sys

import pytest
import torch

from tests.distributed import jobs


def run_example(folder, *arguments):
    program = [sys.executable, "-m", "examples.generate", "--tokens=8", *arguments]
    uncached = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0"}  # a hit has no report
    output, _ = jobs.run(*jobs.on_this_host("torchrun", 2, program, folder, **uncached), 0, 800)
    return output.splitlines()


@pytest.mark.extended
def test_smollm2_writes_the_tokens_of_one_process(tmp_path):
    text, _, calls, verdict = run_example(tmp_path)
    assert text.startswith("The sky is blue because")
    assert calls == f"{8 * 30} all-reduces on host, over 2 ranks"  # its 30 MLPs
    assert verdict == "8 tokens, the same as one process"


@pytest.mark.release
def test_a_compiled_model_with_sharded_attention_and_biases(tmp_path):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    from examples.generate import MODEL

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    biases = {"attention_bias": True, "mlp_bias": True}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes, **biases)
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "model")
    assert run_example(tmp_path, "--compile", f"--model={tmp_path / 'model'}")[-4:] == [
        *["2 all-reduces fused with RMSNorm, 0 alone"] * 2,  # the prompt's graph, and a token's
        "16 all-reduces on host, over 2 ranks",
        "8 tokens, the same as one process",
    ]

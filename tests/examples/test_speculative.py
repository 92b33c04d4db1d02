"""The speculative decoding example, against one rank that neither speculates nor uses fiar."""

import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.nn import functional

import fiar
from examples.speculative import engine, model, runner
from examples.speculative.__main__ import make_requests
from tests.distributed.jobs import free_port
from tests.support.ranks import run_ranks

LAUNCH = Path(__file__).parents[2] / "launch/speculative.sh"
# The part of a logit that the layers make is about 1 in size, and passes some twenty roundings.
TOLERANCE = 20 * torch.finfo(model.DTYPE).eps


def plain_logits(weights, tokens):
    """A whole sequence at once, in fp32, with no cache."""
    x = residual = weights.embedding[tokens].float()
    for layer in weights.layers:
        layer = model.Layer(*(weight.float() for weight in layer))  # noqa: PLW2901
        heads = (x @ layer.qkv.T).unflatten(-1, (-1, 3, model.HEAD_DIM)).permute(2, 1, 0, 3)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        residual = residual + attended.transpose(0, 1).flatten(1) @ layer.out
        x = functional.rms_norm(residual, x.shape[1:], layer.attention_norm, model.EPS)
        residual = residual + functional.silu(x @ layer.up.T) @ layer.down
        x = functional.rms_norm(residual, x.shape[1:], layer.mlp_norm, model.EPS)
    return x @ weights.head.float().T + weights.bigrams[tokens]


def assert_logits_match(outputs, config, device):
    weights, worst = model.Weights(config, torch.device(device)), 0
    for index, (tokens, logits) in enumerate(outputs):
        assert len(tokens) == 16 + 2 * index
        assert logits.argmax(-1).tolist() == tokens[engine.PROMPT_TOKENS :]
        right = plain_logits(weights, tokens[:-1])[engine.PROMPT_TOKENS - 1 :].cpu()
        torch.testing.assert_close(logits, right, rtol=0, atol=TOLERANCE)
        worst = max(worst, (logits - right).abs().max().item())
    print(f"largest error in a logit: {worst:.4f}")


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [None, "2MiB"])
def test_8_ranks_at_hidden_size_7168(cap, tmp_path):
    env = os.environ | {"MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    command = [LAUNCH, "127.0.0.1", "8", "--save", tmp_path / "run.pt"]
    subprocess.run([*command, *(["--max-workspace", cap] if cap else [])], env=env, check=True)
    run = torch.load(tmp_path / "run.pt")
    assert_logits_match(run["outputs"], engine.TARGET, "cuda")
    assert run["requests_by_step"][0] * (engine.K + 1) == 56
    assert len(set(run["requests_by_step"])) > 5
    assert min(run["drafts_accepted"], run["drafts_rejected"]) > 20
    assert (bool(run["calls"]["chunked"]), run["calls"]["collective"]) == (bool(cap), 0)


class DecodeOnCpu:
    """Stands in for FlashInfer's decode kernel. It makes NaN of a padded row, as that may."""

    def __init__(self, scratch, **buffers):
        self.rows = len(buffers["paged_kv_last_page_len_buffer"])

    def plan(self, indptr, indices, last_page_len, *shape, q_data_type):
        assert len(last_page_len) == self.rows
        self.pages, self.last_lens = indices.split(indptr.diff().tolist()), last_page_len.tolist()

    def run(self, query, cache):
        output = torch.full_like(query, torch.nan)
        for row, (pages, last_len) in enumerate(zip(self.pages, self.last_lens, strict=True)):
            if len(pages):
                length = (len(pages) - 1) * model.PAGE_TOKENS + last_len
                seen = (part[pages].flatten(0, 1)[:length].transpose(0, 1) for part in cache)
                attended = functional.scaled_dot_product_attention(query[row, :, None], *seen)
                output[row] = attended[:, 0]
        return output


SMALL = model.Config(hidden=128, layers=2, heads=2, mlp=64)


def generate_on_cpu(group):
    drafter = model.Config(hidden=64, layers=1, heads=2, mlp=64)
    with (
        mock.patch.multiple(engine, TARGET=SMALL, DRAFTER=drafter),
        mock.patch.multiple(
            runner,
            BatchDecodeWithPagedKVCacheWrapper=DecodeOnCpu,
            capture=lambda forward: forward,
            get_workspaces=mock.DEFAULT,
        ),
        fiar.AllReduce(group, engine.demands(), device="cpu") as ar,
    ):
        decoder, requests = engine.Engine(ar), make_requests(14)
        decoder.generate(requests)
    outputs = [(request.tokens, torch.stack(request.logits)) for request in requests]
    return outputs, decoder.accepted, decoder.rejected


def test_2_ranks_with_a_stand_in_for_the_gpu():
    (outputs, accepted, rejected), _ = run_ranks(2, generate_on_cpu)
    assert_logits_match(outputs, SMALL, "cpu")
    assert min(accepted, rejected) > 20

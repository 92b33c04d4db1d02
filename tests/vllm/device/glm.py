"""GLM-5.3 on DeepSeek-V4's stand-in kernels: one dense layer, then two of experts."""

import torch
from transformers import Glm5NextTextConfig
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.models.glm5next.common import model

from tests.vllm.device import deepseek


def install():
    model.Glm5NextLinearAttention = _Attention
    for operator in model.MHCPreOp, model.MHCPostOp, model.MHCFusedPostPreOp:
        operator.forward = operator.forward_cuda


def build(rank, hidden):
    shapes = Glm5NextTextConfig(
        hidden_size=hidden,
        vocab_size=64,
        pad_token_id=0,
        num_hidden_layers=deepseek.LAYERS,
        layer_types=["linear_attention"] * deepseek.LAYERS,
        mlp_layer_types=["dense", "sparse", "sparse"],
        intermediate_size=32,
        moe_intermediate_size=32,
        n_routed_experts=8,
        hc_sinkhorn_iters=2,
        mhc=True,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        swiglu_limit=10.0,
    )
    built = deepseek.build_model(model.Glm5NextModel, shapes, rank, expert_parallel=False)
    built.norm = torch.nn.Identity()
    return built


class _Attention(torch.nn.Module):
    def __init__(self, config, **_):
        super().__init__()
        hidden = config.hidden_size
        self.o_proj = RowParallelLinear(hidden, hidden, False, False, return_bias=False)

    def forward(self, hidden_states, positions):
        return self.o_proj(hidden_states)

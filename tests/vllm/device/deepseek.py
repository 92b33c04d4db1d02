"""Stand-ins for the GPU's kernels in DeepSeek-V4, beneath vLLM's own model code."""

import copy
from unittest import mock

import torch
from transformers import DeepseekV4Config
from vllm.config import get_current_vllm_config, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.kernels.mhc import tilelang, tilelang_kernels
from vllm.model_executor.kernels.mhc.torch import (
    mhc_post_torch,
    mhc_pre_delayed_torch,
    mhc_pre_torch,
)
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.models.deepseek_v4.nvidia import dspark, model, mtp
from vllm.models.deepseek_v41.nvidia import dspark as dspark_v41
from vllm.models.deepseek_v41.nvidia import model as model_v41
from vllm.models.deepseek_v41.nvidia.ops import mega_mhc, mhc
from vllm.utils.torch_utils import set_default_torch_dtype

LAYERS = 3
launches = []  # of the kernels that mix or project


def install():
    tilelang_kernels._MHC_POST_TILELANG_KERNEL = _mix
    tilelang_kernels._MHC_FUSED_TILELANG_KERNEL = _mix_and_project
    tilelang_kernels._MHC_PRE_BIG_FUSE_TILELANG_KERNEL = _finish_projection
    tilelang._hc_prenorm_gemm_outputs = _project
    model._select_dsv4_attn_cls = model_v41._select_dsv4_attn_cls = lambda config: _Attention
    model.hc_head_fused_kernel_tilelang = dspark.hc_head_fused_kernel_tilelang = _keep_streams
    model_v41.supports_mhc_overlap = lambda config: True
    model_v41.mhc_pre_delayed_overlap = mhc.mhc_pre_delayed_overlap = _project_v41
    model_v41.mhc_pre_delayed_tilelang = mhc.mhc_pre_delayed_tilelang = _project_v41
    mhc.mhc_fused_post_pre_delayed_tilelang = _mix_and_project_v41
    model_v41.mhc_boundary_weight = lambda *_: None
    mega_mhc.is_mega_mhc_supported = lambda *_: False
    model_v41.hc_collapse_triton = dspark_v41.hc_collapse_triton = _keep_streams
    mtp._FUSED_MTP_INPUT_RMSNORM_KERNEL = lambda embeds, positions, streams, *_: (embeds, streams)
    torch.cuda.Stream = torch.cuda.current_stream = mock.Mock


def build(rank, hidden, is_v41=False, expert_parallel=False):
    module = model_v41 if is_v41 else model
    return build_model(module.DeepseekV4Model, _shapes(hidden), rank, expert_parallel)


def build_v41_drafter(rank, hidden):
    def drafter(vllm_config, prefix):
        vllm_config.speculative_config = mock.Mock(draft_model_config=vllm_config.model_config)
        return dspark_v41.DSparkDeepseekV4Model(vllm_config=vllm_config, prefix=prefix)

    shapes = _shapes(hidden, dspark_target_layer_ids=[0], dspark_markov_rank=8, n_mtp_layers=LAYERS)
    return build_model(drafter, shapes, rank, expert_parallel=False)


def _shapes(hidden, **more):
    return DeepseekV4Config(
        hidden_size=hidden,
        vocab_size=64,
        num_hidden_layers=LAYERS,
        moe_intermediate_size=32,
        n_routed_experts=8,
        hc_sinkhorn_iters=2,
        kv_source_layer_ids=[LAYERS - 1],
        **more,
    )


def build_model(kind, shapes, rank, expert_parallel):
    """A model whose weights are the same on each start."""
    parallel_state._EP = parallel_state.get_tp_group()  # the ranks started under a dense model
    config = copy.copy(get_current_vllm_config())
    config.parallel_config = copy.copy(config.parallel_config)
    config.parallel_config.enable_expert_parallel = expert_parallel
    config.model_config = copy.copy(config.model_config)
    config.model_config.hf_config = config.model_config.hf_text_config = shapes
    config.compilation_config.static_forward_context.clear()  # which refuses a layer's name twice
    with set_default_torch_dtype(torch.bfloat16), set_current_vllm_config(config):
        built = kind(vllm_config=config, prefix="model").requires_grad_(False)
    torch.manual_seed(0)
    for name, weight in built.named_parameters():
        if weight.is_floating_point():
            is_shard = any(each in name for each in ("wo_b", "o_proj", "down_proj"))
            weight.copy_((torch.randn(weight.shape) / 8).roll(rank * is_shard))
    for runner in (each for each in built.modules() if isinstance(each, MoERunner)):
        runner._forward_entry = lambda x, *_: (x.roll(rank, -1), x.roll(2 + rank, -1) / 2)
    return built


class _Attention(torch.nn.Module):
    gemm_rs = None

    def __init__(self, config, prefix, **_):
        super().__init__()
        hidden = config.model_config.hf_config.hidden_size
        self.wo_b = RowParallelLinear(hidden, hidden, False, False, return_bias=False)

    def forward(self, positions, x, scaling):
        return self.wo_b(x)


def _keep_streams(streams, *_):
    return streams


def _mix(comb, residual, post, x, out, *_):
    launches.append("mix")
    out.copy_(mhc_post_torch(x, residual, post[..., None], comb))


def _project(streams, fn, **_):
    launches.append("project")
    return fn, None  # `_finish_projection` does the arithmetic


def _mix_and_project(comb, residual, post, x, fn, *_):
    launches.append("mix and project")
    return fn.flatten(1), None, mhc_post_torch(x, residual, post[..., None], comb)


def _finish_projection(fn, _, scale, base, streams, post, comb, x, *numbers, norm_weight, norm_eps):
    results = mhc_pre_torch(streams, fn, scale, base, *numbers)
    for out, result in zip((post, comb, x), results, strict=True):
        out.copy_(result.view_as(out))
    x.copy_(torch.nn.functional.rms_norm(x, norm_weight.shape, norm_weight, norm_eps))


def _project_v41(streams, *args, pre_mix, norm_weight, norm_eps, **_):
    launches.append("project")
    post, comb, x, pre = mhc_pre_delayed_torch(streams, *args, pre_mix)
    return post, comb, torch.nn.functional.rms_norm(x, x.shape[1:], norm_weight, norm_eps), pre


def _mix_and_project_v41(x, residual, post, comb, *args, capture_aux, **kwargs):
    tokens, count, hidden = residual.shape
    if tilelang_kernels.mhc_fused_post_pre_split_config(tokens, hidden, count) is None:
        launches.append("mix")
    mixed = mhc_post_torch(x, residual, post, comb)
    return mixed, *_project_v41(mixed, *args, **kwargs), mixed.mean(1)

"""MoE finalize and the hyper-connection mix, through the code of the models that have them.

The models' modules take seconds to import, so one job runs them on stock vLLM, on a backend that
has no kernel for these steps, and on one that stands in for `cuda`.
"""

import importlib
import itertools
import os
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fiar import AllReduce
from fiar.backends.host import HostBackend
from fiar.epilogues.pattern import pattern_names
from fiar.vllm import register
from tests.vllm import calls
from tests.vllm.device import host as hosts
from tests.vllm.moe_cases import EPS, STREAMS, Finalize, Mix, eighths

pytestmark = [pytest.mark.extended, pytest.mark.since((0, 35))]

HIDDEN, RANKS = 128, 2
# vLLM mixes and projects the first in one kernel. The workspace takes the last in no launches.
FEW, MANY, TOO_MANY = 32, 33, 1100
SMALL_WORKSPACE = {"FIAR_BACKEND": "host", "FIAR_MAX_WORKSPACE": "32KiB"}


def stand_in_for_cuda(rank):
    """`host` then claims every pattern, and carries out the steps as their references."""
    HostBackend.patterns = classmethod(lambda _: pattern_names())
    AllReduce.fuses = lambda ar, pattern: bool(ar._runner.look_up(pattern).route.launches)


def run_on_each_vllm():
    from tests.vllm.device import deepseek, glm

    importlib.import_module("vllm.models.minimax_m3.nvidia.ops.finalize_allreduce_norm")
    deepseek.install()
    glm.install()

    def run(before=None):
        return hosts.on_ranks(calls.make_config(HIDDEN, RANKS), every_scenario, before=before)

    seen = {"stock": run()}
    os.environ.update(calls.ON | calls.EAGER_ON | SMALL_WORKSPACE)
    register()
    return seen | {"unfused": run(), "fused": run(stand_in_for_cuda)}


def counts_of(scenario):
    if scenario is v41_target:
        return 1, 16, 17, MANY
    if scenario is v41_on_hopper:
        return 48, 49
    if scenario in GUARDED:
        return (16, MANY) if scenario is v41_all_to_all else (MANY,)
    return (1, FEW, MANY, TOO_MANY)[: 3 if V4.get(scenario, 0) > 2 else 4]  # those are slow


def every_scenario(rank):
    from tests.vllm.device import deepseek, glm

    def patterns():
        counts = calls.counts() if "FIAR_VLLM" in os.environ else {}
        return sum((Counter({key[1]: count}) for key, count in counts.items()), Counter())

    seen, model = {}, deepseek.build(rank, HIDDEN)
    models = {
        v41_target: deepseek.build(rank, HIDDEN, is_v41=True),
        **dict.fromkeys((glm_target, glm_read_by_a_drafter), glm.build(rank, HIDDEN)),
    }
    others = minimax, v41_target, v41_on_hopper, v41_on_ampere, v41_batch_invariant
    for scenario in *V4, *V41, *GUARDED, *others:
        for tokens in counts_of(scenario):
            before = patterns()
            deepseek.launches.clear()
            result = scenario(rank, tokens, models.get(scenario, model))
            seen[scenario, tokens] = SimpleNamespace(
                result=result, calls=patterns() - before, launches=Counter(deepseek.launches)
            )
    return seen


@pytest.fixture(scope="module")
def seen(host):
    return host.run(run_on_each_vllm)


def minimax(rank, tokens, _):
    from vllm.models.minimax_m3.nvidia.model import MiniMaxM3DecoderLayer
    from vllm.models.minimax_m3.nvidia.ops import finalize_allreduce_norm

    finalize_allreduce_norm._fused_moe_finalize = lambda *_: None  # a Blackwell kernel
    kernels = []
    for dtype, scale in (torch.float32, 1.0), (torch.bfloat16, 1.0), (torch.float32, 2.0):
        case = Finalize(rank, RANKS, tokens, HIDDEN, dtype)
        case.moe_output.routed_scaling_factor, residual = scale, case.residual.clone()
        norm = SimpleNamespace(weight=case.weight, variance_epsilon=EPS)
        layer = SimpleNamespace(input_layernorm=norm)
        result = MiniMaxM3DecoderLayer.forward_input_norm(layer, case.moe_output, residual)
        if result:
            case.check(*result)
        assert torch.equal(residual, case.residual)
        kernels.append("fiar" if result else "vllm")
    return kernels


@pytest.mark.parametrize("tokens", [1, FEW, MANY])
def test_minimax_finalizes_in_fiars_call_unless_it_scales_the_experts(seen, tokens):
    for rank in seen["fused"]:
        assert rank[minimax, tokens].result == ["fiar", "fiar", "vllm"]
        assert rank[minimax, tokens].calls == {"moe+mxfp8": 2}


@pytest.mark.parametrize(("vllm", "tokens"), [("unfused", 1), ("fused", TOO_MANY)])
def test_minimax_keeps_its_kernel_where_fiar_would_take_more_launches(seen, vllm, tokens):
    assert seen[vllm][0][minimax, tokens].result == ["vllm"] * 3


def inputs(tokens):
    return torch.zeros(tokens, dtype=torch.long), torch.arange(tokens)


def v4_target(rank, tokens, model, aux_layers=()):
    model.aux_hidden_state_layers, model.norm = aux_layers, torch.nn.Identity()
    return model(*inputs(tokens), None, eighths(0, "cpu", tokens, STREAMS, HIDDEN))


def v4_target_read_by_a_drafter(rank, tokens, model):
    return v4_target(rank, tokens, model, aux_layers=(1, 3))


def v4_dspark(rank, tokens, model):
    from vllm.models.deepseek_v4.nvidia.dspark import DSparkDeepseekV4Model

    return DSparkDeepseekV4Model.forward(model, *inputs(tokens), eighths(0, "cpu", tokens, HIDDEN))


def v4_mtp(rank, tokens, model):
    from vllm.models.deepseek_v4.nvidia.mtp import DeepSeekV4MultiTokenPredictorLayer

    layer = model.layers[0]
    model.mtp_block, model.enorm, model.hnorm = layer, layer.attn_norm, layer.attn_norm
    model.h_proj = model.e_proj = torch.nn.Identity()
    states = eighths(0, "cpu", tokens, STREAMS * HIDDEN), eighths(1, "cpu", tokens, HIDDEN)
    return DeepSeekV4MultiTokenPredictorLayer.forward(model, *inputs(tokens), *states)


def glm_target(rank, tokens, model, aux_layers=()):
    model.aux_hidden_state_layers = aux_layers
    return model(*inputs(tokens), None, eighths(0, "cpu", tokens, HIDDEN))


def glm_read_by_a_drafter(rank, tokens, model):
    return glm_target(rank, tokens, model, aux_layers=(1, 3))


V4 = {  # the models that mix as V4 does, by their sums
    v4_target: 6,
    v4_target_read_by_a_drafter: 6,
    v4_dspark: 6,
    v4_mtp: 2,
    glm_target: 6,
    glm_read_by_a_drafter: 6,
}


def v41_target(rank, tokens, model):
    """As in a full graph, whose projections are on a side stream up to 16 tokens."""
    model.aux_hidden_state_layers, model.norm = (1,), torch.nn.Identity()
    with mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True):
        return model(*inputs(tokens), None, eighths(0, "cpu", tokens, STREAMS, HIDDEN))


@pytest.mark.parametrize(("tokens", "mixes"), [(1, 6), (16, 6), (17, 1), (MANY, 6)])
def test_v41_joins_each_mix_that_is_a_kernel_apart(seen, tokens, mixes):
    stock, unfused, own = (each[0][v41_target, tokens] for each in seen.values())
    assert (stock.launches["mix"], own.launches["mix"]) == (mixes, 0)
    assert own.calls == Counter(hyper=mixes, sum=6 - mixes)
    assert (unfused.launches, unfused.calls) == (stock.launches, {"sum": 6})


V41_OPS = "models.deepseek_v41.nvidia.ops.mhc"


def v41_on_hopper(rank, tokens, _):
    """Without vLLM's own fused all-reduce, as below TP8."""
    from vllm.models.deepseek_v41.nvidia.ops import mhc

    return deployed(
        rank,
        tokens,
        ("models.deepseek_v41.nvidia.model.supports_mhc_overlap", lambda _: False),
        (f"{V41_OPS}.ampere_mhc_max_tokens", lambda: mhc.SM90_MHC_MAX_TOKENS),
        (f"{V41_OPS}._ampere_mhc", lambda *_: False),  # kernels that need the GPU
        ("models.deepseek_v41.nvidia.model.supports_ampere_mhc_overlap", lambda _: False),
        ("models.deepseek_v41.nvidia.model.prepare_ampere_mhc", lambda _: None),
        is_v41=True,
        expert_parallel=False,
    )


@pytest.mark.parametrize(("tokens", "mixes"), [(48, 1), (49, 6)])
def test_on_hopper_v41_joins_each_mix_of_a_batch_too_large_for_its_kernels(seen, tokens, mixes):
    assert seen["fused"][0][v41_on_hopper, tokens].calls == Counter(hyper=mixes, sum=6 - mixes)


def v41_last_layer(rank, tokens, _):
    from vllm.models.deepseek_v41.nvidia.model import DeepseekV4Model

    case = Mix(rank, RANKS, tokens, HIDDEN)
    model = SimpleNamespace(fuse_mhc_all_reduce=True, end_layer=1, aux_hidden_state_layers=())
    return DeepseekV4Model._collapse(model, case.x, *case.operands, {}, tokens)


def v41_engram_layer(rank, tokens, _):
    from vllm.models.deepseek_v41.nvidia.model import DeepseekV4DecoderLayer

    def engram(streams, *_):
        raise StopIteration(streams)

    engram.layer_hash_index, case = 0, Mix(rank, RANKS, tokens, HIDDEN)
    layer = SimpleNamespace(
        fuse_mhc_all_reduce=True, engram=engram, mhc_stream=None, ampere_mhc=False
    )
    streams, post, comb = case.operands
    with pytest.raises(StopIteration) as stop:
        DeepseekV4DecoderLayer.forward(layer, case.x, *[None] * 3, post, comb, streams, case.x)
    return stop.value.value


def v41_dspark(rank, tokens, _):
    from vllm.models.deepseek_v41.nvidia.dspark import DSparkDeepseekV4Model

    case = Mix(rank, RANKS, tokens, HIDDEN)
    model = SimpleNamespace(
        layers=[lambda *_, **__: (case.x, *case.operands, "pre", None)],
        **{"fuse_mhc_all_reduce": True, "use_sequence_parallel": False, "use_mega_gate": False},
        hc_mult=STREAMS,
    )
    return DSparkDeepseekV4Model.forward(model, *inputs(tokens), case.x)


def v41_specialised_decode(rank, tokens, _):
    from vllm.models.deepseek_v41.nvidia.specialized_decode.boundary import boundary

    case, boundaries = Mix(rank, RANKS, tokens, HIDDEN), object.__new__(boundary.Boundaries)
    state = boundary.BoundaryState(*case.operands, None, case.x)
    boundaries._reduce = lambda *_: ("its own fused kernel", None)
    assert boundaries.post_only(state, fuse_partial=True) == "its own fused kernel"
    return boundaries.post_only(state)


V41 = v41_last_layer, v41_engram_layer, v41_dspark, v41_specialised_decode


@pytest.mark.parametrize("vllm", ["unfused", "fused"])
@pytest.mark.parametrize("scenario", [*V4, *V41, v41_target, v41_on_hopper])
def test_each_model_gives_stocks_results(seen, vllm, scenario):
    for tokens in counts_of(scenario):
        stock, *ranks = (each[scenario, tokens].result for each in (seen["stock"][0], *seen[vllm]))
        torch.testing.assert_close(ranks[0], ranks[1], rtol=0, atol=0)
        torch.testing.assert_close(ranks[0], stock, rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize("scenario", [*V4, *V41])
def test_each_separate_mix_joins_its_sum_and_nothing_is_sent_twice(seen, scenario):
    stock, own = (seen[each][0][scenario, MANY] for each in ("stock", "fused"))
    sums = V4.get(scenario, 1)
    assert stock.launches["mix"] >= sums
    assert own.calls == {"hyper": sums}
    assert own.launches == Counter(project=stock.launches["project"])


@pytest.mark.parametrize(
    ("scenario", "mixes"),
    [
        (v4_target, 1),
        (v4_target_read_by_a_drafter, 2),
        (v4_mtp, 1),
        (glm_target, 1),
        (glm_read_by_a_drafter, 2),
    ],
)
def test_a_mix_that_vllm_fuses_with_the_projection_stays_there(seen, scenario, mixes):
    stock, own = (seen[each][0][scenario, FEW] for each in ("stock", "fused"))
    assert own.calls == {"hyper": mixes, "sum": V4[scenario] - mixes}
    assert own.launches.total() == stock.launches.total() - mixes
    assert own.launches["mix and project"] == V4[scenario] - mixes


@pytest.mark.parametrize(("vllm", "tokens"), [("unfused", MANY), ("fused", TOO_MANY)])
def test_where_no_kernel_fuses_the_mix_vllms_run(seen, vllm, tokens):
    for scenario in v4_mtp, *V41:
        stock, own = (seen[each][0][scenario, tokens] for each in ("stock", vllm))
        assert own.launches == stock.launches
        assert "hyper" not in own.calls


def v41_on_ampere(rank, tokens, _):
    from vllm.models.deepseek_v41.nvidia.model import DeepseekV4Model
    from vllm.models.deepseek_v41.nvidia.ops import mhc

    model = SimpleNamespace(embed_tokens=mock.Mock(reduce_results=False))
    with mock.patch.object(mhc, "_ampere_all_reduce", mock.Mock(return_value="its own sum")):
        return DeepseekV4Model.embed_input_ids(model, None)


def test_on_ampere_v41_keeps_its_own_sum(seen):
    assert seen["fused"][0][v41_on_ampere, 1].result == "its own sum"


def v41_batch_invariant(rank, tokens, _):
    from fiar.engines.vllm import worker

    if "FIAR_VLLM" in os.environ:
        invariant = replace(worker.attachment().deployment, batch_invariant=True)
        with mock.patch.object(worker.attachment(), "deployment", invariant):
            v41_last_layer(rank, tokens, _)


def test_batch_invariance_leaves_the_mix_to_vllm(seen):
    assert seen["fused"][0][v41_batch_invariant, 1].launches == {"mix": 1}


@contextmanager
def patched(*patches):
    """Each is a name in vLLM and its value."""
    with ExitStack() as stack:
        for name, value in patches:
            stack.enter_context(mock.patch(f"vllm.{name}", value))
        yield


def deployed(rank, tokens, *patches, is_v41=False, expert_parallel=True):
    from tests.vllm.device import deepseek

    with patched(*patches):
        model = deepseek.build(rank, HIDDEN, is_v41, expert_parallel)
        return (v41_target if is_v41 else v4_target)(rank, tokens, model)


def deployed_glm(rank, tokens, *patches, change=lambda layer: None):
    from tests.vllm.device import glm

    with patched(*patches):
        model = glm.build(rank, HIDDEN)
        for layer in model.layers:
            change(layer)
        return glm_target(rank, tokens, model)


# What data parallelism, which takes more ranks, would switch on.
SEQUENCE_PARALLEL = "models.deepseek_v4.nvidia.model._use_sequence_parallel", lambda _: True
ALL_TO_ALL = (
    ("model_executor.layers.fused_moe.config.FusedMoEParallelConfig.use_all2all_kernels", True),
    ("model_executor.layers.fused_moe.runner.moe_runner.MoERunner._fused_output_is_reduced", True),
)


def v4_expert_parallel(rank, tokens, _):
    return deployed(rank, tokens)


def v4_sequence_parallel(rank, tokens, _):
    return deployed(rank, tokens, SEQUENCE_PARALLEL)


def v4_all_to_all(rank, tokens, _):
    return deployed(rank, tokens, *ALL_TO_ALL)


def v41_all_to_all(rank, tokens, _):
    return deployed(rank, tokens, *ALL_TO_ALL, is_v41=True)


def weight_prefetching():
    from vllm.model_executor.offloader import PrefetchOffloader

    offloader = PrefetchOffloader(group_size=2, num_in_group=1, prefetch_step=1)
    offloader._wait_for_layer = offloader._start_prefetch = lambda index: None
    in_use = "model_executor.offloader.base._instance", offloader
    no_copies = "model_executor.offloader.prefetch._ModuleOffloader", mock.Mock()
    return in_use, no_copies


def v4_prefetching_weights(rank, tokens, _):
    return deployed(rank, tokens, *weight_prefetching(), expert_parallel=False)


def v41_whole_drafter(rank, tokens, _):
    from tests.vllm.device import deepseek

    drafter = deepseek.build_v41_drafter(rank, HIDDEN)
    return drafter(*inputs(tokens), eighths(0, "cpu", tokens, HIDDEN))


def v41_with_mega_mhc(rank, tokens, _):
    mega = f"{V41_OPS}.can_use_mega_mhc", lambda *_: True
    kernel = f"{V41_OPS}.mhc_shifted_post_pre_deep_gemm", mega_mhc_v41
    return deployed(rank, tokens, mega, kernel, is_v41=True, expert_parallel=False)[0]


def mega_mhc_v41(x, residual, pre_mix, post, comb, *_):
    return residual + x[:, None], post, comb, x, pre_mix


def v41_with_amperes_projection(rank, tokens, _):
    splits = f"{V41_OPS}.ampere_projection_splits", lambda: (8,)
    return deployed(rank, tokens, splits, is_v41=True, expert_parallel=False)


def glm_sequence_parallel(rank, tokens, _):
    return deployed_glm(rank, tokens, ("config.ParallelConfig.use_sequence_parallel_moe", True))


def glm_mtp(rank, tokens, _):
    return deployed_glm(rank, tokens, change=lambda layer: setattr(layer, "is_mtp_layer", True))


def glm_all_to_all(rank, tokens, _):
    return deployed_glm(rank, tokens, *ALL_TO_ALL)


def glm_prefetching_weights(rank, tokens, _):
    return deployed_glm(rank, tokens, *weight_prefetching())


def glm_with_lora(rank, tokens, _):
    from vllm.lora.layers import RowParallelLinearWithLoRA

    def wrap(layer):
        base = layer.self_attn.o_proj
        layer.self_attn.o_proj = wrapper = RowParallelLinearWithLoRA(base)
        wrapper.apply = lambda x, bias=None: base.quant_method.apply(base, x)  # with no adapter

    return deployed_glm(rank, tokens, change=wrap)


def glm_with_mega_mhc(rank, tokens, _):
    def switch_on(layer):
        layer.use_mega_mhc, layer.mega_mhc_min_tokens = True, tokens
        layer.hc_attn_fn_split = layer.hc_ffn_fn_split = torch.empty(0)

    def kernel(x, residual, post, comb, *_):
        return residual + x[:, None], post, comb, x

    name = "mhc_fused_post_pre_flashinfer_mega"
    with mock.patch.object(torch.ops.vllm, name, kernel, create=True):
        return deployed_glm(rank, tokens, change=switch_on)


def glm_then_its_sublayers(rank, tokens, _):
    """As the specialised decode calls them, which expects their sums."""
    layers, x = [], eighths(0, "cpu", tokens, HIDDEN)
    deployed_glm(rank, tokens, change=layers.append)
    return [(each.self_attn(x, None), each.mlp(x)) for each in layers]


GUARDED = {  # by how many of their six mixes may join a sum
    v4_expert_parallel: 6,
    v4_sequence_parallel: 0,
    v4_all_to_all: 3,
    v4_prefetching_weights: 3,
    v41_all_to_all: 0,
    v41_whole_drafter: 6,
    v41_with_mega_mhc: 1,
    v41_with_amperes_projection: 1,
    glm_sequence_parallel: 0,
    glm_mtp: 0,
    glm_all_to_all: 4,
    glm_prefetching_weights: 3,
    glm_with_lora: 3,
    glm_with_mega_mhc: 1,
    glm_then_its_sublayers: 6,
}


@pytest.mark.parametrize("scenario", GUARDED)
def test_a_sum_is_deferred_only_where_the_mix_is_next_to_need_it(seen, scenario):
    ranks = zip(seen["stock"], seen["fused"], strict=True)
    for (stock, own), tokens in itertools.product(ranks, counts_of(scenario)):
        results = own[scenario, tokens].result, stock[scenario, tokens].result
        torch.testing.assert_close(*results, rtol=2**-6, atol=2**-7)
        assert own[scenario, tokens].calls["hyper"] == GUARDED[scenario]

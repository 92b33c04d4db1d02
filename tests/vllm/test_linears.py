"""fiar's GEMM in vLLM's linear layers. The kernel, its timing and the capture are stand-ins."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fiar.gemm import kernel, tuning
from fiar.gemm.vendor import vendor_gemm
from tests.vllm import calls
from tests.vllm.calls import ON
from tests.vllm.device import engine, models
from tests.vllm.device.host import JobFailed, folder, on_ranks
from tests.vllm.test_engine import assert_same_logprobs
from tests.vllm.test_quantised_engine import generate_in_fp8
from tests.vllm_gpu import models as checkpoints

pytestmark = pytest.mark.since((0, 36))


def stand_in_for_the_kernel(gain_us=lambda operands, chain: 1.0):
    """Returns the (tokens, chain) of each timing, and the tokens of each launch."""
    timed, launched = [], []

    def measure(operands, chain, may_time=True):
        expected = vendor_gemm(operands)
        torch.testing.assert_close(chain.vendor(operands), expected, atol=0.05, rtol=0.05)
        timed.append((operands.tokens, chain))
        return tuning.Timing("a tiling", gain_us(operands, chain))

    def launch(operands, tiling, loads_early, out):
        launched.append(operands.tokens)
        out.copy_(vendor_gemm(operands))

    kernel.takes, kernel.compile_all_buckets = lambda operands: True, lambda operands: None
    tuning.measure, kernel.launch = measure, launch
    return timed, launched


def load_model():
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    return get_model(vllm_config=get_current_vllm_config()).model.layers[0]


def in_mode(rank, mode, function):
    from vllm.config import get_current_vllm_config

    get_current_vllm_config().additional_config["fiar"]["gemm"] = mode  # as if there were graphs
    with torch.inference_mode():
        return function()


def run_in_mode(host, function, mode="auto"):
    return run_on_both(host, function, mode)[0]


def run_on_both(host, function, mode="auto"):
    settings = {"hidden": 512, "tp": 2, "layers": 2, "load_format": "dummy"}
    env = ON | {"FIAR_BACKEND": "host"}
    return host.run(calls.run_on_ranks, settings, in_mode, mode, function, env=env)


def set_capturing(is_capturing):
    from fiar.vllm import linear_op

    linear_op.is_capturing = lambda: is_capturing


def warm_up_capture_and_serve():
    from fiar.vllm import linears

    timed, launched = stand_in_for_the_kernel(lambda operands, _: 9.0 - operands.tokens)
    layer = load_model().mlp.gate_up_proj
    layer.weight.data.normal_()

    def run():
        del timed[:], launched[:]
        for tokens in 4, 16, 65:
            x = torch.randn(tokens, 512).bfloat16()
            torch.testing.assert_close(layer(x)[0], x @ layer.weight.T)
        return [tokens for tokens, _ in timed], [*launched]

    def start():
        warm_up = run()
        set_capturing(True)
        return warm_up, run()[1]

    warm_up, captured = linears.warm_up(start)
    set_capturing(False)
    return warm_up, captured, run(), calls.stats()["linear_layers"]


def test_warm_up_times_it_and_only_a_graph_runs_it_where_it_won(host):
    warm_up, captured, served, kinds = run_in_mode(host, warm_up_capture_and_serve)
    assert (warm_up, captured, served) == (([4, 16], []), [4], ([], []))
    assert [(kind["layers"], kind["fiar_tokens"]) for kind in kinds] == [
        (2, [8] * (index == 2)) for index in range(4)
    ]
    assert "of 8 linear layers beside an all-reduce, 2 take fiar's GEMM and 6 keep" in host.log


def capture_with_opposite_timings():
    from vllm.distributed import get_tp_group

    group = get_tp_group()
    _, launched = stand_in_for_the_kernel(lambda *_: 1.0 if group.rank_in_group else -1.0)
    layer = load_model().mlp.gate_up_proj
    set_capturing(True)
    for tokens, first in (4, 0), (16, 1):
        for rank in first, 1 - first:
            if rank == group.rank_in_group:
                layer(torch.randn(tokens, 512).bfloat16())
            group.barrier()
    return launched


def test_all_ranks_take_the_gemm_that_the_first_found_faster(host):
    assert run_on_both(host, capture_with_opposite_timings) == [[16], [16]]


def serve_a_count_that_warm_up_missed():
    from fiar.vllm import linears

    measure = tuning.measure
    timed, launched = stand_in_for_the_kernel()
    tuning.measure, tuning._fastest, torch.cuda.device = measure, tuning.measure, nullcontext
    layer = load_model().mlp.gate_up_proj
    linears.warm_up(lambda: layer(torch.randn(4, 512).bfloat16()))
    for tokens in 7, 16:
        layer(torch.randn(tokens, 512).bfloat16())
    return [tokens for tokens, _ in timed], launched


def test_always_times_nothing_while_serving(host):
    assert run_in_mode(host, serve_a_count_that_warm_up_missed, "always") == ([4], [4, 7])


def behind_a_call():
    from fiar.vllm import worker

    timed, _ = stand_in_for_the_kernel()
    layer, live = load_model(), worker.workspace()
    route_of = live.route_of
    live.route_of = lambda *call: replace(route_of(*call), backend="cuda")

    def follows_call(between):
        case = calls.Case(4, 512)
        case.call_op()
        layer.mlp.gate_up_proj(between(case.x))
        return timed[-1][1].follows_call

    return follows_call(lambda x: x), follows_call(torch.clone)


def test_a_layer_right_behind_a_call_is_timed_so(host):
    assert run_in_mode(host, behind_a_call) == (True, False)


def run_a_moe_layer():
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)
    moe = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_experts": 4}
    moe |= {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 192}
    model = models.qwen3(folder(), 512, **moe)
    arguments = models.engine_arguments(model, 2, load_format="dummy")
    config = EngineArgs(**arguments).create_engine_config()
    return on_ranks(config, in_mode, "always", attention_and_shared_expert)[0]


def attention_and_shared_expert():
    _, launched = stand_in_for_the_kernel()
    layer = load_model()
    attention, expert = layer.self_attn, layer.mlp.shared_expert
    for linear in attention.qkv_proj, attention.o_proj, expert.gate_up_proj, expert.down_proj:
        linear(torch.randn(4, linear.weight.shape[1]).bfloat16())
    return launched


@pytest.mark.release
def test_a_moe_models_attention_and_shared_experts_take_it(host):
    assert host.run(run_a_moe_layer, env=ON | {"FIAR_BACKEND": "host"}) == [4] * 4


def mode_and_key(more):
    config = calls.make_config(512, 2, **more)
    return config.additional_config["fiar"]["gemm"], calls.config_key(config)


def test_what_switches_it_off_is_in_the_cache_key(host):
    always = ON | {"FIAR_GEMM": "always"}
    mode, key = host.run(mode_and_key, {}, env=always)
    assert mode == "always"
    for more, env in (
        ({}, {"FIAR_GEMM": "off"}),
        ({}, {"FIAR_GEMM": "auto"}),  # with no CUDA graphs
        ({}, calls.INVARIANT),
        ({}, {"STAND_IN_CAPABILITY": "8.0"}),
        ({"cpu_offload_gb": 1}, {}),
        ({"offload_group_size": 2}, {}),
    ):
        mode, other_key = host.run(mode_and_key, more, env=always | env)
        assert (mode, other_key != key) == ("off", True), (more, env)
    with pytest.raises(JobFailed, match="FIAR_GEMM must be auto, off or always, not 'fast'"):
        host.run(mode_and_key, {}, env=ON | {"FIAR_GEMM": "fast"})


def generate(arguments, is_fp8=False):
    stand_in_for_the_kernel()
    return generate_in_fp8(arguments) if is_fp8 else engine._generate(arguments, ["fiar_stats"])


@pytest.mark.release
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("form", ["bf16", "block", "token"])
def test_a_compiled_engine_takes_it_in_every_layer_and_from_the_cache(host, form):
    drafter = None
    if form == "bf16":  # a layer each, where the others have two
        model, drafter = (models.qwen3(host.folder, width, weights=True) for width in (256, 512))
    else:
        model = Path(host.folder, f"gemm-{form}")
        getattr(checkpoints, f"qwen3_{form}_fp8")(256).save(model)
    arguments = models.engine_arguments(
        str(model), 2, drafter=drafter, max_tokens=128, max_num_seqs=1
    )
    env = ON | {"FIAR_BACKEND": "host", "FIAR_GEMM": "always"}
    cold = host.run(generate, arguments, form != "bf16", env=env)
    assert "linear layers beside an all-reduce" in host.log
    kinds = cold["fiar_stats"][0]["linear_layers"]
    assert sum(kind["layers"] for kind in kinds if {8, 64} <= {*kind["fiar_tokens"]}) == 8
    warm = host.run(generate, arguments, form != "bf16", env=env)
    assert "Directly load AOT compilation" in host.log
    assert warm == cold
    off = host.run(generate, arguments, form != "bf16", env=env | {"FIAR_GEMM": "off"})
    assert off["fiar_stats"][0]["linear_layers"] == []
    assert off["fiar_stats"][0]["calls"] == cold["fiar_stats"][0]["calls"]  # all is still fused
    if form == "bf16":
        assert_same_logprobs(engine.Run("", cold), engine.Run("", off))

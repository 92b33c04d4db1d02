"""The pass's token bound: in the compile ranges, the pass, the graph and the cache keys."""

import pickle

import pytest
import torch

from tests.vllm import calls
from tests.vllm.calls import INVARIANT, ON, extended, release


def endpoints_and_bound(settings):
    config = calls.make_config(**settings)
    before = list(config.compilation_config.compile_ranges_endpoints)
    configs = [config, pickle.loads(pickle.dumps(config))]
    if config.speculative_config:
        configs.append(calls.drafter_config(config))
    assert all(config.compilation_config.compile_ranges_endpoints == before for config in configs)
    [bound] = {config.additional_config["fiar"]["fusion_tokens"] for config in configs}
    return before, bound


@pytest.mark.parametrize(
    ("settings", "endpoints", "bound"),
    [
        ({"hidden": 7168, "max_tokens": 8192}, [2340, 8192], 2340),
        ({"hidden": 7168, "drafter": 1024, "max_tokens": 8192}, [2340, 8192], 2340),
        ({"hidden": 4096, "drafter": 7168, "limit_mib": 1}, [128, 2048], 128),
        ({"hidden": 7168, "drafter": 1024, "limit_mib": 1}, [512, 2048], 512),
        ({"hidden": 7168, "limit_mib": 16}, [1170, 2048], 1170),
        ({"hidden": 4096, "limit_mib": 0.5}, [64, 2048], 64),
        ({"hidden": 4096, "limit_mib": 64}, [2048], 2048),
        ({"hidden": 4096, "drafter": 7168, "limit_mib": 0.01}, [1, 2048], 1),
        ({"hidden": 4096, "limit_mib": 0.001}, [2048], None),
        ({"hidden": 4096, "passes": {"fuse_allreduce_rms": False}}, [2048], None),
        ({"hidden": 4096, "enforce_eager": True}, [2048], None),
        ({"hidden": 4096, "tp": 1}, [2048], None),
    ],
    ids=str,
)
def test_target_and_drafter_share_one_bound_and_its_range(host, settings, endpoints, bound):
    assert host.run(endpoints_and_bound, {"tp": 8} | settings, env=ON) == (endpoints, bound)


def rewrite(layer, operands, passes):
    from torch._inductor.pattern_matcher import fwd_only
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode() as mode:
        module = fwd_only(layer, [mode.from_tensor(tensor) for tensor in operands])
        for graph_pass in passes:
            graph_pass(module.graph)
    module.recompile()
    return module


def token_bounds(module):
    """The `max_token_num` of each fused op."""
    nodes = module.graph.nodes
    return [node.kwargs["max_token_num"] for node in nodes if "max_token_num" in node.kwargs]


def rewrite_and_run(fusion, tokens, hidden):
    from vllm import ir

    def layer(x, residual, weight):
        total = calls.tp_group().all_reduce(x)
        return ir.ops.fused_add_rms_norm(total, residual, weight, calls.EPS)

    case = calls.Case(tokens, hidden)
    operands = case.x, case.residual, case.weight
    module = rewrite(layer, operands, [fusion])
    case.check(*module(*operands))
    return token_bounds(module)


def both_passes(rank):
    from vllm.config import get_current_vllm_config

    target = get_current_vllm_config()
    seen = []
    for config, hidden in (target, 512), (calls.drafter_config(target), 4096):
        fusion = calls.make_pass(config)
        seen.append((calls.fused_ranges(fusion, config), rewrite_and_run(fusion, 256, hidden)))
    return seen, calls.routes()


@pytest.mark.parametrize(
    ("env", "drafter_route"),
    [
        release({}, "twoshot"),
        ({"FIAR_MAX_WORKSPACE": "2MiB"}, "chunked"),
        release({"FIAR_BACKEND": "host", "FIAR_MAX_WORKSPACE": "64KiB"}, "collective"),
    ],
    ids=str,
)
def test_the_workspace_changes_the_route_and_never_the_graph(host, env, drafter_route):
    settings = {"hidden": 512, "tp": 2, "drafter": 4096, "limit_mib": 0.25}
    seen, routes = host.run(calls.run_on_ranks, settings, both_passes, env=ON | env)[0]
    assert seen == [([(1, 256)], [256])] * 2
    assert (4096, "norm", drafter_route) in routes


def layers_with_reshapes():
    from vllm import ir

    def flattened_after_the_add(x, residual, weight):
        added = residual + calls.tp_group().all_reduce(x)
        return ir.ops.rms_norm(added.flatten(0, 1), weight, calls.EPS).unsqueeze(0), added

    def flattened_experts(x, residual, weight):
        added = residual + calls.tp_group().all_reduce(x.flatten(0, 1)).view_as(residual)
        return ir.ops.rms_norm(added, weight, calls.EPS), added

    def normalised_by_halves(x, residual, weight):
        added = residual + calls.tp_group().all_reduce(x)
        return ir.ops.rms_norm(added.view(-1, 128), weight[:128], calls.EPS), added

    return flattened_after_the_add, flattened_experts, normalised_by_halves


def fusions_across_reshapes(rank):
    from vllm.compilation.passes.fusion.add_rms_fusion import AddRMSNormFusionPass
    from vllm.config import get_current_vllm_config

    passes = AddRMSNormFusionPass(get_current_vllm_config()), calls.make_pass()
    fusions = []
    for layer in layers_with_reshapes():
        case = calls.Case(1, 5, 256)
        operands = case.x, case.residual, case.weight
        expected, module = layer(*operands), rewrite(layer, operands, passes)
        torch.testing.assert_close(module(*operands), expected, rtol=2**-6, atol=0)
        fusions.append(len(token_bounds(module)))
    return fusions


@pytest.mark.parametrize(
    ("env", "fusions"), [extended(ON, [1, 1, 0]), release({}, [0, 0, 0])], ids=["fiar", "stock"]
)
def test_a_reshape_that_keeps_the_rows_does_not_stop_the_fusion(host, env, fusions):
    settings = {"hidden": 256, "tp": 2}
    assert host.run(calls.run_on_ranks, settings, fusions_across_reshapes, env=env)[0] == fusions


def bound_by_default(settings):
    config = calls.make_config(4096, 8, max_tokens=8192, **settings)
    return config.additional_config["fiar"]["fusion_tokens"]


@pytest.mark.parametrize(
    ("settings", "bound"),
    [
        ({"passes": {"fuse_allreduce_rms": None}}, 8192),
        ({"passes": {"fuse_allreduce_rms": False}}, None),
        ({"limit_mib": 1}, None),
    ],
    ids=str,
)
def test_under_batch_invariance_the_pass_fuses_every_batch_or_none(host, settings, bound):
    assert host.run(bound_by_default, settings, env=ON | INVARIANT) == bound


def bound_with_rows_of_a_speculator():
    from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

    SpeculatorConfig.max_num_target_forward_tokens = lambda _, tokens, seqs: tokens + 32 * seqs
    return endpoints_and_bound({"hidden": 4096, "tp": 8, "drafter": 4096})


@pytest.mark.since((0, 36))
def test_the_bound_covers_rows_that_a_speculator_adds_to_the_largest_batch(host):
    assert host.run(bound_with_rows_of_a_speculator, env=ON | INVARIANT) == ([2112], 2112)


def keys(settings):
    """vLLM's key, and the part of it that is fiar's."""
    config = calls.make_config(**settings)
    return calls.config_key(config), dict(config.additional_config.get("fiar", {}))


def test_every_input_of_the_bound_is_in_the_cache_key(host):
    base = {"hidden": 4096, "tp": 8, "drafter": 7168}
    key, stamp = host.run(keys, base, env=ON)
    assert stamp | {"version": None} == {
        "version": None,
        "fusion_tokens": 2048,
        "fusion_bytes": 1 << 20,
        "dtype": "bfloat16",
        "target_hidden": 4096,
        "drafter_hidden": 7168,
        "drafter_method": "draft_model",
        "max_num_batched_tokens": 2048,
        "has_microbatches": False,
        "gemm": "off",
    }
    others = [
        host.run(keys, base)[0],  # without the plugin
        host.run(keys, base | {"drafter": 8192}, env=ON)[0],
        host.run(keys, base, env=ON | {"STAND_IN_CAPABILITY": "9.0"})[0],
    ]
    assert len({key, *others}) == 4
    capped = ON | {"FIAR_BACKEND": "host", "FIAR_MAX_WORKSPACE": "2MiB"}
    assert host.run(keys, base, env=capped)[0] == key


def pass_uuids(rank):
    from vllm.compilation.passes.inductor_pass import InductorPass

    other = calls.make_config(4096, 2, limit_mib=1)
    passes = [calls.make_pass(), calls.make_pass(), calls.make_pass(other)]
    return [graph_pass.uuid() for graph_pass in passes], InductorPass.uuid(passes[0])


@pytest.mark.extended
def test_the_bound_is_in_inductors_cache_key(host):
    settings = {"hidden": 4096, "tp": 2}
    (first, same, other), stock = host.run(calls.run_on_ranks, settings, pass_uuids, env=ON)[0]
    assert first == same
    assert len({first, other, stock}) == 3


def pass_of_no_tokens(rank):
    return calls.fused_ranges(calls.make_pass())


@pytest.mark.extended
def test_a_limit_below_one_token_fuses_nothing(host):
    settings = {"hidden": 4096, "tp": 2, "limit_mib": 0.001}
    assert host.run(calls.run_on_ranks, settings, pass_of_no_tokens, env=ON)[0] == []


def users_settings():
    theirs = {"theirs": 1}
    config = calls.make_config(4096, 8, limit_mib=1, additional_config=theirs)
    config.compilation_config.compile_ranges_endpoints = [16, 500]
    config.__post_init__()
    return (
        theirs,
        sorted(config.additional_config),
        config.compilation_config.compile_ranges_endpoints,
    )


def test_the_users_own_endpoints_and_additional_config_are_kept(host):
    expected = {"theirs": 1}, ["fiar", "theirs"], [16, 128, 500, 2048]
    assert host.run(users_settings, env=ON) == expected

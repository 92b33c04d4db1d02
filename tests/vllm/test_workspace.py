"""The workspace in a worker: its size, its backend, and its life."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch

from fiar.capacity import LAYOUTS
from tests.vllm import calls
from tests.vllm.calls import EAGER_OFF, EAGER_ON, INVARIANT, ON, extended, release
from tests.vllm.device import RELEASE, ROOT, models
from tests.vllm.device.host import JobFailed

SMALL = {"hidden": 1024, "tp": 2}
NO_MULTICAST = {"STAND_IN_MULTICAST": "0"}


def run(host, scenario, env, settings=SMALL):
    return host.run(calls.run_on_ranks, settings, scenario, env=env)


def use_it(rank):
    calls.check_sum(3, 1024)
    return calls.stats()


@pytest.mark.extended
def test_the_allocation_is_what_fiar_plan_prints_and_the_docs_show_its_line(host):
    settings = {"hidden": 4096, "tp": 8, "drafter": 7168, "max_tokens": 8192}
    stats = run(host, use_it, ON | EAGER_ON, settings)[0]
    target, drafter = (models.qwen3(host.folder, hidden) for hidden in (4096, 7168))
    flags = "--tp 8 --spec-tokens 3 --max-num-seqs 2 --max-num-batched-tokens 8192 --json"
    flags += f" --eager-flashinfer --vllm-version {RELEASE[0]}.{RELEASE[1]}"
    command = [sys.executable, "-m", "fiar", "plan", target, "--draft", drafter, *flags.split()]
    plan = json.loads(subprocess.check_output(command))
    [serving] = [option for option in plan["candidates"] if option["backend"] == stats["backend"]]
    assert stats["allocation_bytes"] == serving["allocation_bytes"]
    planned = [(size["hidden"], size["planned_tokens"]) for size in stats["widths"]]
    assert planned == [(demand["hidden"], demand["max_tokens"]) for demand in plan["demands"]]

    [line] = [line[line.index("fiar: ") :] for line in host.log.splitlines() if "fiar: b" in line]
    if RELEASE >= (0, 36):  # older ones send less through FlashInfer
        assert line in (ROOT / "docs" / "vllm.md").read_text()


def sizes_that_stock_sends(rank):
    """Each that vLLM admits, with FlashInfer's own choice of strategy, against fiar's route."""
    from flashinfer.comm.trtllm_mnnvl_ar import MNNVLAllreduceFusionStrategy as Strategy

    group, workspace = calls.tp_group(), calls.get_workspace(1, 8)
    limit_bytes = group.device_communicator.fi_ar_comm.max_workspace_size
    slower, checked = [], 0
    for hidden in 1024, 7168:
        for tokens in range(1, min(16384, int(limit_bytes // (2 * hidden))) + 1):
            stock = Strategy.select_strategy(group.world_size, tokens, hidden, torch.bfloat16)
            checked += 1
            if workspace.route(tokens, hidden, torch.bfloat16).kind != stock.name.lower():
                slower.append((tokens, hidden))
        assert calls.eager_takes(tokens, hidden)
    assert not calls.eager_takes(tokens + 1, hidden)
    return slower, checked


@pytest.mark.parametrize("tp", [extended(2), release(4)])
def test_with_no_cap_every_size_that_stock_sends_is_the_same_single_launch(host, tp):
    settings = {"hidden": 1024, "tp": tp, "drafter": 7168, "max_tokens": 16384}
    slower, checked = run(host, sizes_that_stock_sends, ON | EAGER_ON, settings)[0]
    assert slower == []
    assert checked > 16384


def first_caller_is(rank, caller):
    {
        "pass": calls.make_pass,
        "eager": lambda: calls.check_sum(1, 8),
        "helper": lambda: calls.check_gemma_helper(1, 1024),
        "op": lambda: calls.check_op(1, 64, 1),
    }[caller]()
    calls.check_op(2048, 4096)
    return calls.device().allocations, calls.device().launches[-1:], calls.device().pdl[-1:]


@pytest.mark.parametrize(
    "caller", [release("pass"), extended("eager"), *map(release, ("helper", "op"))]
)
def test_it_is_the_same_whichever_caller_comes_first(host, caller):
    settings = SMALL | {"drafter": 4096}
    allocations, launch, pdl = host.run(
        calls.run_on_ranks, settings, first_caller_is, caller, env=ON | EAGER_ON
    )[0]
    assert allocations[0] == LAYOUTS["mnnvl"](2).allocation_bytes(2 * 2048 * 4096 * 2)
    assert (launch, pdl) == ([(2048, 4096, "twoshot", True)], [True])


@pytest.mark.parametrize(
    ("env", "backend"),
    [
        ({}, "mnnvl"),
        (NO_MULTICAST, "trtllm"),
        ({"VLLM_FLASHINFER_ALLREDUCE_BACKEND": "trtllm"}, "trtllm"),
        ({"VLLM_FLASHINFER_ALLREDUCE_BACKEND": "trtllm", "FIAR_BACKEND": " Host "}, "host"),
    ],
    ids=str,
)
def test_the_backend_is_vllms_choice_unless_fiar_backend_names_one(host, env, backend):
    stats = run(host, use_it, ON | EAGER_ON | env)[0]
    assert stats["backend"] == backend
    call = {"hidden": 1024, "pattern": "sum", "backend": backend, "route": "oneshot", "count": 1}
    assert stats["calls"] == [call]
    assert ("not mnnvl: it needs NVLink multicast" in host.log) == (env is NO_MULTICAST)


def test_a_named_backend_works_or_stops_the_start(host):
    with pytest.raises(JobFailed, match="backend 'mnnvl' is not usable: it needs NVLink multicast"):
        run(host, use_it, ON | EAGER_ON | NO_MULTICAST | {"FIAR_BACKEND": "mnnvl"})


def test_the_cap_holds_and_the_line_says_what_it_costs(host):
    stats = run(host, use_it, ON | {"FIAR_MAX_WORKSPACE": "5 MiB"})[0]
    assert stats["allocation_bytes"] == 4 << 20
    assert "usable tokens: 341 at width 1024 (target) of 2048 planned" in host.log


@pytest.mark.extended
def test_a_world_size_that_flashinfer_lacks(host):
    stats = run(host, use_it, ON | EAGER_ON, {"hidden": 1024, "tp": 3, "heads": 6})[0]
    assert (stats["backend"], stats["fusion_tokens"]) == ("host", None)
    assert [call["count"] for call in stats["calls"]] == [1]


@pytest.mark.extended
def test_each_pipeline_stage_sums_over_its_own_group(host):
    results = run(host, use_it, ON | EAGER_ON, SMALL | {"pipeline_parallel_size": 2, "layers": 2})
    assert [(result["rank"], len(result["calls"])) for result in results] == [
        (r, 1) for r in range(4)
    ]
    assert host.log.count("fiar: backend mnnvl, 2 ranks") == 2


def write_profile(rank, path, tunings):
    from fiar.capacity.profile import Profile, Tuning, save_profile
    from fiar.distributed.topology import describe_topology, read_topology

    group, topologies = calls.tp_group(), [None, None]
    torch.distributed.all_gather_object(topologies, read_topology(group.device), group.cpu_group)
    save_profile(Profile(describe_topology(topologies), tuple(Tuning(*t) for t in tunings)), path)


def four_sizes(rank):
    for tokens in 4, 8, 100, 200:
        calls.check_op(tokens, 1024)
    return calls.stats()


@pytest.mark.extended
def test_a_profile_sets_backend_strategy_and_cutoff_but_not_the_bound(host, tmp_path):
    path = tmp_path / "profile.json"
    env = ON | {"FIAR_PROFILE": str(path)}
    tunings = [("trtllm", 2 * 4 * 2048, 64 * 2048), ("mnnvl", None, 128 * 2048)]
    host.run(calls.run_on_ranks, SMALL, write_profile, path, tunings)
    stats = run(host, four_sizes, env)[0]
    assert (stats["backend"], stats["fusion_tokens"]) == ("trtllm", 2048)
    served = [f"{call['backend']} {call['route']}" for call in stats["calls"]]
    assert served == ["collective collective", "mnnvl oneshot", "trtllm oneshot", "trtllm twoshot"]
    assert stats["chosen_by"] == "profile"
    assert stats["routes"]["norm"] == [(64 * 2048, "trtllm"), (128 * 2048, "mnnvl")]

    host.run(calls.run_on_ranks, SMALL, write_profile, path, [("collective",), *tunings])
    assert run(host, use_it, env)[0]["reason"] == "the profile found the fallback fastest"


def sleep_and_wake(rank):
    communicator = calls.tp_group().device_communicator
    calls.check_op(3, 1024)
    workspace, seen = calls.get_workspace(3, 1024), []
    ways = [("checkpoint_prepare", "checkpoint_restore"), ("suspend", "resume")]
    for steps in ways[: 1 + hasattr(communicator, "suspend")]:
        calls.make_pass()  # and it is collected
        for step in steps:
            getattr(communicator, step)()
            seen.append({memory.mapped for memory in list(calls.device().buffers.values())[-1:]})
        calls.check_op(3, 1024)
    assert calls.get_workspace(3, 1024) is workspace
    return seen


@pytest.mark.parametrize("backend", [extended("mnnvl"), release("trtllm"), release("host")])
def test_sleep_releases_flashinfers_memory_and_wake_brings_it_back(host, backend):
    seen = run(host, sleep_and_wake, ON | {"FIAR_BACKEND": backend})[0]
    cycle = [set(), set()] if backend == "host" else [{False}, {True}]
    assert seen == cycle * (2 if RELEASE >= (0, 35) else 1)


def sleep_mode_then(rank):
    from vllm.config import get_current_vllm_config

    get_current_vllm_config().model_config.enable_sleep_mode = True  # the stand-in would refuse it
    communicator, backend = calls.tp_group().device_communicator, calls.stats()["backend"]
    communicator.checkpoint_prepare()
    is_mapped = list(calls.device().buffers.values())[-1].mapped
    communicator.checkpoint_restore()
    calls.check_op(3, 1024)
    return backend, is_mapped


def test_a_server_that_may_be_checkpointed_gets_flashinfer_in_place_of_cuda(host):
    result = run(host, sleep_mode_then, ON | {"FIAR_BACKEND": "cuda"})[0]
    assert result == ("mnnvl", False)
    assert host.log.count("fiar: not cuda: in sleep mode") == 1


def two_engines_in_turn(rank):
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    first = calls.get_workspace(1, 8)
    distributed.destroy_model_parallel()
    with set_current_vllm_config(calls.make_config(4096, 2)):
        distributed.initialize_model_parallel(2)
        calls.check_op(2048, 4096)
    return first.is_closed, calls.routes()


@pytest.mark.parametrize("env", [EAGER_ON, EAGER_OFF], ids=["eager on", "eager off"])
@pytest.mark.extended
def test_a_second_engine_in_the_process_gets_a_workspace_of_its_own(host, env):
    assert run(host, two_engines_in_turn, ON | env)[0] == (True, {(4096, "norm", "twoshot")})


def releases_early(rank):
    return calls.get_workspace(1, 8).allreduce.implementation.context.settings.release_early


def test_fiars_own_kernels_release_their_dependents_early(host):
    assert run(host, releases_early, ON | {"FIAR_BACKEND": "host"})[0]


def one_row_in_batches(rank):
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as helper

    torch.manual_seed(rank)
    x, residual = torch.randn(700, 1024).bfloat16(), torch.ones(700, 1024).bfloat16()
    norm, rows = calls.Case(1, 1024, weight_bias=1.0).norm_layer(), set()
    for tokens in 1, 40, 700:
        normed, _ = helper.fused_allreduce_gemma_rms_norm(
            x[:tokens].clone(), residual[:tokens], norm
        )
        rows.add(tuple(normed[0].tolist()))
    calls.check_sum(3, 1024)
    return len(rows), calls.counts(), calls.stats()["backend"]


def test_under_batch_invariance_every_batch_is_fused_on_an_exact_backend(host):
    env = ON | EAGER_ON | INVARIANT | {"FIAR_MAX_WORKSPACE": "128KiB"}
    counts = {(1024, "norm", "oneshot"): 1, (1024, "norm", "chunked"): 2}
    assert run(host, one_row_in_batches, env)[0] == (1, counts, "host")


def tokens_planned_for_a_model_with_an_encoder(language_model_only):
    from vllm.config import MultiModalConfig

    from fiar.vllm.deployment import describe

    config = calls.make_config(1024, 2, max_tokens=64)
    config.model_config.hf_config.vision_config = {"hidden_size": 512}
    config.model_config.multimodal_config = MultiModalConfig(
        language_model_only=language_model_only
    )
    return describe(config, eager_bytes=8 << 20).demands()[0].max_tokens


@pytest.mark.parametrize(("language_model_only", "tokens"), [(False, 4096), (True, 64)])
def test_no_room_is_kept_for_an_encoder_that_is_switched_off(host, language_model_only, tokens):
    job = tokens_planned_for_a_model_with_an_encoder
    assert host.run(job, language_model_only, env=ON) == tokens


def run_what_the_timing_is_given(rank):
    from fiar.patterns.rmsnorm import RmsNorm
    from fiar.serving import opening

    norms, library = [], torch.library.Library("_C", "IMPL")
    library.impl("rms_norm", lambda *_: None, "CPU")
    library.impl("fused_add_rms_norm", lambda total, *_: norms.append(total), "CPU")
    calls.tp_group().graph_capture = lambda: "vLLM's context"
    with mock.patch.object(opening, "AllReduce", wraps=opening.AllReduce) as opened:
        calls.stats()
    engine, case = opened.call_args.kwargs["fallback"], calls.Case(3, 1024)
    engine.run(case.x, RmsNorm(case.weight, case.residual, calls.EPS, 0.0))
    is_summed = [torch.equal(total, case.total) for total in norms]
    return is_summed, engine.graph_capture(case.x), calls.stats()["calls"]


def test_vllms_own_sum_is_timed_with_its_one_launch_norm_and_in_its_graphs(host):
    result = run(host, run_what_the_timing_is_given, ON | EAGER_ON)[0]
    assert result == ([True], "vLLM's context", [])

"""Where the plugin is disabled, or vLLM does not fit, the server is exactly stock."""

import sys
from types import SimpleNamespace

import pytest
import torch

from fiar.serving import source
from fiar.serving.engine import check_engines
from tests.vllm import calls
from tests.vllm.altering import alter
from tests.vllm.calls import EAGER_OFF, EAGER_ON, INVARIANT, ON, extended
from tests.vllm.device import RELEASE

SMALL = {"hidden": 1024, "tp": 2, "drafter": 512, "max_tokens": 1024}
HOPPER_TP4 = {"STAND_IN_CAPABILITY": "9.0"}  # whose limit is 2 MiB
UNFUSED = {"passes": {"fuse_allreduce_rms": False}}
PASS = "vllm.compilation.passes.fusion.allreduce_rms_fusion"
EAGER = "vllm.distributed.device_communicators.flashinfer_all_reduce"
HELPER = "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm"


def observe(rank):
    """All that the plugin could change, after some calls of each kind."""
    from vllm.config import get_current_vllm_config

    from fiar.vllm import worker

    config = get_current_vllm_config()
    worker.workspace()  # as a worker does once it has its device
    calls.check_sum(3, 1024)
    calls.check_gemma_helper(3, 1024)
    fusion = calls.make_pass()
    eager = calls.tp_group().device_communicator.fi_ar_comm
    return {
        "launches": calls.device().launches,
        "workspace": repr(type(calls.eager_module()._fi_ar_workspace)),
        "eager": eager and (eager.disabled, getattr(eager, "max_workspace_size", None)),
        "pass": (fusion.uuid(), calls.fused_ranges(fusion)),
        "fuses": config.compilation_config.pass_config.fuse_allreduce_rms,
        "ranges": list(config.compilation_config.compile_ranges_endpoints),
        "keys": [
            calls.config_key(model_config)
            for model_config in (config, calls.drafter_config(config))
        ],
    }


def run(host, settings, env, scenario=observe):
    return host.run(calls.run_on_ranks, SMALL | settings, scenario, env=env)[0]


@pytest.fixture(scope="module")
def stock(host):
    seen = run(host, {"limit_mib": 1}, EAGER_ON)
    assert (len(seen["launches"]), seen["pass"][1]) == (2, [(1, 512)])
    return seen


def test_with_no_backend_flashinfers_sums_and_fusion_run_as_in_stock(host, stock):
    assert run(host, {"limit_mib": 1}, ON | EAGER_ON | {"FIAR_MAX_WORKSPACE": "1KiB"}) == stock
    assert host.log.count("fiar: vLLM keeps its own all-reduce: not mnnvl: max_workspace") == 1


@pytest.mark.parametrize(
    ("settings", "env", "reason"),
    [
        extended(
            {"passes": {"fuse_allreduce_rms": None}},
            EAGER_ON | INVARIANT | {"FIAR_BACKEND": "mnnvl"},
            "VLLM_BATCH_INVARIANT is set",
        ),
        extended({}, EAGER_OFF | {"STAND_IN_CAPABILITY": "8.0"}, "vLLM fuses nothing at this size"),
        (
            {"disable_custom_all_reduce": True},
            EAGER_ON | {"STAND_IN_CAPABILITY": "8.0"},
            "its custom all-reduce and FlashInfer's are off",
        ),
    ],
    ids=["batch invariant", "no caller", "no peer stores"],
)
def test_where_fiar_cannot_help_it_says_why_and_changes_nothing(host, settings, env, reason):
    assert run(host, settings, env) == run(host, settings, env | ON)
    assert host.log.count(f"fiar: vLLM keeps its own all-reduce: {reason}") == 1


def backend(rank):
    return calls.stats()["backend"]


def backend_where_one_ranks_peer_test_fails():
    from vllm.distributed.device_communicators import custom_all_reduce

    def before(rank):
        custom_all_reduce.CustomAllreduce = lambda **_: SimpleNamespace(disabled=rank == 1)

    return calls.host.on_ranks(calls.make_config(**SMALL, **UNFUSED), backend, before=before)


def test_vllms_verdict_on_peer_access_holds_for_all_ranks_unless_a_backend_is_named(host):
    job, env = backend_where_one_ranks_peer_test_fails, ON | EAGER_OFF
    assert host.run(job, env=env) == [None, None]
    assert host.run(job, env=env | {"FIAR_BACKEND": "host"}) == ["host", "host"]


def test_fiar_serves_without_custom_all_reduce_where_stock_would_use_flashinfer(host):
    assert run(host, {"disable_custom_all_reduce": True}, ON, backend) == "mnnvl"


def reach_of_fusion(rank):
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as helper

    fusion, x = calls.make_pass(), torch.empty(257, 4096, dtype=torch.bfloat16)
    return (
        get_current_vllm_config().compilation_config.compile_ranges_endpoints,
        fusion.max_token_num,
        [helper._can_use_flashinfer(tensor, 4)[0] for tensor in (x[:256], x)],
    )


def with_microbatches():
    config = calls.make_config(4096, 4, 1024, enable_dbo=True)
    return calls.host.on_ranks(config, reach_of_fusion)[0]


@pytest.mark.since((0, 35))
def test_with_microbatches_fusion_ends_where_stocks_does(host):
    """Their threads take turns at each unfused all-reduce, so they must make equally many."""
    reach = [256, 2048], 256, [True, False]
    capped = {"FIAR_BACKEND": "host", "FIAR_MAX_WORKSPACE": "512KiB"}  # too small for 256 tokens
    assert host.run(with_microbatches, env=HOPPER_TP4 | ON | capped) == reach


def start_on_another_release(module, replacements, scenario):
    alter(module, replacements)
    return calls.run_on_ranks(SMALL | {"limit_mib": 1}, scenario)[0]


def test_a_required_patch_that_does_not_fit_leaves_stock_with_one_line(host, stock):
    change = EAGER, {"def _create_workspace": "def _make_workspace"}
    assert host.run(start_on_another_release, *change, observe, env=ON | EAGER_ON) == stock
    [line] = (line for line in host.log.splitlines() if "fiar: " in line)
    assert "vLLM keeps its own all-reduce: the plugin does not fit vLLM 0." in line
    assert line.endswith(f"{EAGER}._create_workspace is missing")


def start_without_a_name_that_the_plugin_imports():
    sys.modules["fiar.vllm.steps"] = None  # which is how Python marks a module as not there
    return calls.make_config(**SMALL).additional_config


def test_so_does_an_import_that_fails(host):
    assert host.run(start_without_a_name_that_the_plugin_imports, env=ON) == {}
    assert host.log.count("fiar: vLLM keeps its own all-reduce: the plugin does not fit") == 1


def patched_helper_and_backend(rank):
    return hasattr(sys.modules[HELPER]._can_use_flashinfer, "__wrapped__"), backend(rank)


def test_an_optional_group_that_does_not_fit_warns_and_is_off(host):
    change = HELPER, {"tp_size: int) -> tuple[bool": "tp_size: int, more) -> tuple[bool"}
    result = host.run(start_on_another_release, *change, patched_helper_and_backend, env=ON)
    assert result == (False, "mnnvl")
    assert host.log.count(f"It goes without hand-written fusion: {HELPER}._can_use_fl") == 1


def test_the_installed_release_fits_whole_and_is_tested():
    [fit] = check_engines()
    assert fit[2:] == (True, [], {})
    assert str(fit).startswith("the plugin fits vLLM {}.{}".format(*RELEASE))


@pytest.mark.parametrize(
    ("module", "replacements", "problem"),
    [
        ("vllm.config.vllm", {"def _set_compile_ranges": "def _"}, "_compile_ranges is missing"),
        (
            PASS,
            {"(self, config: VllmConfig)": "(self, config, width)"},
            "AllReduceFusionPass.__init__ takes (self, config, width), not (self, config)",
        ),
        (
            PASS,
            {"flashinfer_comm.allreduce_fusion(": "another_kernel("},
            "call_trtllm_fused_allreduce_norm no longer uses allreduce_fusion",
        ),
        ("vllm.config.model", {"enable_sleep_mode": "sleeps"}, "no longer uses enable_sleep_mode"),
    ],
    ids=["gone", "new parameter", "new call path", "a setting"],
)
def test_what_does_not_fit_is_named(monkeypatch, module, replacements, problem):
    alter(module, replacements, monkeypatch.setattr)
    assert problem in " ".join(check_engines()[0].problems)


def test_a_module_that_has_moved_is_noticed_although_nothing_would_import_it(monkeypatch):
    find, moved = source.find, "vllm.v1.engine.async_llm"
    monkeypatch.setattr(source, "find", lambda module: None if module == moved else find(module))
    assert check_engines()[0].lost == {"metrics": f"{moved} is missing"}

"""Loading: off unless asked for, safe to repeat, loud about what does not fit, never half there."""

import importlib
import os
import pickle
import subprocess
import sys
import types
from importlib import metadata

import pytest
import wrapt

from tests.vllm import calls
from tests.vllm.calls import EAGER_ON, ON
from tests.vllm.device import environment
from tests.vllm.device import host as hosts
from tests.vllm.device.host import JobFailed

SMALL = {"hidden": 1024, "tp": 2}
FUNCTIONS = types.FunctionType, wrapt.FunctionWrapper


def register():
    [entry] = metadata.entry_points(group="vllm.general_plugins", name="fiar")
    entry.load()()


def python(code, env):
    return subprocess.check_output([sys.executable, "-c", code], env=env, text=True)


@pytest.mark.parametrize("value", [None, "", "0", "off"])
def test_switched_off_it_does_not_even_import_vllm(tmp_path, value):
    env = environment(tmp_path) | ({} if value is None else {"FIAR_VLLM": value})
    code = "import sys, fiar.vllm as p; p.register(); print({'vllm', 'torch'} & {*sys.modules})"
    assert python(code, env) == "set()\n"


@pytest.mark.release
def test_the_front_end_does_not_import_flashinfer_which_would_start_cuda(tmp_path):
    code = "import sys, fiar.vllm as p; p.register(); print('flashinfer' in sys.modules)"
    assert python(code, environment(tmp_path) | ON).splitlines()[-1] == "False"


def functions_in_vllm_and_flashinfer():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("vllm", "flashinfer"):
            for key, value in list(vars(module).items()):
                is_own_class = issubclass(type(value), type) and value.__module__ == name
                members = vars(value).items() if is_own_class else ()
                found[f"{name}.{key}"] = value
                found |= {f"{name}.{key}.{member}": attribute for member, attribute in members}
    return {name: value for name, value in found.items() if type(value) in FUNCTIONS}


def changed_by_the_plugin():
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # the stand-in's
    before = functions_in_vllm_and_flashinfer()
    os.environ.update(ON)
    register()
    return hosts.on_ranks(calls.make_config(**SMALL), changed_since, before)[0]


def changed_since(rank, before):
    from fiar.vllm import attention, patches
    from fiar.vllm.plugin import PATCHED_NAMES

    listed = set(PATCHED_NAMES) - set(attention.PATCHED_NAMES)
    for patch in patches.PATCHES:
        importlib.import_module(patch.function.module)
    once = functions_in_vllm_and_flashinfer()
    register()
    again = functions_in_vllm_and_flashinfer()
    assert all(again[name] is patched for name, patched in once.items()), "it is patched twice"
    ours = {
        name
        for name, patched in once.items()
        if type(patched) is wrapt.FunctionWrapper or "/fiar/" in patched.__code__.co_filename
    }
    replaced = {name for name, original in before.items() if once.get(name) is not original}
    others = {name for name in ours | replaced if name.startswith(("vllm", "flashinfer.comm"))}
    return others - set(attention.PATCHED_NAMES), listed


def test_the_list_of_patched_names_is_complete(host):
    changed, listed = host.run(changed_by_the_plugin)
    assert {name for name in changed if name not in listed} <= {
        "vllm.distributed.init_model_parallel_group"  # the same function, imported afterwards
    }
    assert listed <= changed


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"FIAR_VLLM": "2"}, "FIAR_VLLM must be 1 or 0, not '2'"),
        (ON | {"FIAR_BACKEND": "nccl"}, "FIAR_BACKEND must be one of auto, mnnvl, trtllm, cuda"),
        (ON | {"FIAR_MAX_WORKSPACE": "lots"}, "FIAR_MAX_WORKSPACE must look like 2097152, 2MiB"),
        (ON | {"FIAR_PROFILE": "/no/such.json"}, "cannot read profile /no/such.json"),
    ],
    ids=["switch", "backend", "cap", "profile"],
)
def test_a_bad_setting_stops_the_front_end(host, env, message):
    with pytest.raises(JobFailed, match=message):
        host.run(calls.make_config, 1024, 2, env=env)


def report(rank):
    return calls.stats()


def pickled_config():
    return pickle.dumps(calls.make_config(**SMALL))


def work_under(config):
    from vllm.plugins import load_general_plugins

    config = pickle.loads(config)
    load_general_plugins()
    return hosts.on_ranks(config, report)[0]


def test_the_config_takes_the_plugin_to_a_worker_without_its_variables(host):
    config = host.run(pickled_config, env=ON | {"FIAR_BACKEND": "host"})
    stats = host.run(work_under, config, env={"VLLM_PLUGINS": "stand_in,stand_in_kernels"})
    assert (stats["backend"], stats["fusion_tokens"]) == ("host", 2048)


def work_without_fiar(config):
    sys.modules["fiar.vllm.stamp"] = None  # which is how Python marks a module as not there
    pickle.loads(config)


def work_with_another_fiar(config):
    importlib.import_module("fiar").__version__ = "9.9"
    pickle.loads(config)


def test_a_worker_with_no_fiar_or_another_one_fails(host):
    config = host.run(pickled_config, env=ON)
    with pytest.raises(JobFailed, match=r"ModuleNotFoundError.*fiar"):
        host.run(work_without_fiar, config)
    with pytest.raises(JobFailed, match=r"the front end has fiar .*, and this worker 9\.9"):
        host.run(work_with_another_fiar, config)


def test_a_worker_refuses_a_config_that_was_made_without_the_plugin(host):
    with pytest.raises(JobFailed, match="on in this worker, but its config was made without fiar"):
        host.run(work_under, host.run(pickled_config), env=ON)


def only_the_first_node_has_it():
    def before(rank):
        if rank == 0:
            os.environ.update(ON)
            register()
            importlib.import_module("fiar.serving.attachment").BARRIER_TIMEOUT_S = 1.0

    hosts.on_ranks(calls.make_config(**SMALL), print, before=before)


def test_a_node_that_was_started_without_it_is_named(host):
    with pytest.raises(JobFailed, match="plugin did not answer on tensor-parallel rank 1"):
        host.run(only_the_first_node_has_it)


def nodes_differ():
    def before(rank):
        os.environ["FIAR_BACKEND"] = ["auto", "host"][rank]

    hosts.on_ranks(calls.make_config(**SMALL), report, before=before)


def test_nodes_with_different_settings_are_told_so(host):
    with pytest.raises(JobFailed, match="disagree on FIAR_BACKEND: rank 0: auto; rank 1: host"):
        host.run(nodes_differ, env=ON | EAGER_ON)


def test_one_gpu_is_left_alone(host):
    [stats] = host.run(calls.run_on_ranks, SMALL | {"tp": 1}, report, env=ON)
    assert (stats["backend"], stats["reason"]) == (None, "the tensor-parallel size is 1")


def start_a_worker_on_existing_groups(rank):
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    os.environ.update(ON)
    register()
    wrapper = WorkerWrapperBase(rpc_rank=rank)
    wrapper.vllm_config = calls.make_config(**SMALL)
    wrapper.worker, wrapper._worker_extension_cls = types.SimpleNamespace(init_device=tuple), None
    wrapper.init_device()
    return len(calls.device().buffers) > 0, wrapper.fiar_stats()["backend"]


def test_groups_that_the_caller_made_beforehand_are_joined_too(host):
    results = host.run(calls.run_on_ranks, SMALL, start_a_worker_on_existing_groups)
    assert results == [(True, "mnnvl")] * 2

"""A failed call stops the engine and is named, and /metrics shows what the workers count."""

import asyncio
import re
import socket
import time

import pytest

from tests.vllm import calls
from tests.vllm.calls import EAGER_ON, ON
from tests.vllm.device import RELEASE, models
from tests.vllm.device import host as hosts

SMALL = {"hidden": 256, "tp": 2, "max_tokens": 64}
HOST = ON | EAGER_ON | {"FIAR_BACKEND": "host"}
NAMED = rf"tensor-parallel rank 1 .* \(hosts: rank 1: {re.escape(socket.gethostname())}\)\. Read"


def wrapper_around(executor="mp", **steps):
    from types import SimpleNamespace

    from fiar.vllm.steps import guard_steps

    wrapper = SimpleNamespace(**steps)
    guard_steps(wrapper, executor)
    return wrapper


def fail_between_a_step_and_its_output(rank):
    """As on a GPU, where a step returns before its calls have run."""
    from vllm.v1.outputs import AsyncModelRunnerOutput

    from fiar import PeerError
    from fiar.vllm import worker

    class Pending(AsyncModelRunnerOutput):
        get_kv_connector_output = None

        def __init__(self, is_late):
            self.is_late = is_late

        def get_output(self):
            time.sleep(3 * self.is_late)
            try:
                calls.check_sum(2, 256)
            except PeerError:
                return "garbage"  # a replay raises nothing
            return "tokens"

    live, wrapper = worker.workspace(), wrapper_around(sample_tokens=Pending)
    wrapper_around("external_launcher", execute_model=lambda: None).execute_model()
    assert live.allreduce.timeout_s == 1800
    calls.tp_group().barrier()
    output = wrapper.sample_tokens(False)
    assert isinstance(output, AsyncModelRunnerOutput)
    assert (output.get_output(), live.allreduce.timeout_s) == ("tokens", 1.6)
    output = wrapper.sample_tokens(rank == 1)
    for later in output.get_output, lambda: wrapper.sample_tokens(False):
        with pytest.raises(PeerError, match=NAMED):
            later()
    return worker.fiar_health(None)["missed_deadlines"]


def test_tokens_that_come_after_a_failed_call_do_not_leave(host):
    env = HOST | {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "2"}
    job = calls.run_on_ranks, SMALL, fail_between_a_step_and_its_output
    assert host.run(*job, env=env) == [1, 1]


class Graph:
    """A CPU has no graphs. The calls in this one's capture do run, and a replay does nothing."""

    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        pass


def capture(*token_counts):
    from fiar.runtime.traffic import watch_graphs

    watch_graphs(Graph)
    graph = Graph()
    graph.capture_begin()
    for tokens in token_counts:
        calls.check_sum(tokens, 256)
    graph.capture_end()
    return graph


def replay_and_read_metrics(rank):
    from prometheus_client import CollectorRegistry

    from fiar.serving.metrics import Metrics
    from fiar.vllm import worker

    registry = CollectorRegistry()
    metrics = Metrics(["engine"], registry)
    calls.check_sum(1, 256)
    calls.check_sum(4, 100)  # a row is no multiple of 16 bytes, so vLLM sums it
    graph, _never_replayed = capture(2, 3), capture(7)
    for _ in range(2):
        for _ in range(5):
            graph.replay()
        metrics.update([0], worker.fiar_health(None))
    return {
        (sample.name, *sample.labels.values()): sample.value
        for metric in registry.collect()
        for sample in metric.samples
        if not sample.name.endswith("_created")
    }


def test_metrics_count_each_replay_and_no_capture(host):
    env = HOST | {"FIAR_BACKEND": "mnnvl"}
    first, second = host.run(calls.run_on_ranks, SMALL, replay_and_read_metrics, env=env)
    assert first.pop(("fiar_workspace_bytes", "0", "mnnvl")) >= 2 << 20
    assert first == {
        ("fiar_calls_total", "0", "mnnvl", "sum"): 1 + 10 * 2,
        ("fiar_bytes_total", "0", "mnnvl", "sum"): (1 + 10 * (2 + 3)) * 512,
        ("fiar_calls_total", "0", "vllm", "sum"): 1,
        ("fiar_bytes_total", "0", "vllm", "sum"): 800,
        ("fiar_fallbacks_total", "0", "no kernel takes it"): 1,
        ("fiar_missed_deadlines_total", "0", "0"): 0,
        ("fiar_multicast", "0", "mnnvl"): 1,
        ("fiar_deadline_seconds", "0"): 1800,
    }
    assert second == {("fiar_missed_deadlines_total", "0", "1"): 0}


def skip_a_replay(rank):
    from fiar.vllm import worker

    graph = capture(2)
    worker.workspace().supervisor.grace_s = 0.1

    def step():
        if rank == 0:
            graph.replay()
        time.sleep(30)  # as FlashInfer's kernel waits

    wrapper_around(execute_model=step).execute_model()


def test_a_worker_that_is_stuck_in_a_replay_on_flashinfer_names_the_rank_and_ends(host):
    env = HOST | {"FIAR_BACKEND": "mnnvl", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "2"}
    with pytest.raises(hosts.JobFailed, match="EOFError"):
        host.run(calls.run_on_ranks, SMALL, skip_a_replay, env=env)
    assert re.search(NAMED, host.log)
    assert "rank 1 made no progress for 1.6 s" in host.log
    assert "fiar: ending this worker" in host.log


class Faults:
    """A worker extension."""

    def hold_up_rank_1(self, delay_s, timeout_s):
        from fiar.vllm import worker

        def hold_up(*_):
            hook.remove()
            calls.tp_group().barrier()
            time.sleep(delay_s * (self.rank == 1))

        worker.workspace().allreduce.timeout_s = timeout_s
        hook = self.get_model().register_forward_pre_hook(hold_up)


async def serve_until_rank_1_stalls(arguments):
    from prometheus_client import generate_latest
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.exceptions import EngineDeadError
    from vllm.v1.metrics.prometheus import get_prometheus_registry

    llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
    sampling = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)

    async def generate(answers, name):
        async for output in llm.generate({"prompt_token_ids": [1, 2, 3]}, sampling, name):
            answers.append(output)
            await llm.do_log_stats()  # as the server does every 10 s, with steps in flight

    try:
        await generate([], "first")  # in which ranks wait for one compiler
        pages = [generate_latest(get_prometheus_registry()).decode()]
        await llm.collective_rpc("hold_up_rank_1", args=(2, 200))
        await generate(good := [], "slow")
        pages.append(generate_latest(get_prometheus_registry()).decode())
        await llm.collective_rpc("hold_up_rank_1", args=(5, 2))
        bad = []
        with pytest.raises(EngineDeadError):
            await generate(bad, "stalled")
        return pages, len(good[-1].outputs[0].token_ids), len(bad)
    finally:
        llm.shutdown()


def serve():
    model = models.qwen3(hosts.folder(), 256, weights=True)
    arguments = models.engine_arguments(model, 2, max_tokens=64, async_scheduling=True)
    arguments |= {"compilation_config": {"mode": 0}, "worker_extension_cls": f"{__name__}.Faults"}
    return asyncio.run(serve_until_rank_1_stalls(arguments))


@pytest.mark.extended
def test_a_server_shows_a_slow_rank_in_its_metrics_and_stops_for_a_stalled_one(host):
    # Before 0.29, the V2 runner needs pinned memory, which the stand-in lacks.
    runner = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if RELEASE < (0, 29) else {}
    pages, good_tokens, bad_outputs = host.run(serve, env=HOST | runner)
    assert (good_tokens, bad_outputs) == (4, 0)
    assert re.search(f"Worker failed with error '{NAMED}", host.log)

    def growth(name, labels):
        line = re.compile(rf"^fiar_{name}{{.*{labels}.*}} (\S+)$", re.MULTILINE)
        before, after = (float(line.search(page)[1]) for page in pages)
        return after - before

    assert growth("wait_seconds_total", 'peer="1"') > 1.5
    # Each of 4 steps sums the embedding, the attention and the MLP.
    assert growth("calls_total", 'backend="host",engine="0",pattern="sum",stage="0"') == 4 * 3
    assert "vllm:num_requests_running" in pages[0]


def holds_failed_calls(settings):
    from fiar.backends.base import Backend

    held = []
    Backend.hold_failed_calls = lambda backend: held.append(backend.name)
    return hosts.on_ranks(calls.make_config(**settings), lambda _: calls.stats() and held)[0]


@pytest.mark.parametrize(
    ("settings", "held"),
    [
        ({}, []),
        ({"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}, ["host"]),
        calls.extended({"pipeline_parallel_size": 2, "layers": 2}, ["host"]),
    ],
    ids=["alone", "KV transfer", "pipeline"],
)
def test_a_failed_call_is_held_on_the_gpu_where_others_would_get_its_nan(host, settings, held):
    assert host.run(holds_failed_calls, SMALL | settings, env=HOST) == held


def shut_down_after_a_peers_failed_call(rank):
    from fiar import PeerError
    from fiar.vllm import worker

    live = worker.workspace()
    live.allreduce.timeout_s = 0.2
    if rank == 0:
        with pytest.raises(PeerError):
            calls.check_sum(2, 256)
    calls.tp_group().barrier()
    calls.eager_module().destroy_fi_ar_workspace()
    return live.allreduce.closed, calls.eager_module()._fi_ar_workspace


def test_a_failure_that_shows_at_shutdown_is_logged_and_the_shutdown_goes_on(host):
    job = calls.run_on_ranks, SMALL, shut_down_after_a_peers_failed_call
    assert host.run(*job, env=HOST) == [(True, None)] * 2
    assert len(re.findall(NAMED, host.log)) == 2


def test_a_worker_that_holds_failed_calls_ends_before_a_shutdown_can_release_them(host):
    connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    job = calls.run_on_ranks, SMALL | {"kv_transfer_config": connector}
    with pytest.raises(hosts.JobFailed, match="EOFError"):
        host.run(*job, shut_down_after_a_peers_failed_call, env=HOST)
    assert re.search(NAMED, host.log)
    assert "fiar: ending this worker" in host.log


def open_workspace(rank):
    calls.stats()


@pytest.mark.since((0, 35))
def test_under_the_rust_front_end_the_log_says_that_metrics_has_nothing_of_fiars(host):
    host.run(calls.run_on_ranks, SMALL, open_workspace, env=HOST | {"VLLM_USE_RUST_FRONTEND": "1"})
    assert host.log.count("fiar: vLLM's Rust front end serves /metrics") == 1

"""Faults injected into start-up: all ranks fall back together, or stop and name the step."""

import ctypes
import mmap
import os
import socket
import threading
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fiar
from fiar.backends import symmetric
from fiar.backends.cuda import CudaBackend
from fiar.backends.flashinfer import import_flashinfer
from fiar.backends.host import HostBackend
from fiar.distributed import bootstrap, fabric, gil_watchdog, topology
from fiar.distributed.store import StoreGroup
from fiar.distributed.topology import GpuInfo, RankTopology
from fiar.runtime import startup as steps
from tests.distributed.test_setup import outcome
from tests.runtime.libcuda import as_libcuda
from tests.support.flashinfer_on_cpu import mnnvl_on_cpu, trtllm_on_cpu
from tests.support.ranks import NO_RESULT, run_ranks, run_threads
from tests.support.reference import Problem


@pytest.fixture
def never():
    """Blocks, as a stuck kernel or driver call does, until the test is over."""
    is_over = threading.Event()
    yield lambda *_: is_over.wait(200)
    is_over.set()


def causes(cli, message):
    log = f"fiar.errors.SetupError: {message}"
    return [cause["name"] for cause in cli.json("explain", "-", input=log)["causes"]]


def test_no_backend_is_tried_behind_a_kernel_that_is_stuck(cli, never):
    def self_test(backend, collective):
        raise fiar.PeerError("FlashInfer's kernel is still waiting", [])

    with (
        mnnvl_on_cpu(),
        mock.patch.multiple(steps, self_test=self_test, _drain=never, _DRAIN_S=0.1),
        mock.patch.object(HostBackend, "open") as opened,
    ):
        [message] = set(run_threads(2, lambda group: outcome(group, backend=["mnnvl", "host"])))
    assert message.startswith(
        "the self-test of mnnvl failed (FlashInfer's kernel is still waiting) and left a GPU "
        "unusable (a kernel is still running). Restart every rank"
    )
    assert not opened.called
    assert causes(cli, message) == ["stuck-start"]


@pytest.mark.parametrize(("method", "step"), [("__init__", "build"), ("open", "allocation")])
def test_a_step_that_hangs_on_every_rank_is_named(cli, never, method, step):
    def rank(group):
        return outcome(group, timeout_s=100)

    with (
        mock.patch.object(
            HostBackend, "__init__", lambda self, context: setattr(self, "context", context)
        ),
        mock.patch.object(HostBackend, method, never),
        mock.patch.object(steps, "_BUILD_GRACE_S" if step == "build" else "STEP_GRACE_S", -99.75),
    ):
        [message] = set(run_threads(2, rank))
    assert message.startswith(f"the {step} of host did not end within 0.25 s")
    assert causes(cli, message) == ["stuck-start"]


def join_alone(timeout_s):
    return bootstrap.join(dist.HashStore(), 0, 1, torch.device("cpu"), timeout_s)


def test_a_driver_that_does_not_answer_the_first_query_is_named(cli, never):
    with mock.patch.multiple(topology, find_gpu=never, STEP_GRACE_S=-99.75):
        [message] = set(run_threads(2, lambda group: outcome(group, timeout_s=100)))
        with pytest.raises(fiar.SetupError) as from_init:
            join_alone(timeout_s=100)
    assert message == str(from_init.value)
    assert f"on {socket.gethostname()} did not end within 0.25 s" in message
    assert causes(cli, message) == ["stuck-driver"]


class Driver:
    """The driver's calls for fabric handles. `refuses(call, rank, exporter)` injects a fault."""

    def __init__(self, refuses):
        self.refuses, self.held, self.rank = refuses, [], threading.local()

    def cuMemGetAllocationGranularity(self, properties, option):
        self.rank.value = properties.location.id
        return 0, 2 << 20

    def cuMemCreate(self, *_):
        return self._take("create", self.rank.value)

    def cuMemExportToShareableHandle(self, *_):
        return 0, SimpleNamespace(data=bytes([self.rank.value]))

    def cuMemImportFromShareableHandle(self, handle, kind):
        return self._take("import", handle[0])

    def cuMemRelease(self, memory):
        self.held.pop()

    def _take(self, call, exporter):
        if self.refuses(call, self.rank.value, exporter):
            return 800, None
        return 0, self.held.append(call)


@pytest.mark.parametrize(
    ("hosts", "refuses", "problem"),
    [
        ("ab", lambda *_: False, None),
        ("aa", lambda *_: True, None),
        ("ab", lambda *_: True, "ranks 0, 1: cuMemCreate returned 800"),
        ("aa", lambda call, rank, _: rank == 1, "rank 1: cuMemCreate returned 800"),
        (
            "ab",
            lambda call, rank, exporter: (rank, exporter) == (1, 0),
            "rank 1: cuMemImportFromShareableHandle returned 800 on the handle of a",
        ),
    ],
    ids=["sound", "one host without", "two hosts without", "one rank without", "broken between"],
)
def test_fabric_handles_are_tried_and_voted_on(cli, hosts, refuses, problem):
    def rank(group):
        topologies = [RankTopology(host, host, "1", None) for host in hosts]
        try:
            return fabric.require_usable_handles(StoreGroup.of(group, 60), topologies, group.rank())
        except fiar.SetupError as error:
            return str(error)

    driver = Driver(refuses)
    with as_libcuda(driver):
        [message] = set(run_threads(2, rank))
    assert driver.held == []
    if problem:
        assert message.startswith(f"fabric handles do not work ({problem}). Check that nvidia-imex")
        assert causes(cli, message) == ["fabric-handle"]
    else:
        assert message is None


def one_rank_fails_inside_the_exchange(group):
    store = group.get_group_store()
    store.set_timeout(usual := timedelta(seconds=200))

    def exchange(*_):
        if group.rank() == 1:
            raise RuntimeError("cannot import a handle")
        store.wait(["the handle of rank 1"])

    return *outcome_of_exchange(group, exchange), store.timeout == usual


def outcome_of_exchange(group, exchange):
    outcome(group)  # so that the timeout need not cover the build
    with (
        mock.patch.object(
            HostBackend, "open", lambda self: symmetric.rendezvous(None, self.context)
        ),
        mock.patch.object(symmetric.symmetric_memory, "rendezvous", exchange),
    ):
        return outcome(group, timeout_s=6)


def test_all_fall_back_when_one_rank_fails_inside_the_exchange():
    for backend, why, summed, is_restored in run_ranks(2, one_rank_fails_inside_the_exchange):
        assert (backend, summed, is_restored) == ("collective", [0, 1], True)
        assert "rank 1: RuntimeError: cannot import a handle" in why["host"]


def one_rank_sends_no_descriptor(world, name):
    def exchange(*_, **__):
        """As torch's: a blocking read of a socket named by the process, under Python's lock."""
        if world.rank() == 1:
            raise RuntimeError("Failed to send fd: No such file or directory")
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.bind(f"{os.environ['TMPDIR']}/symm_mem-{os.getpid()}")
            if ctypes.PyDLL(None).read(channel.fileno(), ctypes.create_string_buffer(2), 2) <= 0:
                raise RuntimeError("Failed to receive fd: Success")

    if name == "host":
        return outcome_of_exchange(world, exchange)
    os.environ["FLASHINFER_CONFIDENTIAL_COMPUTE"] = "1"
    from_torch = {"empty": torch.empty, "rendezvous": exchange}
    with trtllm_on_cpu(), mock.patch.multiple(symmetric.symmetric_memory, **from_torch):
        dist.barrier(world)  # so that the timeout need not cover FlashInfer's import
        return outcome(world, timeout_s=6)


@pytest.mark.parametrize("name", ["host", pytest.param("trtllm", marks=pytest.mark.extended)])
def test_all_fall_back_when_a_file_descriptor_never_comes(tmp_path_factory, name):
    if name == "trtllm" and not hasattr(import_flashinfer("utils"), "is_confidential_compute"):
        pytest.skip("this FlashInfer never takes trtllm's memory from torch")
    env = {"TMPDIR": str(tmp_path_factory.mktemp("s"))}  # a socket's path must be short
    outcomes = run_ranks(2, one_rank_sends_no_descriptor, name, env=env, timeout_s=90)
    for backend, why, summed in outcomes:
        assert (backend, summed) == ("collective", [0, 1])
        assert "rank 0: no file descriptor came within 3 s" in why[name]
        assert "one TMPDIR; rank 1: RuntimeError: Failed to send fd" in why[name]


def test_torch_still_names_its_socket_and_its_error_so():
    library = Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"
    if not library.exists():
        pytest.skip("this torch is built without CUDA")
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        assert min(code.find(b"/symm_mem-\0"), code.find(symmetric._NO_DESCRIPTOR.encode())) > 0


def one_rank_freezes_in_the_driver(group, log):
    def exchange(*_):
        if group.rank() == 1:
            ctypes.PyDLL(None).sleep(60)

    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    with (
        mock.patch.object(symmetric, "STEP_GRACE_S", -4),
        mock.patch.object(gil_watchdog, "_KILL_GRACE_S", 1),
    ):
        return outcome_of_exchange(group, exchange)


@pytest.mark.extended
def test_a_rank_that_is_frozen_inside_the_exchange_is_named_and_ended(cli, tmp_path):
    log = tmp_path / "log"
    message, lost = run_ranks(2, one_rank_freezes_in_the_driver, log, lost=[1], timeout_s=90)
    assert (message.startswith("rank 1 died before"), lost) == (True, NO_RESULT)
    [words] = (line for line in log.read_text().splitlines() if "frozen" in line)
    assert f"rank 1 on {socket.gethostname()} is frozen in torch's exchange" in words
    assert causes(cli, words.partition(": ")[2]) == ["stuck-start"]


@pytest.mark.parametrize("allocator", ["NVSHMEM", None])
def test_another_symmetric_allocator_is_refused_before_it_is_used(cli, allocator):
    topology = RankTopology("a", "a", "1", GpuInfo("GPU-0", "B200", (10, 0), True))
    context = SimpleNamespace(topologies=[topology] * 2, device=torch.device("cuda", 0))
    with (
        mock.patch.object(symmetric.symmetric_memory, "get_backend", lambda device: allocator),
        pytest.raises(fiar.SetupError, match=r"not CUDA\. Set TORCH_SYMMMEM=CUDA") as refusal,
    ):
        CudaBackend(context)
    assert causes(cli, refusal.value) == ["symmetric-allocator"]


def test_trtllm_is_sized_for_what_its_two_shot_kernel_needs():
    def rank(group, demand):
        options = {"device": "cpu", "backend": "trtllm", "oneshot_limit_bytes": 4096}
        with fiar.AllReduce(group, demand, **options) as ar:
            problem = Problem.make(8, 64, 64, torch.bfloat16)
            problem.assert_sum(ar.all_reduce(problem.inputs[ar.rank]), exact=False)
            return ar.allocation_bytes >> 20, ar.route(demand.max_tokens, 64, "bf16").kind

    with trtllm_on_cpu():
        assert run_threads(8, rank, fiar.Demand(64, 64))[0] == (6, "twoshot")
        assert run_threads(8, rank, fiar.Demand(64, 1 << 20))[0] == (1030, "twoshot")  # 128 MiB

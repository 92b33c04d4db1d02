"""Which failure of a log is the root, where it showed, and when there is none."""

import json

import pytest

from fiar.distributed.store import describe_by_rank
from fiar.errors import name_ranks
from tests.tools.explain.test_logs import ERROR, OTHERS

REFUSED = "RuntimeError: CUDA error code=801(b'CUDA_ERROR_NOT_SUPPORTED')"
MULTICAST = f"""Traceback (most recent call last):
  File "/opt/flashinfer/comm/mnnvl.py", line 12, in _allocate
    handle = checkCudaErrors(cuda.cuMulticastCreate(properties))
  File "/opt/flashinfer/cuda_utils.py", line 5, in checkCudaErrors
    raise RuntimeError(
{REFUSED}"""
UNRELATED = """Traceback (most recent call last):
  File "/opt/model.py", line 3, in load
    check("CUDA out of memory",
          "Ninja build failed")
KeyError: 'lm_head.weight'"""
WATCHDOG = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3, OpType=ALLREDUCE)"
FAULT = "RuntimeError: CUDA error: an illegal memory access was encountered"
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
NO_WORKSPACE = "Failed to initialize FlashInfer All Reduce workspace: "
NO_SWITCH = NO_WORKSPACE + "[SymmDeviceMemory] Device does not support multicasting."
EXCHANGE = NO_WORKSPACE + "[fd_exchange] timed out connecting to /tmp/cuda_fd_xchg_7_0/fd.sock."
WAITING = "No available shared memory broadcast block found in 60 seconds."
IN_NCCL = "vLLM is using nccl==2.27.5"
PCIE = "SymmMemCommunicator: Device capability 8.9 not supported, communicator is not available."
SCHEDULER_DIED = (
    "RuntimeError: Rank 2 scheduler died during initialization (exit code: {code}). If exit code "
    "is -9 (SIGKILL), a common cause is the OS OOM killer."
)
DEAD = "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.\n"
UP = "(APIServer pid=1) INFO:     Application startup complete.\n"


def worker(rank, text, level="ERROR", second=42):
    prefix = f"(Worker_TP{rank} pid=7{rank}) {level} 08-03 10:15:{second} [worker.py:9] "
    return "".join(f"{prefix}{line}\n" for line in text.split("\n"))


def report(cli, log, *flags):
    return cli.json("explain", "-", *flags, input=log)


def causes(cli, log):
    return [(cause["kind"], cause["rank"]) for cause in report(cli, log)["causes"]]


def test_a_multicast_failure_is_the_one_root_of_the_timeouts_after_it(cli):
    log = worker(2, MULTICAST) + worker(0, WATCHDOG) + worker(1, WATCHDOG) + DEAD
    (cause,) = report(cli, log)["causes"]
    assert (cause["kind"], cause["rank"], cause["line"]) == ("multicast", 2, 6)
    assert [(effect["kind"], effect["ranks"]) for effect in cause["effects"]] == [
        ("timeout", [0, 1]),
        ("shutdown", []),
    ]


def test_a_killed_compiler_needs_fewer_jobs_or_prebuilt_kernels(cli):
    output = "RuntimeError: Ninja build failed. Ninja output:\n[1/3] nvcc -c allreduce.cu\n"
    log = worker(1, output + "FAILED: [code=137] allreduce.cuda.o\nKilled") + worker(0, WATCHDOG)
    (cause,) = report(cli, log)["causes"]
    assert (cause["kind"], cause["rank"], cause["line"]) == ("build", 1, 1)
    assert "fewer jobs" in cause["remedy"]
    assert "prebuilt kernels" in cause["remedy"]


def test_a_server_that_is_killed_after_a_failed_build_is_no_killed_compiler(cli):
    log = "RuntimeError: Ninja build failed.\nReceived sigquit from a child process.\nKilled"
    assert [cause["name"] for cause in report(cli, log)["causes"]] == ["build-failed"]


@pytest.mark.parametrize("after", ["", UP, worker(0, WATCHDOG)])
def test_a_timeout_in_the_descriptor_exchange_means_no_fabric(cli, after):
    (cause,) = report(cli, worker(8, EXCHANGE, "WARNING") * 3 + after)["causes"]
    assert (cause["kind"], cause["rank"], cause["survived"]) == ("multicast", 8, after == UP)
    assert "share no NVLink fabric" in cause["cause"]


ORDERS = {
    "a cause after its timeouts": (worker(0, WATCHDOG) + worker(2, MULTICAST), [("multicast", 2)]),
    "the earlier time in logs put end to end": (
        worker(0, FAULT, second=50) + worker(3, FAULT, second=41),
        [("fault", 3)],
    ),
    "the earlier time across New Year": (
        worker(0, FAULT).replace("08-03 10:15", "01-01 00:00")
        + worker(3, FAULT).replace("08-03 10:15", "12-31 23:59"),
        [("fault", 3)],
    ),
    "a cause on New Year's Eve, and a fault after midnight": (
        worker(2, OUT_OF_MEMORY).replace("08-03 10:15", "12-31 23:59")
        + worker(0, FAULT).replace("08-03 10:15", "01-01 00:00"),
        [("memory", 2)],
    ),
    "a log that stops in its last step": (
        worker(1, "Starting to load model m...", "INFO") + worker(1, "50% done", "INFO"),
        [("start-up", 1)],
    ),
    "a hang tells its step, and what PCIe may have to do with it": (
        worker(1, f"{IN_NCCL}\n{PCIE}", "INFO") + worker(0, WAITING, "INFO"),
        [("timeout", 0), ("start-up", 1), ("peer-access", 1)],
    ),
    "PCIe explains nothing but a hang": (
        worker(1, f"{IN_NCCL}\n{PCIE}", "INFO") + worker(0, OUT_OF_MEMORY),
        [("memory", 0)],
    ),
    "nor one after the server was up": (
        worker(1, PCIE, "INFO") + UP + worker(0, WATCHDOG),
        [("timeout", 0)],
    ),
    "a GPU's name hides no error": (f"NVIDIA L40S: {FAULT}", [("fault", None)]),
    "the worker that vLLM found dead": (
        "(EngineCore pid=9) Worker proc VllmWorker-3 died unexpectedly (exit code: -9)",
        [("memory", 3)],
    ),
    "interleaved tracebacks": (
        "".join(
            worker(2, line) + worker(0, other)
            for line, other in zip(MULTICAST.split("\n"), [*UNRELATED.split("\n"), ""], strict=True)
        ),
        [("multicast", 2)],
    ),
    "a warning explains a fault": (
        worker(1, NO_SWITCH, "WARNING") + worker(0, FAULT),
        [("multicast", 1)],
    ),
    "not once the server was up": (
        worker(1, NO_SWITCH, "WARNING") + UP + worker(0, FAULT),
        [("fault", 0)],
    ),
    "a warning yields to an error": (
        worker(1, NO_SWITCH, "WARNING") + worker(0, OUT_OF_MEMORY),
        [("memory", 0)],
    ),
    "a wait explains nothing": (worker(0, WAITING, "INFO") + worker(1, FAULT), [("fault", 1)]),
    "a hang in service": (UP + worker(0, WAITING, "INFO"), [("timeout", 0)]),
    "a host that came up, after one that failed later": (
        worker(3, FAULT, second=30)
        + worker(0, "Graph capturing finished", "INFO", second=10)
        + UP
        + worker(0, WATCHDOG, second=50),
        [("fault", 3)],
    ),
    "fiar has no backend left": (
        "fiar: using collective; not mnnvl: rank 1: it has no IMEX channel",
        [("imex", 1)],
    ),
    "a spawned process": (
        f"-- Process 1 terminated with the following error:\n{MULTICAST}",
        [("multicast", 1)],
    ),
    "two ranks on one GPU": (
        "tray-1:7:7 [0] NCCL WARN Duplicate GPU detected : rank 3 and rank 0 both on CUDA device 1",
        [("world-size", 3)],
    ),
    "an exchange that a rank never joined": (
        worker(1, OUT_OF_MEMORY) + worker(0, EXCHANGE, "WARNING"),
        [("memory", 1)],
    ),
    "hardware outranks the fault": (
        worker(1, FAULT) + "NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.",
        [("fault", None)],
    ),
    "the last run comes first": (
        worker(2, MULTICAST) + UP + worker(0, WATCHDOG),
        [("timeout", 0), ("multicast", 2)],
    ),
    "capacity": (worker(3, ERROR) + worker(0, WATCHDOG), [("capacity", 3)]),
    "the rank that failed while others waited": (
        f"ranks 0, 2 did not reach it within 9 s, perhaps because of this failure: rank 1: {FAULT}",
        [("fault", 1)],
    ),
    "a compiler's bare output": (
        "ninja: build stopped: subcommand failed.\n[rank1]: RuntimeError: Ninja build failed.",
        [("build", 1)],
    ),
    "the rank that fiar names": (worker(0, "PeerError: rank 5 died (SIGSEGV)"), [("peer", 5)]),
}


@pytest.mark.parametrize("case", ORDERS)
def test_the_root_comes_first(cli, case):
    log, expected = ORDERS[case]
    assert causes(cli, log) == expected


NO_CAUSE = {
    "empty": "",
    "a start that went on": worker(0, IN_NCCL, "INFO")
    + worker(0, "Model loading took 9 GiB", "INFO"),
    "a start that ended": worker(0, f"{PCIE}\n{IN_NCCL}", "INFO") + UP,
    "a step, and then another error": worker(0, IN_NCCL, "INFO") + worker(0, UNRELATED),
    "a step, and then an error with no traceback": f"{IN_NCCL}\nValueError: uneven memory",
    "SGLang's advice on another exit code": SCHEDULER_DIED.format(code=1),
    "a fallback that worked": worker(0, NO_SWITCH, "WARNING")
    + worker(0, "Initialized FlashInfer Allreduce norm fusion workspace with backend=trtllm"),
    "a slow compilation": worker(0, WAITING, "INFO") + worker(0, "torch.compile took 90 s", "INFO"),
    "warnings, and then up": worker(0, f"{NO_SWITCH}\n{WAITING}", "WARNING") + UP,
    "a warning, and then another error": worker(0, NO_SWITCH, "WARNING")
    + worker(0, UNRELATED)
    + DEAD,
    "source lines": worker(0, UNRELATED),
    "source without its frame": 'raise RuntimeError("Ninja build failed.") from error',
    "advice": worker(0, "Large graphs may lead to CUDA out of memory", "INFO"),
    "a shell's word after a build": f"Building JIT module sum\n{UNRELATED}\nKilled",
    "a caught error": worker(0, MULTICAST, "DEBUG"),
    "a user's prompt": worker(0, f"Received request 7: prompt: 'Why?\\n{FAULT}'", "INFO"),
    "settings": "server_args=ServerArgs(watchdog_timeout=300, enable_nccl_nvls=False)",
    "NCCL's probes": "tray-1:7:9 [0] NCCL INFO NVLS multicast support is not available on dev 0",
    "a download": "TimeoutError: timed out\nReadTimeout: the hub did not answer",
}


@pytest.mark.parametrize("case", NO_CAUSE)
def test_nothing_is_invented(cli, case):
    assert causes(cli, NO_CAUSE[case]) == []
    assert "no other failure" in cli.text("explain", "-", input=NO_CAUSE[case])


def test_graph_buffers_that_cannot_be_exported_point_at_the_allocator(cli):
    log = "Failed: Cuda error csrc/custom_all_reduce.cuh:455 'invalid argument'\n" + DEAD
    (cause,) = report(cli, log)["causes"]
    assert (cause["kind"], cause["confidence"]) == ("allocator", "likely")
    assert "expandable_segments:True" in cause["remedy"]
    assert "--disable-custom-all-reduce" in cause["remedy"]


@pytest.mark.parametrize(
    ("module", "switch"),
    [
        ("symm_mem", "VLLM_ALLREDUCE_USE_SYMM_MEM=0"),
        ("custom_all_reduce", "--disable-custom-all-reduce"),
        ("flashinfer_all_reduce", "VLLM_ALLREDUCE_USE_FLASHINFER=0"),
    ],
)
def test_the_remedy_switches_off_the_all_reduce_in_the_traceback(cli, module, switch):
    log = MULTICAST.replace("flashinfer/comm/mnnvl", f"vllm/device_communicators/{module}")
    (cause,) = report(cli, worker(0, log))["causes"]
    assert switch in cause["remedy"].partition("To keep the all-reduce off it")[2]


def test_a_hang_on_pcie_names_the_iommu_and_both_switches(cli):
    _, also = report(cli, worker(0, f"{PCIE}\n{WAITING}", "INFO"))["causes"]
    for words in "IOMMU", "ACS", "NCCL_P2P_DISABLE=1", "--disable-custom-all-reduce":
        assert words in also["remedy"]


def test_a_rank_that_is_killed_during_start_up_is_named_with_the_step(cli):
    log = "[2026-08-03 10:15:42 TP2] Load weight begin.\n" + SCHEDULER_DIED.format(code=-9)
    answer = report(cli, log)
    assert [(cause["name"], cause["rank"]) for cause in answer["causes"]] == [("killed", 2)]
    assert answer["notes"] == ["The step of start-up at line 1 never ended: Load weight begin."]


def test_a_capacity_warning_in_a_start_that_worked_is_no_cause(cli):
    warning = "Workspace is insufficient for problem size. " + OTHERS["trtllm"][0]
    answer = report(cli, worker(0, warning, "WARNING") + UP)
    assert (answer["causes"], len(answer["findings"])) == ([], 1)


def test_an_error_of_another_kind_is_pointed_at(cli):
    (note,) = report(cli, worker(1, UNRELATED) + worker(0, WATCHDOG))["notes"]
    assert "came first, at line 5" in note
    assert note.endswith("KeyError: 'lm_head.weight'")


@pytest.mark.parametrize(
    ("prefix", "host"),
    [
        ("\x1b[36m(RayWorkerWrapper pid=7, ip=192.0.2.7)\x1b[0m [rank2]: ", "192.0.2.7"),
        ("(EngineCore_DP0 pid=1) (Worker_PP1_TP2_EP6 pid=7) ", None),
        ("(VllmWorker rank=2 pid=7) ", None),
        ("[default2]:", None),
        ("[2026-08-03 10:15:42 DP0 TP2 EP2] ", None),
        ("[1,2]<stderr>:", None),
        (" 2: ", None),
        ("tray-1: [rank2]: ", "tray-1"),
        ("192.0.2.7: [rank2]: ", "192.0.2.7"),
        ("birch: [rank2]: ", "birch"),
        ("stderr: [rank2]: ", None),
        ("[tray-1:7] [rank 2] ", "tray-1"),
        ("[tray-1] (Worker_TP2 pid=7) ", "tray-1"),
        ("Aug  3 10:15:42 tray-1 vllm[7]: (Worker_TP2 pid=7) ", "tray-1"),
        ("serve-1  | (Worker_TP2 pid=7) ", "serve-1"),
        ("[pod/serve-0/main] 2026-08-03T10:15:42.1Z stderr F [rank2]: ", "serve-0"),
    ],
)
def test_rank_and_host_come_from_any_prefix(cli, prefix, host):
    lines = f"{UNRELATED}\n{MULTICAST}".split("\n")
    (cause,) = report(cli, "".join(f"{prefix}{line}\n" for line in lines))["causes"]
    assert [cause[key] for key in ("kind", "rank", "host", "line")] == ["multicast", 2, host, 11]


def test_nccls_lines_and_the_engines_complete_each_other(cli):
    nccl = "tray-2:79:90 [1] transport/nvls.cc:60 NCCL WARN Cuda failure 1 'invalid argument'\n"
    assert causes(cli, nccl) == [("multicast", 1)]
    assert causes(cli, worker(9, "Loading", "INFO") + nccl) == [("multicast", 9)]
    log = "tray-2:79:79 [1] NCCL INFO Init START\n" + worker(9, FAULT)
    assert report(cli, log)["causes"][0]["host"] == "tray-2"


@pytest.mark.parametrize("ranks", [[3], [3, 5]])
def test_a_serving_worker_blames_the_rank_and_host_that_it_waited_for(cli, ranks):
    hosts = describe_by_rank({rank: f"tray-{rank}" for rank in ranks})
    text = f"fiar: tensor-parallel {name_ranks(ranks)} did not join a call within 60 s"
    (cause,) = report(cli, worker(0, f"{text} (hosts: {hosts})"))["causes"]
    assert [cause[key] for key in ("kind", "rank", "host")] == ["timeout", 3, "tray-3"]


def test_json_records_give_their_fields(cli):
    record = {"level": "ERROR", "hostname": "tray-1", "rank": 2, "msg": "Failed", "exc": MULTICAST}
    (cause,) = report(cli, "{}\n" + json.dumps(record))["causes"]
    assert [cause[key] for key in ("kind", "rank", "host", "line")] == ["multicast", 2, "tray-1", 2]


def cri(text, width):
    """With a line of the other stream after every record."""
    records = []
    for line in text.splitlines():
        for at in range(0, len(line), width):
            tag = "P" if at + width < len(line) else "F"
            records.append(f"2026-08-03T10:15:42.1Z stderr {tag} {line[at : at + width]}\n")
            records.append("2026-08-03T10:15:42.1Z stdout F alive\n")
    return records


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("width", [7, 50])
def test_kubernetes_partial_records_are_joined(cli, width, ending):
    records = cri(worker(2, MULTICAST), width)
    (cause,) = report(cli, "".join(records).replace("\n", ending).encode())["causes"]
    assert (cause["kind"], cause["rank"], cause["evidence"][0]["text"]) == ("multicast", 2, REFUSED)
    assert cause["line"] == len(records) - len(cri(worker(2, REFUSED), width)) + 1


def docker(texts):
    records = ({"log": text, "stream": "stderr", "time": "2026-08-03T10:15:42Z"} for text in texts)
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def test_dockers_partial_records_are_joined_unless_no_record_has_a_line_break(cli):
    lines = (worker(0, UNRELATED) + worker(2, MULTICAST)).splitlines(keepends=True)
    cut = [line[at : at + 30] for line in lines for at in range(0, len(line), 30)]
    for texts in cut, map(str.rstrip, lines):
        assert causes(cli, docker(texts)) == [("multicast", 2)]


def test_a_partial_record_that_never_ends_is_read_as_it_is(cli):
    assert causes(cli, f"2026-08-03T10:15:42.1Z stderr P [rank1]: {FAULT}\n") == [("fault", 1)]


@pytest.mark.parametrize("error", [ERROR, OTHERS["attention"][0], FAULT])
def test_sglangs_users_get_sglangs_remedy(cli, error):
    traceback = MULTICAST.replace(REFUSED, error)
    log = f"[2026-08-03 10:15:42 TP3] Scheduler hit an exception: {traceback}"
    assert causes(cli, log)[0][1] == 3
    for text in cli.text("explain", "-", input=log), json.dumps(report(cli, log)):
        assert "SGLang" in text
        assert "VLLM" not in text
    assert "VLLM" in report(cli, error)["causes"][0]["remedy"]
    assert "VLLM" not in report(cli, error, "--engine", "sglang")["causes"][0]["remedy"]


def test_control_characters_in_a_quoted_line_are_spelled_out(cli):
    text = cli.text("explain", "-", input=f"{FAULT} \x1b]0;title\x07\x9b", color=True)
    assert "encountered \\x1b]0;title\\x07\\x9b" in text

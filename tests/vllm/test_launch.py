"""launch/vllm.sh."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.vllm.calls import EAGER_ON
from tests.vllm.device import ROOT, environment, models
from tests.vllm.device.engine import TIMEOUT_S

SCRIPT = str(ROOT / "launch" / "vllm.sh")


def command_line(tmp_path, *arguments, **env):
    """What the script would run, and with which plugins."""
    recorder = tmp_path / "vllm"
    recorder.write_text('#!/bin/bash\nprintf "%q " "$FIAR_VLLM" "${VLLM_PLUGINS-unset}" "$@"\n')
    recorder.chmod(0o755)
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    done = subprocess.run(
        [SCRIPT, *arguments], env=env, capture_output=True, text=True, check=False
    )
    return done.returncode, shlex.split(done.stdout), done.stderr


def parse(words):
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser()).parse_args(words)


def parsed(words, names):
    values = parse(words)
    return {name: getattr(values, name) for name in names}


@pytest.mark.extended
def test_vllm_reads_the_second_nodes_command_as_meant(host, tmp_path):
    hosts = f"gb01,{socket.gethostname()}"
    arguments = hosts, "4", "/my models/target", '/my "drafter"', "--max-num-seqs", "256"
    _, (switch, plugins, command, *words), _ = command_line(tmp_path, *arguments, VLLM_PLUGINS="a")
    assert (switch, plugins, command) == ("1", "a,fiar", "serve")
    expected = {
        "model_tag": "/my models/target",
        "speculative_config": {"model": '/my "drafter"', "num_speculative_tokens": 3},
        "tensor_parallel_size": 8,
        "nnodes": 2,
        "node_rank": 1,
        "master_addr": "gb01",
        "headless": True,
        "max_num_seqs": 256,
    }
    assert host.run(parsed, words, list(expected)) == expected


def test_the_first_node_serves_and_a_drafter_can_be_in_the_target(tmp_path):
    _, words, _ = command_line(tmp_path, "a,b", "4", "target", "mtp", NODE_RANK="0")
    assert words[1] == "unset"
    assert words[-2:] == ["--speculative-config.method", "mtp"]


def layout_of_the_second_node(words):
    from vllm.engine.arg_utils import AsyncEngineArgs

    values = parse(words)
    values.model = values.model_tag
    config = AsyncEngineArgs.from_cli_args(values).create_engine_config(headless=values.headless)
    parallel = config.parallel_config
    ranks = parallel.data_parallel_rank, parallel.data_parallel_size_local
    return parallel.tensor_parallel_size, ranks, config.speculative_config


@pytest.mark.extended
def test_vllm_puts_the_second_replica_on_the_second_node(host, tmp_path):
    arguments = "127.0.0.1,127.0.0.1", "4", models.qwen3(tmp_path, 256), "-dp", "2"
    _, words, _ = command_line(tmp_path, *arguments, "--skip-tokenizer-init", NODE_RANK="1")
    assert host.run(layout_of_the_second_node, words[3:]) == (4, (1, 1), None)


@pytest.mark.parametrize(
    ("flags", "tp"),
    [([], "8"), (["-dp", "2"], "4"), (["--data_parallel_size=2", "-pp", "2"], "2")],
)
def test_no_drafter_is_needed_and_other_parallelism_takes_its_share(tmp_path, flags, tp):
    _, words, _ = command_line(tmp_path, "a,b", "4", "target", *flags, NODE_RANK="0")
    assert words[words.index("--tensor-parallel-size") + 1] == tp
    assert words[words.index("29501") + 1 :] == flags


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "Give the hosts"),
        (["a,b", "four"], "number of GPUs"),
        (["a,b", "4", "--port"], "Give the model"),
        (["a,b", "4", "target", "-dp", "3"], "8 GPUs do not divide into 3 replicas"),
        (["a,b", "4", "target", "-pp"], "do not divide"),
        (["a,b", "4", "target", "mtp"], "is not in the list"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, arguments, complaint):
    code, words, message = command_line(tmp_path, *arguments)
    assert (code, words) == (2, [])
    assert complaint in message


@contextmanager
def process_tree(command, env, log_path):
    """Starts `command`, and at the end kills it with all that it started."""
    with open(log_path, "w") as log:
        process = subprocess.Popen(
            command, env=env, stdout=log, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(Path(log_path).read_text())


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def ask(port, path, body=None):
    data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=300) as response:
        return json.loads(response.read() or "null")


def wait_until_serving(port, nodes):
    deadline = time.monotonic() + TIMEOUT_S
    while all(node.poll() is None for node in nodes) and time.monotonic() < deadline:
        with suppress(OSError):
            return ask(port, "health")
        time.sleep(1)
    pytest.fail("the server did not start")


@pytest.mark.release
@pytest.mark.timeout(2 * TIMEOUT_S)
def test_two_nodes_serve_uncompiled_and_report_their_routes_over_http(tmp_path):
    target, drafter = (models.qwen3(tmp_path, hidden, weights=True) for hidden in (256, 1024))
    port, master_port = free_ports(2)
    command = [SCRIPT, "127.0.0.1,127.0.0.1", "1", target, drafter]
    command += shlex.split(f"""
        --host 127.0.0.1 --port {port} --enforce-eager --skip-tokenizer-init --no-async-scheduling
        --max-model-len 128 --max-num-batched-tokens 128 --max-num-seqs 2
        --kv-cache-memory-bytes 33554432 --kernel-config.enable_jit_warmup false
        --compilation-config '{{"custom_ops": ["none"]}}'
    """)
    env = environment(tmp_path) | EAGER_ON
    env |= {
        "PATH": f"{Path(sys.executable).parent}:{env['PATH']}",
        "MASTER_PORT": str(master_port),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # as on GPUs
    }
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(process_tree(command, env | {"NODE_RANK": rank}, tmp_path / rank))
            for rank in "01"
        ]
        wait_until_serving(port, nodes)
        request = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
        assert ask(port, "v1/completions", request)["usage"]["completion_tokens"] == 4
        first, second = ask(port, "collective_rpc", {"method": "fiar_stats"})["results"]
    assert first == second | {"rank": 0}
    assert (first["backend"], first["fusion_tokens"]) == ("mnnvl", None)
    used = {(call["hidden"], call["pattern"]) for call in first["calls"]}
    assert used == {(256, "sum"), (1024, "sum")}

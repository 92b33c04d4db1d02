"""A process that imports vLLM once, on the stand-in, and forks a fresh copy for each job."""

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from multiprocessing import connection
from pathlib import Path

from tests.vllm.device import environment, models

_PRELOADED = (
    "vllm.engine.arg_utils",
    "vllm.compilation.passes.pass_manager",
    "vllm.distributed.device_communicators.cuda_communicator",
    "vllm.distributed.device_communicators.custom_all_reduce",
    "vllm.distributed.device_communicators.flashinfer_all_reduce",
    "vllm.distributed.device_communicators.quick_all_reduce",
    "vllm.distributed.device_communicators.symm_mem",
    "vllm.models.common.ops.fused_allreduce_rms_norm",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.worker_base",
    "fiar.vllm.compilation",
    "pytest",
)


class JobFailed(Exception):
    """Its text is the traceback in the job."""


class Host:
    """fiar's plugin is not loaded where a job starts, so each decides for itself by its `env`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.log = ""  # what the last job printed
        self._process = None

    def run(self, function, *args, env=None):
        """`function(*args)` in a new process. It must be importable, and its result picklable."""
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=environment(self.folder) | {"STAND_IN_FOLDER": str(self.folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        log = self.folder / "job.log"
        log.write_text("")
        try:
            pickle.dump((pickle.dumps((function, args)), env or {}, log), self._process.stdin)
            self._process.stdin.flush()
            outcome = pickle.load(self._process.stdout)
        except BaseException:  # such as the test's timeout
            self.close()
            raise
        finally:
            self.log = log.read_text()
            print(self.log)
        return _unwrap(outcome)

    def close(self):
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._process = None


def folder():
    """In a job: a place for files that last as long as the Host."""
    return os.environ["STAND_IN_FOLDER"]


def on_ranks(config, function, *args, before=None):
    """In a job: each rank's `function(rank, *args)`, inside vLLM's groups for `config`.

    `before(rank)` runs first, when the rank has no groups yet.
    """
    from vllm import distributed
    from vllm.config import set_current_vllm_config

    parallel = config.parallel_config
    sizes = parallel.tensor_parallel_size, parallel.pipeline_parallel_size

    def rank_main(rank, store):
        if before:
            before(rank)
        distributed.set_custom_all_reduce(not parallel.disable_custom_all_reduce)
        with set_current_vllm_config(config):
            distributed.init_distributed_environment(parallel.world_size, rank, store, rank, "gloo")
            distributed.initialize_model_parallel(*sizes)
            result = function(rank, *args)
        distributed.get_world_group().barrier()
        return result

    with tempfile.TemporaryDirectory() as scratch:
        store = f"file://{scratch}/store"
        return _in_forks([(rank_main, rank, store) for rank in range(parallel.world_size)])


def _in_forks(calls):
    """The results of `calls`, one process each. The first failure ends them all."""
    pids, pipes, results = [], {}, {}
    for index, (function, *args) in enumerate(calls):
        reader, writer = multiprocessing.Pipe(duplex=False)
        if (pid := os.fork()) == 0:
            writer.send(_outcome(function, *args))
            signal.pause()  # peers may still need what this process holds
        writer.close()
        pids.append(pid)
        pipes[reader] = index
    try:
        while pipes:
            for reader in connection.wait(pipes):
                results[pipes.pop(reader)] = _unwrap(reader.recv())
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return [results[index] for index in range(len(calls))]


def _outcome(function, *args):
    try:
        return pickle.dumps(function(*args)), None
    except JobFailed as failure:
        return None, str(failure)
    except BaseException:
        return None, traceback.format_exc()
    finally:
        sys.stdout.flush()


def _unwrap(outcome):
    result, failure = outcome
    if failure:
        raise JobFailed(failure)
    return pickle.loads(result)


def _job(call, env, log):
    os.environ.update(env)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    function, args = pickle.loads(call)
    return pickle.dumps(function(*args))


def _warm_up():
    """Does once what every job would otherwise spend seconds on."""
    for module in _PRELOADED:
        importlib.import_module(module)
    from vllm import ModelRegistry, plugins
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

    from fiar.serving import source
    from fiar.vllm.patches import ENGINE

    # Given as a class, a model is inspected here and not in a new interpreter.
    ModelRegistry.register_model("Qwen3ForCausalLM", Qwen3ForCausalLM)
    EngineArgs(**models.engine_arguments(models.qwen3(folder(), 256), 2)).create_engine_config()
    plugins.plugins_loaded = False  # fiar's was off, and a job may switch it on
    source.parse.cache_clear = lambda: None
    ENGINE.fit()
    gc.freeze()


def _serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    _warm_up()
    while sys.stdin.buffer.peek(1):
        job = (_job, *pickle.load(sys.stdin.buffer))
        try:
            outcome = _in_forks([job])[0], None
        except (JobFailed, EOFError) as failure:
            outcome = None, str(failure) or "the job died"
        pickle.dump(outcome, replies)
        replies.flush()


if __name__ == "__main__":
    importlib.import_module(__spec__.name)._serve()  # one JobFailed for this module and for jobs

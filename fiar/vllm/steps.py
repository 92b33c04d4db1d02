"""Keeps the tokens of a step with a failed call from leaving the worker."""

import math
from functools import partial
from typing import Any

import wrapt
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.v1.outputs import AsyncModelRunnerOutput

from fiar.serving.supervisor import Supervisor, serving_timeout_s
from fiar.vllm import linears, worker

# What executors call on a worker in order to serve. Warming up goes around them.
_STEPS = "execute_model", "sample_tokens", "execute_dummy_batch", "execute_model_ray"


def init_device(original: Any, wrapper: Any) -> None:
    """Allocates after vLLM's first memory reading, so that it counts against the KV cache, and
    before any graph capture, compiler, or memory pool that sleep would empty."""
    original()
    if not worker.has_model_on(group := get_tp_group()):  # the caller made the groups beforehand
        worker.attach(group, wrapper.vllm_config)
    if worker.workspace() is not None:
        guard_steps(wrapper, wrapper.vllm_config.parallel_config.distributed_executor_backend)
        if warm_up := getattr(wrapper, "compile_or_warm_up_model", None):
            wrapper.compile_or_warm_up_model = partial(linears.warm_up, warm_up)


def guard_steps(wrapper: Any, executor: object) -> None:
    # Under this executor vLLM sets a step no limit, and ranks run the user's code between steps.
    is_limited = executor != "external_launcher"
    limit_s = envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS if is_limited else math.inf
    for name in _STEPS:
        if step := getattr(wrapper, name, None):
            setattr(wrapper, name, partial(_run, step, limit_s))


def _run(step: Any, limit_s: float, /, *args: Any, **kwargs: Any) -> Any:
    if (live := worker.workspace()) is None:
        return step(*args, **kwargs)
    allreduce = live.allreduce
    timeout_s = serving_timeout_s(allreduce.timeout_s, limit_s)
    if timeout_s != allreduce.timeout_s:
        allreduce.timeout_s = timeout_s
    output = live.supervisor.guard(step, *args, **kwargs)
    is_pending = isinstance(output, AsyncModelRunnerOutput)
    return _GuardedOutput(output, live.supervisor) if is_pending else output


class _GuardedOutput(wrapt.BaseObjectProxy):
    """Under async scheduling the GPU is waited for here, on another thread."""

    def __init__(self, output: Any, supervisor: Supervisor) -> None:
        super().__init__(output)
        self._self_supervisor = supervisor

    def get_output(self) -> Any:
        return self._self_supervisor.guard(self.__wrapped__.get_output)

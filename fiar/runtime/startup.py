"""The steps of start-up. Each has a deadline and ends in an all-gather of statuses."""

import re
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import torch

from fiar.backends.base import Backend, BackendContext
from fiar.backends.collective import Collective
from fiar.distributed.deadline import (
    STEP_GRACE_S,
    TRIAL_TIMEOUT_S,
    call_with_deadline,
    start_thread,
)
from fiar.distributed.store import RanksMissing, StepFailed
from fiar.distributed.topology import IMEX_CHANNELS, why_not_one_host
from fiar.errors import FiarError, SetupError
from fiar.runtime.self_test import self_test

Result = TypeVar("Result")

SELF_TEST = "the self-test"

_BUILD_GRACE_S = 1800.0  # compiling waits for nobody, and can take many minutes
_DRAIN_S = 10.0
_REMEDY = "Restart every rank, and name another backend if it happens again"


class StepHung(SetupError):
    """This rank has a thread or a kernel that does not end, so no other backend can be tried."""


def set_up(kind: type[Backend], context: BackendContext, collective: Collective) -> Backend:
    """Raises StepFailed, on every rank, if they can go on without it."""
    backend = run_step(context, f"the build of {kind.name}", partial(kind, context), is_build=True)
    with closing_on_failure(backend):
        run_step(context, f"the allocation of {kind.name}", partial(_allocate, backend))
        test = partial(self_test, backend, collective)
        run_trial(context, f"{SELF_TEST} of {kind.name}", backend, test)
    return backend


@contextmanager
def closing_on_failure(backend: Backend) -> Iterator[None]:
    """Not after Ctrl-C, or when stuck: a step may still be at work on its memory."""
    try:
        yield
    except (StepFailed, RanksMissing):
        close(backend)
        raise


def close(backend: Backend) -> None:
    """Freeing waits for the GPU, where another backend's kernel may be stuck."""
    with suppress(TimeoutError):
        call_with_deadline(partial(_on_device, backend.context.device, backend.close), STEP_GRACE_S)


def run_step(
    context: BackendContext, purpose: str, body: Callable[[], Result], is_build: bool = False
) -> Result:
    """StepFailed means that `body` failed on some rank, and every rank's device still works."""
    deadline_s = context.store_group.timeout_s + (_BUILD_GRACE_S if is_build else STEP_GRACE_S)
    outcome = start_thread(partial(_on_device, context.device, body))
    if not wait([outcome], deadline_s).done:
        # The others name this rank when its status does not come.
        raise StepHung(f"{purpose} did not end within {deadline_s:g} s", remedy=_REMEDY)
    try:
        with context.store_group.propagating_errors(purpose):
            return outcome.result()
    except StepFailed as failure:
        if not is_build:
            _require_working_devices(context, purpose, failure)
        raise


def run_trial(
    context: BackendContext, purpose: str, backend: Backend | None, body: Callable[[], Result]
) -> Result:
    """A step that makes calls. Ranks enter them together, so a long wait means a broken link."""
    if backend:
        backend.set_timeout(min(context.store_group.timeout_s, TRIAL_TIMEOUT_S))
    result = run_step(context, purpose, body)
    if backend:
        backend.set_timeout(context.store_group.timeout_s)
    return result


def _require_working_devices(context: BackendContext, purpose: str, failure: StepFailed) -> None:
    try:
        with context.store_group.propagating_errors(f"the end of {purpose}"):
            try:
                call_with_deadline(partial(_drain, context.device), _DRAIN_S)
            except TimeoutError:
                raise SetupError("a kernel is still running") from None
    except StepFailed as lost:
        raise StepHung(
            f"{purpose} failed ({failure}) and left a GPU unusable ({lost})", remedy=_REMEDY
        ) from None


def _drain(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _on_device(device: torch.device, body: Callable[[], Result]) -> Result:
    """A new thread has no current GPU, and no context for calls to the driver."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.default_stream(device).query()
    return body()


def _allocate(backend: Backend) -> None:
    with _explaining_fabric_errors(backend.context):
        backend.open()


@contextmanager
def _explaining_fabric_errors(context: BackendContext) -> Iterator[None]:
    """A GPU can report a fabric that it may not use, and the driver's error does not say why."""
    try:
        yield
    except (FiarError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        gpu = context.topologies[context.store_group.rank].gpu
        if re.search("(?i)out.of.memory", str(error)):
            remedy = "Check for free GPU memory, and that the fabric has multicast objects left"
        elif gpu and gpu.nvlink_domain and not gpu.imex_channel:
            remedy = f"Create an IMEX channel: this rank has none in {IMEX_CHANNELS}"
        elif gpu and why_not_one_host(context.topologies):
            remedy = "Check that nvidia-imex runs on all these hosts, with one channel in common"
        else:
            raise
        raise SetupError(f"{type(error).__name__}: {error}. {remedy}") from error

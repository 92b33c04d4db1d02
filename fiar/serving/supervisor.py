"""Stops an engine's worker once a call has failed, and names the ranks at fault and their hosts."""

import logging
import os
import threading
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from fiar.backends.base import Backend
from fiar.distributed.store import describe_by_rank
from fiar.errors import PeerError

Result = TypeVar("Result")

logger = logging.getLogger("fiar")

GRACE_S = 10.0
_POLL_S = 0.2
# A kernel may compile at its first call while serving, on one rank alone. So fiar gives up on no
# more steps than the engine would, but for the time that it needs to be the first to say why.
_SHARE_OF_STEP_LIMIT = 0.8


def serving_timeout_s(start_up_timeout_s: float, step_limit_s: float) -> float:
    """`step_limit_s` is how long the engine waits for a step."""
    return min(start_up_timeout_s, _SHARE_OF_STEP_LIMIT * step_limit_s)


class Supervisor:
    """The step that made a failed call may never return: FlashInfer's kernels wait for good, and
    so does NCCL after fiar's. So a thread looks too, and ends the process `grace_s` after a failure
    unless the engine has shut down by then."""

    def __init__(self, backends: Collection[Backend]) -> None:
        self.failure: PeerError | None = None
        self.grace_s = GRACE_S
        self.hosts = [rank.host for first in [*backends][:1] for rank in first.context.topologies]
        self._backends, self._is_holding = backends, False
        self._lock, self._stopping = threading.Lock(), threading.Event()
        threading.Thread(target=self._watch, name="fiar-supervisor", daemon=True).start()

    def guard(self, step: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
        """What `step` returns, unless a call that has ended by then has failed.

        It reads flags in host memory and waits for nothing. So guard whatever waits for the tokens.
        """
        try:
            return step(*args, **kwargs)
        finally:
            if failure := self._look():
                raise PeerError(failure.args[0], failure.ranks, remedy=failure.remedy)

    def hold_failed_calls(self) -> None:
        """For an engine that sends results on from the GPU, where no check on the host is in time.

        A failed call then never ends, so nothing that is queued behind it runs. A shutdown would
        let it go, so the process ends as soon as the failure is seen.
        """
        self._is_holding = True
        for backend in self._backends:
            backend.hold_failed_calls()

    def stop(self, *, wait: bool) -> None:
        """Must come before the backends close. With `wait`, queued calls finish or fail first."""
        self._look(wait)
        with self._lock:
            self._stopping.set()

    def _look(self, wait: bool = False) -> PeerError | None:
        with self._lock:
            if not (self.failure or self._stopping.is_set()):
                try:
                    for backend in self._backends:
                        backend.check(wait)
                except PeerError as error:
                    self._fail(error)
        return self.failure

    def _fail(self, error: PeerError) -> None:
        hosts = describe_by_rank({rank: self.hosts[rank] for rank in error.ranks})
        self.failure = PeerError(
            f"tensor-parallel {error.args[0]} (hosts: {hosts})",
            error.ranks,
            remedy="Read that worker's log, check its GPU, and restart the server",
        )
        logger.error("fiar: %s", self.failure)
        if self._is_holding:
            _end_process()

    def _watch(self) -> None:
        while not self._stopping.wait(_POLL_S):
            if self._look() and not self._stopping.wait(self.grace_s):
                _end_process()


def _end_process() -> None:
    logger.error("fiar: ending this worker, since its calls cannot go on")
    os._exit(1)  # the main thread may be waiting for the GPU

"""Deadlines for calls and waits that have none of their own."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")

# A step of start-up gets this long past the timeout, so that a wait in it can name the late rank.
STEP_GRACE_S = 30.0
# How long a call of a self-test or of the timing waits for its peers.
TRIAL_TIMEOUT_S = 30.0


def call_with_deadline(function: Callable[[], Result], timeout_s: float) -> Result:
    """Raises TimeoutError, and leaves the call behind on a thread that cannot hold up exit."""
    return start_thread(function).result(timeout_s)


def start_thread(function: Callable[[], Result]) -> Future[Result]:
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        name = f"fiar-deadline of {threading.current_thread().name}"
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError:  # Python 3.12 starts no thread once it is running exit handlers
        run()
    return outcome


def poll(timeout_s: float, longest_pause_s: float = 0.02) -> Iterator[None]:
    """Yields until the time is up, with pauses that grow from 0.2 ms."""
    deadline_s, pause_s = time.monotonic() + timeout_s, 0.0002
    while True:
        yield
        if time.monotonic() > deadline_s:
            return
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, longest_pause_s)

"""A deadline for calls that have none of their own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def call_with_deadline(function: Callable[[], Result], timeout_s: float) -> Result:
    """Raises TimeoutError, and leaves the call behind on a thread that cannot hold up exit."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="fiar-deadline", daemon=True).start()
    return outcome.result(timeout_s)

"""A command that is run with all that it starts, and leaves nothing behind."""

import os
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from fiar.errors import FiarError, UsageError

POLL_S = 0.1
_GRACE_S = 30  # from SIGTERM to SIGKILL
_QUOTED_LINES = 20


class ProcessTree:
    """Runs `command` in a session of its own, with its output in the file `log`.

    Leaving the `with` block ends every process of that session, and those that they started.
    """

    def __init__(
        self, name: str, command: Sequence[str], variables: Mapping[str, str], log: Path
    ) -> None:
        self._name, self._log = name, log
        self._seen: set[psutil.Process] = set()
        try:
            with log.open("wb") as output:
                self.leader = subprocess.Popen(
                    command,
                    env=os.environ | {"PYTHONUNBUFFERED": "1", **variables},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
        except OSError as error:
            raise UsageError(f"cannot start {name}, {command[0]!r}: {error.strerror}") from None

    def __enter__(self) -> "ProcessTree":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._signal_and_wait(psutil.Process.terminate)
        finally:  # also at once, on a second Ctrl-C
            self._signal_and_wait(psutil.Process.kill)

    def output(self) -> str:
        return self._log.read_text(encoding="utf-8", errors="replace")

    def failure(self, what: str) -> FiarError:
        """An error that says that the command did `what`, with the end of its log."""
        lines = self.output().splitlines()[-_QUOTED_LINES:]
        quoted = "".join(f"\n  {line[:400]}" for line in lines)
        return FiarError(
            f"{self._name} {what}. Its log ends:{quoted}\n"
            f"For the cause, try: fiar explain {shlex.quote(str(self._log))}"
        )

    def require_running(self) -> None:
        """A launcher may exit with 0 and leave its server in the background."""
        status = self.leader.poll()
        if status or (status == 0 and not self.members()):
            raise self.failure(f"exited with status {status}")

    def members(self) -> set[psutil.Process]:
        """Those that are running. One that was seen once stays a member if its parent exits."""
        self.leader.poll()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.leader.pid or process in self._seen:
                    self._seen |= {process, *process.children()}
        return set(filter(_is_running, self._seen))

    def _signal_and_wait(self, send: Callable[[psutil.Process], None]) -> None:
        deadline_s = time.monotonic() + _GRACE_S
        signalled: set[psutil.Process] = set()
        while (members := self.members()) and time.monotonic() < deadline_s:
            for process in members - signalled:
                with suppress(psutil.Error):
                    send(process)
            signalled |= members
            time.sleep(POLL_S)


def _is_running(process: psutil.Process) -> bool:
    """A zombie's main thread has ended. It holds its port until the other threads have too."""
    with suppress(psutil.Error):
        has_ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not has_ended
    return False

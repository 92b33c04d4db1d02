"""A deadline for a native call that holds Python's lock, which only another process can keep.

That process runs this file, and so it imports nothing of fiar's.
"""

import logging
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_KILL_GRACE_S = 2.0  # for Python to show that it runs
_RETRY_S = 0.1
_LOG_WAIT_S = 1.0
_STDERR = 2


@contextmanager
def watched(socket_path: str, wake_s: float, kill_s: float, kill_message: str) -> Iterator[None]:
    """From `wake_s` on, a wait on this process's datagram socket gets an empty message.

    If Python cannot run at `kill_s`, `kill_message` goes to stderr and the process is killed.
    """
    watchdog = _start(os.getpid(), socket_path, wake_s, kill_s + _KILL_GRACE_S, kill_message)
    if watchdog is None:
        yield
        return
    with watchdog:
        disarm = threading.Timer(kill_s, watchdog.kill)
        disarm.daemon = True
        try:
            disarm.start()
            yield
        finally:
            disarm.cancel()
            watchdog.kill()


def _start(*arguments: object) -> subprocess.Popen[bytes] | None:
    """A program that embeds Python may have no interpreter to start, and works without one."""
    python = "" if getattr(sys, "frozen", False) else sys.executable or ""  # frozen: the program
    command = [python, "-I", "-S", __file__, *map(str, arguments)]
    try:
        # In a session of its own, to outlast a Ctrl-C that this process cannot act on.
        return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    except OSError as error:
        logging.getLogger("fiar").warning(
            "torch's exchange of handles has no deadline: cannot start Python (%s)", error
        )
        return None


def _watch(pid: int, socket_path: str, wake_s: float, kill_s: float, kill_message: str) -> None:
    def has_ended(wait_s: float) -> bool:
        return bool(select.select([sys.stdin], [], [], max(wait_s, 0))[0]) or os.getppid() != pid

    if has_ended(wake_s):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        left_s = kill_s - wake_s
        while left_s > 0:
            with suppress(OSError):  # the socket is not there, or is full
                sender.sendto(b"", socket.MSG_DONTWAIT, socket_path)
            if has_ended(_RETRY_S):
                return
            if not _is_stopped(pid):
                left_s -= _RETRY_S
    with suppress(OSError):
        if select.select([], [_STDERR], [], _LOG_WAIT_S)[1]:  # a full pipe must not stay the kill
            os.write(_STDERR, f"{kill_message}\n".encode())
    if not has_ended(0):  # else the number may be another process's by now
        os.kill(pid, signal.SIGKILL)  # a handler for any other signal would need Python's lock


def _is_stopped(pid: int) -> bool:
    """By Ctrl-Z, a scheduler or a debugger, which does not make it frozen."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1] in (b"T", b"t")
    return False


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), float(sys.argv[4]), sys.argv[5])

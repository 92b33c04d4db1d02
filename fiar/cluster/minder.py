"""A deadline for a native call that holds Python's lock, which only another process can keep.

That process runs this file, and so it imports nothing of fiar's.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_KILL_GRACE_S = 2.0  # for Python to show that it runs
_RETRY_S = 0.1


@contextmanager
def minded(socket_path: str, wake_s: float, kill_s: float, last_words: str) -> Iterator[None]:
    """From `wake_s` on, a wait on this process's datagram socket gets an empty message.

    If Python cannot run at `kill_s`, `last_words` go to stderr and the process is killed.
    """
    arguments = map(str, (os.getpid(), socket_path, wake_s, kill_s + _KILL_GRACE_S, last_words))
    command = [sys.executable, "-I", "-S", __file__, *arguments]
    # In a session of its own, to outlast a Ctrl-C that this process cannot act on.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as minder:
        reprieve = threading.Timer(kill_s, minder.kill)
        reprieve.daemon = True
        try:
            reprieve.start()
            yield
        finally:
            reprieve.cancel()
            minder.kill()


def _mind(pid: int, socket_path: str, wake_s: float, kill_s: float, last_words: str) -> None:
    def has_ended(wait_s: float) -> bool:
        return bool(select.select([sys.stdin], [], [], max(wait_s, 0))[0]) or os.getppid() != pid

    if has_ended(wake_s):
        return
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        for _ in range(round((kill_s - wake_s) / _RETRY_S)):
            with suppress(OSError):  # the socket is not there, or is full
                sender.sendto(b"", socket.MSG_DONTWAIT, socket_path)
            if has_ended(_RETRY_S):
                return
    try:
        sys.stderr.write(f"{last_words}\n")
    finally:
        os.kill(pid, signal.SIGKILL)  # a handler for any other signal would need Python's lock


if __name__ == "__main__":
    _mind(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), float(sys.argv[4]), sys.argv[5])

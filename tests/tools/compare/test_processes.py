import sys
import time

import psutil

from fiar.tools.compare.processes import ProcessTree

MAIN_THREAD_ENDS_FIRST = """
import ctypes, threading, time
threading.Thread(target=time.sleep, args=[20]).start()
ctypes.CDLL(None).pthread_exit(0)
"""


def test_a_process_counts_until_its_last_thread_has_ended(tmp_path):
    command = [sys.executable, "-c", MAIN_THREAD_ENDS_FIRST]
    with ProcessTree("it", command, {}, tmp_path / "log") as tree:
        process = psutil.Process(tree.leader.pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)
        assert tree.members() == {process}

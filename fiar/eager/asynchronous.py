"""Sums that the caller waits for later.

It may meet its peers elsewhere first, so such a sum must hold up neither its thread nor its stream.
"""

import threading
from collections import deque
from datetime import timedelta
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from fiar.allreduce import AllReduce
from fiar.backends.streams import is_capturing

_IDLE_S = 0.2  # then a worker thread ends. To start one for each sum would double its cost
# What worker threads met, by the storage of the tensor that was left unsummed.
failures: WeakKeyDictionary[torch.UntypedStorage, Exception] = WeakKeyDictionary()


class Work(dist.Work):
    """torch's own Work for a future takes no timeout, and hides a failure."""

    def __init__(self, future: Future) -> None:
        super().__init__()
        self._future = future

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not self._future.done():
            done = threading.Event()
            self._future.add_done_callback(lambda _: done.set())
            if not done.wait(timeout.total_seconds()):
                raise RuntimeError(f"the all-reduce timed out after {timeout.total_seconds()} s")
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        """Once it is, the current stream may use the result."""
        return self._future.done() and self.wait()

    def result(self) -> list[Tensor]:
        return self._future.wait()

    def get_future(self) -> Future:
        return self._future

    def block_current_stream(self) -> None:
        self.wait()

    synchronize = block_current_stream


def sum_in_place(ar: AllReduce, tensor: Tensor) -> None:
    data = tensor.data  # torch's own all-reduce does not count as a change for autograd
    ar.all_reduce(data, out=data)


def completed(tensor: Tensor, orders_streams: bool) -> Future:
    """With `orders_streams`, a stream that waits for it is put behind the current one."""
    future: Future = Future(devices=[tensor.device] if orders_streams and tensor.is_cuda else None)
    future.set_result([tensor])
    return future


class SideStream:
    def __init__(self, ar: AllReduce) -> None:
        self._ar, self._stream = ar, torch.cuda.Stream(ar.device)

    def submit(self, tensor: Tensor) -> Future:
        stream = torch.cuda.current_stream(tensor.device)
        if not is_capturing():  # a graph could not free the tensor until its capture ends
            self._stream.wait_stream(stream)
            tensor.record_stream(stream := self._stream)
        with torch.cuda.stream(stream):
            sum_in_place(self._ar, tensor)
            return completed(tensor, orders_streams=True)


class WorkerThread:
    """It holds `ar`'s lock while it has sums to make, so that no later call overtakes them."""

    def __init__(self, ar: AllReduce) -> None:
        self._ar = ar
        self._queue: deque[tuple[Tensor, Future]] = deque()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._has_lock = False

    def submit(self, tensor: Tensor) -> Future:
        future: Future = Future()
        if threading.current_thread() is self._thread:  # a future's callback, which may wait for it
            self._run(tensor, future)
            return future
        with self._changed:
            self._queue.append((tensor, future))
            if self._thread is None:  # not a pool's, which refuses work once the main thread ends
                self._thread = threading.Thread(target=self._serve, daemon=False)
                self._thread.start()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._has_lock or not self._queue)
        return future

    def _serve(self) -> None:
        while True:
            with self._changed:
                if not self._changed.wait_for(lambda: self._queue, _IDLE_S):
                    self._thread = None
                    return
            with self._ar._runner.lock:
                while job := self._take_job():
                    self._run(*job)

    def _take_job(self) -> tuple[Tensor, Future] | None:
        with self._changed:
            self._has_lock = bool(self._queue)
            self._changed.notify_all()
            return self._queue.popleft() if self._queue else None

    def _run(self, tensor: Tensor, future: Future) -> None:
        try:
            sum_in_place(self._ar, tensor)
        except Exception as error:
            failures[tensor.untyped_storage()] = error
            future.set_exception(error)
        else:
            future.set_result([tensor])

"""A GPU that can be held busy: the real one, or a stand-in for its streams and native planners.

The staging tests run unchanged on both, and always through FlashInfer's own Python classes.
"""

import contextlib
import hashlib
import importlib
import threading
import types
import weakref

import torch


class RealGpu:
    device = "cuda"
    _HOLD_CYCLES = 600_000_000  # a third of a second

    def hold(self):
        """Block the stream. Returns a function that says if all later work is still queued."""
        torch.cuda._sleep(self._HOLD_CYCLES)
        reached = torch.cuda.Event()
        reached.record()
        return lambda: not reached.query()

    def finish(self):
        torch.cuda.synchronize()

    def snapshot(self, tensor):
        return tensor.clone()

    def upload(self, pinned):
        return pinned.to(self.device, non_blocking=True)

    @contextlib.contextmanager
    def capture(self):
        counter = torch.zeros(1, device=self.device)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter += 1
            yield
        graph.replay()
        assert counter.item() == 1, "the capture did not survive"

    def pinned_bytes(self):
        """What torch holds from the driver, in use or cached."""
        stats = torch.cuda.host_memory_stats()
        return max(stats.get(f"{kind}_bytes.current", 0) for kind in ("allocated", "reserved"))

    def drop_cached_pinned_memory(self):
        torch._C._host_emptyCache()


class SimulatedStream:
    """Runs work at once, or queues it while held."""

    def __init__(self):
        self.held, self.queue, self.cuda_stream = False, [], id(self)
        self._lock = threading.RLock()

    def submit(self, work):
        with self._lock:
            self.queue.append(work)
            self.run_while(lambda: not self.held)

    def run_while(self, condition):
        with self._lock:
            while self.queue and condition():
                self.queue.pop(0)()


class SimulatedEvent:
    def __init__(self, gpu):
        self._gpu, self._stream, self._pending = gpu, None, []

    def record(self, stream=None):
        self._stream, self._pending = stream or self._gpu.stream, [True]
        self._stream.submit(self._pending.clear)

    def query(self):
        return not self._pending

    def synchronize(self):
        if self._pending:
            self._stream.run_while(lambda: self._pending)


class SimulatedGpu:
    """As on a GPU, a queued copy reads pinned memory when it runs and pageable memory at once."""

    device = "cpu"

    def __init__(self, monkeypatch):
        self._streams = [SimulatedStream()]
        self._local = threading.local()
        self._capturing = False
        self._pinned = weakref.WeakValueDictionary()
        self._peak_pinned_bytes = 0

        def is_pinned(tensor):
            return tensor.untyped_storage().data_ptr() in self._pinned

        for name in "empty", "zeros", "empty_like", "zeros_like":
            monkeypatch.setattr(torch, name, self._pinning(getattr(torch, name)))
        monkeypatch.setattr(torch.Tensor, "is_pinned", is_pinned)
        for name, stand_in in {
            "Event": lambda **_: SimulatedEvent(self),
            "current_stream": lambda device=None: self.stream,
            "device": lambda device: contextlib.nullcontext(),
            "get_device_capability": lambda device=None: (8, 0),
            "get_device_properties": lambda device: types.SimpleNamespace(multi_processor_count=8),
            "is_current_stream_capturing": lambda: self._capturing,
            "synchronize": lambda device=None: self.finish(),
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(
            torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream.cuda_stream, raising=False
        )
        monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: self._capturing)
        planner = types.SimpleNamespace(plan=self._plan)
        for name in "decode", "prefill", "pod", "sparse", "mla._core", "utils":
            module = importlib.import_module(f"flashinfer.{name}")
            for attribute in vars(module):
                if attribute.startswith("get_batch_") and attribute.endswith("_module"):
                    monkeypatch.setattr(module, attribute, lambda *_, **__: planner)
                elif attribute == "get_compute_capability":
                    monkeypatch.setattr(module, attribute, lambda device: (8, 0))

    @property
    def stream(self):
        return getattr(self._local, "stream", self._streams[0])

    @contextlib.contextmanager
    def new_stream(self):
        previous, self._local.stream = self.stream, SimulatedStream()
        self._streams.append(self.stream)
        try:
            yield
        finally:
            self._local.stream = previous

    def hold(self):
        self.stream.held = True
        reached = SimulatedEvent(self)
        reached.record()
        return lambda: not reached.query()

    def finish(self):
        for stream in self._streams:
            stream.held = False
            stream.run_while(lambda: True)

    def snapshot(self, tensor):
        copy = torch.empty_like(tensor)
        self.stream.submit(lambda: copy.copy_(tensor))
        return copy

    def upload(self, host):
        return self.snapshot(host if host.is_pinned() else host.clone())

    @contextlib.contextmanager
    def capture(self):
        self._capturing = True
        try:
            yield
        finally:
            self._capturing = False

    def pinned_bytes(self):
        """The peak, since torch keeps freed pinned memory for itself."""
        return self._peak_pinned_bytes

    def drop_cached_pinned_memory(self):
        self._peak_pinned_bytes = 0

    def _plan(self, scratch, destination, staging, *arguments):
        assert staging.nbytes >= destination.nbytes
        digest = hashlib.sha256()
        for argument in arguments:
            digest.update(str(argument.tolist() if torch.is_tensor(argument) else "").encode())
        metadata = staging[: digest.digest_size]
        metadata.copy_(torch.tensor(list(digest.digest())))
        uploaded = self.upload(metadata)
        self.stream.submit(lambda: destination[: len(uploaded)].copy_(uploaded))
        return [0]

    def _pinning(self, make):
        def make_pinned(*arguments, pin_memory=False, **options):
            tensor = make(*arguments, **options)
            if pin_memory:
                self._pinned[tensor.data_ptr()] = tensor
                held_bytes = sum(pinned.nbytes for pinned in list(self._pinned.values()))
                self._peak_pinned_bytes = max(self._peak_pinned_bytes, held_bytes)
            return tensor

        return make_pinned

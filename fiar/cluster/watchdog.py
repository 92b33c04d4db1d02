"""Names the rank that is behind, for kernels that wait without limit."""

import logging
import threading
import time
import weakref
from dataclasses import dataclass

import torch.distributed as dist

from fiar.cluster.council import Council
from fiar.cluster.deadline import call_with_deadline
from fiar.errors import PeerError, name_ranks

logger = logging.getLogger("fiar")


@dataclass
class _Sighting:
    beat: int
    launches: int
    heard_s: float  # when its beat last changed
    level_s: float  # when it last launched, or was not behind


class Watchdog:
    """Each rank publishes a heartbeat and its launch count from a thread.

    A peer that is silent for `timeout_s`, or stays behind for that long, is logged and put in
    `failure`. Graph replays are not counted, so under replay only silence shows.
    """

    def __init__(self, council: Council) -> None:
        self.launches = 0
        self.failure: PeerError | None = None
        self._rank, self._timeout_s = council.rank, council.timeout_s
        self._keys = [f"watchdog/{rank}" for rank in range(council.size)]
        self._store = council.store.clone()  # a connection serves one thread at a time
        self._store.set(self._keys[self._rank], "0 0")
        council.gather(None, "the watchdog's start")
        stopping = threading.Event()
        thread = threading.Thread(
            target=self._watch, args=(stopping,), name="fiar-watchdog", daemon=True
        )
        thread.start()
        # Also runs at exit, when a thread that is still inside the store would abort the process.
        self.stop = weakref.finalize(self, _stop, stopping, thread)

    def _watch(self, stopping: threading.Event) -> None:
        now_s, beat = time.monotonic(), 0
        seen = [_Sighting(0, 0, now_s, now_s) for _ in self._keys]
        while not stopping.wait(min(self._timeout_s / 8, 5.0)):
            beat += 1
            launches, reports = self.launches, self._exchange(beat, self._timeout_s)
            if reports is None:
                self._report([0], "rank 0, or the launcher that hosts the store, does not answer")
                return
            now_s = time.monotonic()
            for sighting, (peer_beat, peer_launches) in zip(seen, reports, strict=True):
                if peer_beat != sighting.beat or peer_beat < 0:
                    sighting.beat, sighting.heard_s = peer_beat, now_s
                if peer_launches != sighting.launches or peer_launches >= launches:
                    sighting.launches, sighting.level_s = peer_launches, now_s
            limit_s = now_s - self._timeout_s
            late = [r for r, each in enumerate(seen) if min(each.heard_s, each.level_s) < limit_s]
            if late and not self.failure:
                counts = ", ".join(str(seen[rank].launches) for rank in late)
                self._report(
                    late,
                    f"{name_ranks(late)} made no progress for {self._timeout_s:g} s "
                    f"(launches: {counts}, against {launches} on rank {self._rank})",
                )
        self._exchange(-1, 1.0)  # silence after a close is no fault

    def _exchange(self, beat: int, timeout_s: float) -> list[tuple[int, ...]] | None:
        def exchange() -> list[bytes]:
            self._store.set(self._keys[self._rank], f"{beat} {self.launches}")
            return self._store.multi_get(self._keys)

        try:
            return [
                tuple(map(int, each.split())) for each in call_with_deadline(exchange, timeout_s)
            ]
        except (TimeoutError, dist.DistError):
            return None

    def _report(self, ranks: list[int], message: str) -> None:
        self.failure = self.failure or PeerError(message, ranks)
        logger.error("fiar: %s", message)


def _stop(stopping: threading.Event, thread: threading.Thread) -> None:
    stopping.set()
    thread.join(2.0)

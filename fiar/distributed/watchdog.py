"""Names the rank that is behind, for kernels that wait without limit."""

import logging
import threading
import time
import weakref
from dataclasses import dataclass, field

from fiar.distributed.deadline import call_with_deadline, poll
from fiar.distributed.heartbeats import CLOSED, Heartbeat, open_board
from fiar.distributed.store import StoreGroup
from fiar.errors import PeerError, name_ranks

logger = logging.getLogger("fiar")

_LONGEST_BEAT_S = 0.5


@dataclass
class _PeerState:
    last: Heartbeat = field(default_factory=Heartbeat)
    silent_s: float = 0.0
    behind_s: float = 0.0  # with no launch of its own meanwhile

    def update(self, now: Heartbeat, own_launches: int, elapsed_s: float) -> None:
        is_silent = now.beat == self.last.beat != CLOSED
        is_behind = now.launches == self.last.launches < own_launches
        self.silent_s = self.silent_s + elapsed_s if is_silent else 0.0
        self.behind_s = self.behind_s + elapsed_s if is_behind else 0.0
        self.last = now


class Watchdog:
    """Each rank publishes a heartbeat and its launch count from a thread.

    A peer that is silent for `timeout_s`, or stays behind for that long, is logged
    and put in `failure`. Whoever replays a graph adds its launches, or else only silence shows.
    """

    def __init__(self, store_group: StoreGroup) -> None:
        self.launches = 0
        self.failure: PeerError | None = None
        self._store_group = store_group
        self._seen = [_PeerState() for _ in range(store_group.size)]
        self._board = open_board(store_group)
        stopping = threading.Event()
        thread = threading.Thread(
            target=self._watch, args=(stopping,), name="fiar-watchdog", daemon=True
        )
        thread.start()
        # Also runs at exit, when a thread that is still inside the store would abort the process.
        self.stop = weakref.finalize(self, _stop, stopping, thread)

    @property
    def _beat_s(self) -> float:
        return min(self._store_group.timeout_s / 8, _LONGEST_BEAT_S)

    def _watch(self, stopping: threading.Event) -> None:
        beat, then_s, lost_since_s = 0, time.monotonic(), None
        while not stopping.wait(self._beat_s):
            beat += 1
            launches, asked_s = self.launches, time.monotonic()
            everyone = self._exchange(beat, self._store_group.timeout_s)
            now_s = time.monotonic()
            if everyone is None:
                if lost_since_s is None:
                    lost_since_s = asked_s
                if self._gives_up(now_s - lost_since_s):
                    return
                continue
            # A long gap is this rank's own: the whole job may have been suspended.
            elapsed_s, then_s, lost_since_s = min(now_s - then_s, 2 * self._beat_s), now_s, None
            for state, heartbeat in zip(self._seen, everyone, strict=True):
                state.update(heartbeat, launches, elapsed_s)
            self._report_late_ranks(launches)
        self._sign_off()

    def _gives_up(self, lost_s: float) -> bool:
        """Losing the board says something about a rank only if that rank hosts it."""
        if not self._board.goes_with_rank_0:
            return False
        if self._seen[0].last.beat == CLOSED:
            return True
        if is_overdue := lost_s >= self._store_group.timeout_s:
            self._report([0], "rank 0, or the launcher that hosts the store, is silent")
        return is_overdue

    def _report_late_ranks(self, launches: int) -> None:
        timeout_s = self._store_group.timeout_s
        waits_s = [max(peer.silent_s, peer.behind_s) for peer in self._seen]
        if max(waits_s) < timeout_s:
            return
        # Ranks that stopped together are first missed a beat or two apart.
        limit_s = timeout_s - 3 * self._beat_s
        late = [rank for rank, wait_s in enumerate(waits_s) if wait_s >= limit_s]
        counts = ", ".join(str(self._seen[rank].last.launches) for rank in late)
        self._report(
            late,
            f"{name_ranks(late)} made no progress for {timeout_s:g} s "
            f"(launches: {counts}, against {launches} on rank {self._store_group.rank})",
        )

    def _sign_off(self) -> None:
        """If the board goes with rank 0, that rank stays until the others have seen why."""
        before = self._exchange(CLOSED, 1.0)
        is_host = self._store_group.rank == 0 and self._board.goes_with_rank_0
        if not is_host or before is None or self.failure:
            return
        for _ in poll(3 * self._beat_s):
            everyone = self._exchange(CLOSED, 1.0)
            if everyone is None or all(
                now.beat == CLOSED or now.beat > then.beat + 1
                for now, then in zip(everyone, before, strict=True)
            ):
                return

    def _exchange(self, beat: int, timeout_s: float) -> list[Heartbeat] | None:
        own = Heartbeat(beat, self.launches)
        try:
            return call_with_deadline(lambda: self._board.exchange(own), timeout_s)
        except (OSError, RuntimeError) as error:  # TimeoutError is an OSError
            logger.debug("fiar: the watchdog missed a beat: %r", error)
            return None

    def _report(self, ranks: list[int], message: str) -> None:
        if not self.failure:
            self.failure = PeerError(message, ranks)
            logger.error("fiar: %s", message)


def _stop(stopping: threading.Event, thread: threading.Thread) -> None:
    stopping.set()
    thread.join(3.0)

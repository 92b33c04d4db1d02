"""All-gathers of values and errors among the ranks of a group, through its key-value store.

A store needs no GPU and no working collective, and unlike a barrier it shows who is missing.
"""

import json
import os
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import psutil
import torch.distributed as dist

from fiar.distributed.deadline import call_with_deadline, poll
from fiar.errors import FiarError, SetupError, name_ranks

Value = TypeVar("Value")

# How long past a deadline the store itself may take to answer.
_STORE_GRACE_S = 2.0
_REMEDY = "Read the log there, and restart every rank"


class StepFailed(SetupError):
    """Some rank failed a step of set-up. All know it and are in step, so they can try another."""

    def __init__(
        self, message: str, reasons: Mapping[int, str] | None = None, purpose: str = ""
    ) -> None:
        super().__init__(message)
        self.reasons, self.purpose = dict(reasons or {}), purpose


class RanksMissing(SetupError):
    """`ranks` are missing, so no further all-gather can complete."""

    def __init__(
        self, message: str, ranks: Iterable[int] = (), *, remedy: str | None = None
    ) -> None:
        super().__init__(message, remedy=remedy)
        self.ranks = sorted(ranks)


class Process(NamedTuple):
    """Tells whether a rank on the same host has died, which needs no timeout."""

    boot_id: str  # empty where /proc does not say
    pid_namespace: str
    pid: int

    @classmethod
    def current(cls) -> "Process":
        with suppress(OSError):
            if os.readlink("/proc/self") == str(os.getpid()):  # else /proc is another namespace's
                boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
                return cls(boot_id, os.readlink("/proc/self/ns/pid"), os.getpid())
        return cls("", "", os.getpid())

    def sees_dead(self, other: "Process") -> bool:
        if not self.boot_id or self[:2] != other[:2]:
            return False
        try:
            os.kill(other.pid, 0)  # psutil alone would take one that /proc hides for dead
            status = psutil.Process(other.pid).status()
        except (OSError, psutil.Error) as error:
            return isinstance(error, ProcessLookupError)
        return status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)  # as yet unreaped


class StoreGroup:
    """Every rank must make the same calls on its StoreGroup, in the same order."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self.rank, self.size, self.timeout_s = rank, size, timeout_s
        self._rounds = self._rounds_erased = 0
        self._process = Process.current()
        self._processes: list[Process] = []  # known from the first round on
        self._missing: RanksMissing | None = None
        self._allow(timeout_s)
        serial = self._ask(store.add, f"fiar/groups/{rank}", 1)
        self.store = dist.PrefixStore(f"fiar/{serial}", store)

    @classmethod
    def of(cls, group: dist.ProcessGroup, timeout_s: float) -> "StoreGroup":
        return cls(group.get_group_store(), group.rank(), group.size(), timeout_s)

    def all_gather(
        self, value: Value, purpose: str = "set-up", meanwhile: Callable[[], object] | None = None
    ) -> list[Value]:
        """Every rank's value, in rank order. `purpose` completes 'did not reach ...'.

        `meanwhile` is called over and over during the wait.
        """
        return self._round(value, None, purpose, meanwhile)

    @contextmanager
    def propagating_errors(self, purpose: str) -> Iterator[None]:
        """Propagates errors: if the body raises on any rank, StepFailed is raised on all.

        The body may gather. A rank that fails sends its error in whichever round comes next.
        """
        try:
            yield
        except (StepFailed, RanksMissing):
            raise
        except Exception as error:
            known = isinstance(error, FiarError)
            self._round(None, str(error) if known else f"{type(error).__name__}: {error}", purpose)
        self._round(None, None, purpose)

    def failure_on_all_ranks(self, reason: str) -> StepFailed:
        """For a failure that every rank knows of already."""
        return StepFailed(reason, dict.fromkeys(range(self.size), reason))

    def require_agreement(self, settings: Mapping[str, object]) -> None:
        everyone = self.all_gather({name: str(value) for name, value in settings.items()})
        differences = []
        # Ranks with different versions of fiar may not even have the same settings.
        for name in dict.fromkeys(name for own in everyone for name in own):
            values = {rank: own.get(name, "unset") for rank, own in enumerate(everyone)}
            if len(set(values.values())) > 1:
                differences.append(f"{name}: {describe_by_rank(values)}")
        if differences:
            raise SetupError("the ranks disagree on " + "; and on ".join(differences))

    def first_offer(self, key: str, value: Value) -> Value:
        """What the first rank to offer a value under `key` offered. It waits for no rank."""
        self._allow(self.timeout_s)
        offer = f"offer/{key}", "", pickle.dumps(value)
        return pickle.loads(self._ask(self.store.compare_set, *offer))

    def monitored_barrier(self, wait_s: float) -> list[int] | None:
        """A monitored barrier after a failure: the missing ranks, or None if the store is lost."""
        self._allow(wait_s)
        try:
            self._ask(self.store.set, "barrier/open", "")
            absent, _ = self._barrier("barrier", b"", wait_s)
        except RanksMissing:
            return self._dead() or None
        with suppress(RanksMissing):
            self._hold_store_open("barrier", self.size - len(absent))
        return absent

    def is_barrier_open(self) -> bool:
        """Raises RanksMissing if the store is out of reach."""
        self._allow(0)
        return self._ask(self.store.check, ["barrier/open"])

    def _round(
        self,
        value: Any,
        error_text: str | None,
        purpose: str,
        meanwhile: Callable[[], object] | None = None,
    ) -> list[Any]:
        if self._missing:
            raise self._missing
        self._rounds += 1
        try:
            statuses = self._exchange((value, error_text, self._process), purpose, meanwhile)
        except RanksMissing as error:
            self._missing = error
            raise
        values, errors, self._processes = map(list, zip(*statuses, strict=True))
        if reasons := {rank: text for rank, text in enumerate(errors) if text is not None}:
            message = errors[0] if len(set(errors)) == 1 else describe_by_rank(reasons)
            raise StepFailed(message, reasons, purpose)
        return values

    def _exchange(
        self, status: Any, purpose: str, meanwhile: Callable[[], object] | None
    ) -> list[Any]:
        name = str(self._rounds)
        self._allow(self.timeout_s)
        absent, waited_s = self._barrier(name, pickle.dumps(status), self.timeout_s, meanwhile)
        if absent:
            cause = ""
            with suppress(RanksMissing):
                cause = self._describe_errors(name, absent)
                self._hold_store_open(name, self.size - len(absent))
            what = f"died before {purpose}"
            if waited_s is not None:
                what = f"did not reach {purpose} within {waited_s:g} s"
            raise RanksMissing(f"{name_ranks(absent)} {what}{cause}", absent, remedy=_REMEDY)
        statuses = self._ask(self.store.multi_get, self._keys(name))
        if self._hold_store_open(name, self.size):
            self._ask(self._erase_rounds)
        return [pickle.loads(status) for status in statuses]

    def _describe_errors(self, name: str, absent: list[int]) -> str:
        """Healthy ranks can be stuck in a library's own exchange, waiting for one that failed."""
        keys = {rank: key for rank, key in enumerate(self._keys(name)) if rank not in absent}
        statuses = map(pickle.loads, self._ask(self.store.multi_get, list(keys.values())))
        errors = {rank: text for rank, (_, text, _) in zip(keys, statuses, strict=True) if text}
        return f", perhaps because of this failure: {describe_by_rank(errors)}" if errors else ""

    def _barrier(
        self, name: str, entry: bytes, wait_s: float, meanwhile: Callable[[], object] | None = None
    ) -> tuple[list[int], float | None]:
        """Who is absent, and how long they were waited for: None if they are dead.

        The first rank to decide does so for all, so even a latecomer learns that it was late.
        """
        keys, verdict_key = self._keys(name), f"{name}/verdict"

        def absent_among(ranks: Iterable[int]) -> list[int]:
            return [rank for rank in ranks if not self.store.check([keys[rank]])]

        def look() -> tuple[list[int], float | None] | None:
            if self.store.check(keys) or self.store.check([verdict_key]):
                return [], None
            dead = absent_among(self._dead())
            return (dead, None) if dead else None

        self._ask(self.store.set, keys[self.rank], entry)
        for _ in poll(wait_s):
            if verdict := self._ask(look):
                break
            if meanwhile:
                meanwhile()
        else:
            verdict = self._ask(absent_among, range(self.size)), float(wait_s)
        return json.loads(self._ask(self.store.compare_set, verdict_key, "", json.dumps(verdict)))

    def _dead(self) -> list[int]:
        return [rank for rank, peer in enumerate(self._processes) if self._process.sees_dead(peer)]

    def _keys(self, name: str) -> list[str]:
        return [f"{name}/{rank}" for rank in range(self.size)]

    def _hold_store_open(self, name: str, readers: int) -> bool:
        """Rank 0 often hosts the store, and may exit on what it has just read: it leaves last.

        True on rank 0, once all have read.
        """
        key = f"{name}/read"
        if self._ask(self.store.add, key, 1) >= readers or self.rank != 0:
            return self.rank == 0
        for _ in poll(_STORE_GRACE_S):
            if self._ask(self.store.add, key, 0) >= readers:
                return True
            if len(self._dead()) > self.size - readers:  # one of the readers never will
                break
        return False

    def _erase_rounds(self) -> None:
        while self._rounds_erased < self._rounds:
            self._rounds_erased += 1
            name = str(self._rounds_erased)
            for key in (*self._keys(name), f"{name}/verdict", f"{name}/read"):
                self.store.delete_key(key)

    def _allow(self, wait_s: float) -> None:
        self._deadline_s = time.monotonic() + wait_s

    def _ask(self, request: Callable[..., Value], *arguments: Any) -> Value:
        """A store whose host is frozen or cut off never answers, so give up on it in time."""
        left_s = max(self._deadline_s - time.monotonic(), 0) + _STORE_GRACE_S
        try:
            return call_with_deadline(lambda: request(*arguments), left_s)
        except (TimeoutError, dist.DistError) as error:
            cause = str(error).partition("\n")[0] or "it does not answer"
            raise RanksMissing(
                f"lost the rendezvous store, which rank 0 or its launcher hosts: {cause}",
                [0],
                remedy=_REMEDY,
            ) from error


def describe_by_rank(texts: Mapping[int, str]) -> str:
    """'ranks 0, 2: this; rank 1: that'."""
    holders: dict[str, list[int]] = defaultdict(list)
    for rank, text in texts.items():
        holders[text].append(rank)
    return "; ".join(f"{name_ranks(ranks)}: {text}" for text, ranks in holders.items())

"""Votes among the ranks of a group, through its key-value store.

A store needs no GPU and no working collective, and unlike a barrier it shows who is missing.
"""

import json
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch.distributed as dist

from fiar.cluster.deadline import call_with_deadline
from fiar.errors import FiarError, SetupError, name_ranks

Value = TypeVar("Value")

# How long past a deadline the store itself may take to answer.
_STORE_GRACE_S = 2.0


class Vetoed(SetupError):
    """Some rank failed a phase. All know it and are still in step, so they can try another."""


class Abandoned(SetupError):
    """`ranks` are missing, so no further vote can be held."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class Council:
    """Every rank must make the same calls on its Council, in the same order."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout_s: float) -> None:
        self.rank, self.size, self.timeout_s = rank, size, timeout_s
        self._rounds = 0
        serial = _ask_store(lambda: store.add(f"fiar/councils/{rank}", 1), timeout_s)
        self.store = dist.PrefixStore(f"fiar/{serial}", store)

    @classmethod
    def of(cls, group: dist.ProcessGroup, timeout_s: float) -> "Council":
        return cls(group.get_group_store(), group.rank(), group.size(), timeout_s)

    def gather(self, value: Value, purpose: str = "set-up") -> list[Value]:
        """Every rank's value, in rank order. `purpose` completes 'waiting for ...'."""
        return self._round(value, None, purpose)

    @contextmanager
    def phase(self, purpose: str) -> Iterator[None]:
        """Ends in a vote: if the body raises on any rank, Vetoed is raised on all.

        The body may gather. A rank that fails casts its veto in whichever round comes next.
        """
        try:
            yield
        except (Vetoed, Abandoned):
            raise
        except Exception as error:
            known = isinstance(error, FiarError)
            self._round(None, str(error) if known else f"{type(error).__name__}: {error}", purpose)
        self._round(None, None, purpose)

    def require_agreement(self, settings: Mapping[str, object]) -> None:
        everyone = self.gather({name: str(value) for name, value in settings.items()})
        differences = [
            f"{name}: {describe_by_rank({rank: each[name] for rank, each in enumerate(everyone)})}"
            for name in settings
            if len({each[name] for each in everyone}) > 1
        ]
        if differences:
            raise SetupError("the ranks disagree on " + "; and on ".join(differences))

    def roll_call(self, wait_s: float) -> list[int] | None:
        """After a failure: the ranks that do not answer, or None if the store is out of reach."""

        def call() -> list[int]:
            self.store.set(f"present/{self.rank}", "")
            absent = self._await_keys("present", wait_s)
            # The first answer stands, so that a late rank learns of its own lateness.
            verdict = self.store.compare_set("absent", "", json.dumps(absent))
            self._hold_store_open("present-read", self.size - len(absent))
            return json.loads(verdict)

        with suppress(SetupError):
            return _ask_store(call, wait_s)
        return None

    def _round(self, value: Any, veto: str | None, purpose: str) -> list[Any]:
        self._rounds += 1
        ballots = _ask_store(lambda: self._cast((value, veto), purpose), self.timeout_s)
        if vetoes := {rank: text for rank, (_, text) in enumerate(ballots) if text is not None}:
            if len(vetoes) == self.size and len(set(vetoes.values())) == 1:
                raise Vetoed(vetoes[0])
            raise Vetoed(describe_by_rank(vetoes))
        return [value for value, _ in ballots]

    def _cast(self, ballot: tuple[Any, str | None], purpose: str) -> list[Any]:
        name = str(self._rounds)
        self.store.set(f"{name}/{self.rank}", pickle.dumps(ballot))  # type: ignore[arg-type]
        if absent := self._await_keys(name, self.timeout_s):
            message = f"{name_ranks(absent)} did not reach {purpose} within {self.timeout_s:g} s"
            self.store.compare_set("abandoned", "", json.dumps([message, absent]))
        if self.store.check(["abandoned"]):
            message, absent = json.loads(self.store.get("abandoned"))
            self._hold_store_open("abandoned-read", self.size - len(absent))
            raise Abandoned(message, absent)
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        ballots = [pickle.loads(self.store.get(key)) for key in keys]
        self._hold_store_open(f"{name}/read", self.size)
        if self.rank == 0 and self._rounds > 1:
            previous = [*range(self.size), "read"]
            for key in previous:
                self.store.delete_key(f"{self._rounds - 1}/{key}")
        return ballots

    def _await_keys(self, name: str, timeout_s: float) -> list[int]:
        """The ranks that have not set their key under `name` in time."""
        keys = [f"{name}/{rank}" for rank in range(self.size)]
        for _ in _poll(timeout_s):
            if self.store.check(keys):
                return []
            if self.store.check(["abandoned"]):
                break
        return [rank for rank, key in enumerate(keys) if not self.store.check([key])]

    def _hold_store_open(self, key: str, readers: int) -> None:
        """Rank 0 often hosts the store, and may exit on what it has just read: it leaves last."""
        self.store.add(key, 1)
        if self.rank == 0:
            any(self.store.add(key, 0) >= readers for _ in _poll(_STORE_GRACE_S))


def _ask_store(ask: Callable[[], Value], wait_s: float) -> Value:
    """A store whose host is frozen or cut off never answers, so give up on it after `wait_s`."""
    try:
        return call_with_deadline(ask, wait_s + 2 * _STORE_GRACE_S)
    except (TimeoutError, dist.DistError) as error:
        cause = str(error).partition("\n")[0] or "it does not answer"
        raise Abandoned(
            f"lost the rendezvous store, which rank 0 or its launcher hosts: {cause}", [0]
        ) from error


def describe_by_rank(texts: Mapping[int, str]) -> str:
    """'ranks 0, 2: this; rank 1: that'."""
    holders: dict[str, list[int]] = defaultdict(list)
    for rank, text in texts.items():
        holders[text].append(rank)
    return "; ".join(f"{name_ranks(ranks)}: {text}" for text, ranks in holders.items())


def _poll(timeout_s: float) -> Iterable[None]:
    """Yields until the time is up, with pauses that grow from 0.2 ms to 20 ms."""
    deadline, pause_s = time.monotonic() + timeout_s, 0.0002
    while True:
        yield
        if time.monotonic() > deadline:
            return
        time.sleep(pause_s)
        pause_s = min(pause_s * 1.5, 0.02)

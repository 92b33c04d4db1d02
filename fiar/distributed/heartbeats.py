"""Where ranks post their heartbeats: one slot per rank, written over each time."""

import secrets
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from fiar.distributed.store import StoreGroup

CLOSED = -1  # in place of a beat: silence after a close is no fault
_SLOT = struct.Struct("<qq")


class Heartbeat(NamedTuple):
    beat: int = 0
    launches: int = 0


def open_board(store_group: StoreGroup) -> "_StoreBoard | _FileBoard":
    """All ranks call this together. The board's `exchange` posts this rank's heartbeat and reads
    every rank's. That may raise, and work again the next time."""
    # Each backend that an AllReduce holds has a board of its own.
    token = store_group.all_gather(secrets.token_hex(4), "the watchdog's start")[0]
    store = store_group.store
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store  # type: ignore[assignment]
    board: _StoreBoard | _FileBoard = (
        _FileBoard(store_group, token, store.path)
        if isinstance(store, dist.FileStore)
        else _StoreBoard(store_group, token)
    )
    store_group.all_gather(None, "the watchdog's start")
    return board


class _StoreBoard:
    goes_with_rank_0 = True

    def __init__(self, store_group: StoreGroup, token: str) -> None:
        self._store_group = store_group  # on rank 0 its store may be the server
        self._keys = [f"watchdog/{token}/{rank}" for rank in range(store_group.size)]
        # A connection serves one thread at a time.
        self._store: dist.Store | None = store_group.store.clone()
        self._store.set(self._keys[store_group.rank], "0 0")

    def exchange(self, own: Heartbeat) -> list[Heartbeat]:
        # Put back only if it has worked: a TCPStore never repairs a broken connection.
        store, self._store = self._store or self._store_group.store.clone(), None
        store.set(self._keys[self._store_group.rank], f"{own.beat} {own.launches}")
        slots = store.multi_get(self._keys)
        self._store = store
        return [Heartbeat(*map(int, slot.split())) for slot in slots]


class _FileBoard:
    """Beside a FileStore, whose own file grows with every write. The last to close removes it."""

    goes_with_rank_0 = False

    def __init__(self, store_group: StoreGroup, token: str, store_path: str) -> None:
        self._folder = Path(f"{store_path}.fiar-{token}").absolute()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        # A file per rank: over NFS, hosts that write to one page undo each other's bytes.
        self._files = [self._folder / str(rank) for rank in range(store_group.size)]
        self._own = self._files[store_group.rank]
        self._own.write_bytes(_SLOT.pack(*Heartbeat()))

    def exchange(self, own: Heartbeat) -> list[Heartbeat]:
        with self._own.open("r+b") as file:
            file.write(_SLOT.pack(*own))
        everyone = [Heartbeat(*_SLOT.unpack(file.read_bytes())) for file in self._files]
        if all(heartbeat.beat == CLOSED for heartbeat in everyone):
            shutil.rmtree(self._folder, ignore_errors=True)
        return everyone

"""The GPU kernel's buffer-reuse protocol, and a search of all its interleavings.

It follows fiar/kernels/gpu/protocol.cuh and strategies.cuh, scaled down: a block is one thread,
a granule is one vector, and a vector is two words. The kernel addresses vectors by their index in
the whole input, so a call's tokens and hidden size matter only through its number of vectors.

Memory is the set of stores that have been sent and not yet wiped by a clear. Only a poll or a clear
can tell whether a store has landed, so that is decided there: a poll may see any store to its word,
so all of them must be right, and a clear may wipe unseen stores or leave them in flight. That
covers every delay and order, also among the words of a vector and the copies of a multicast store.
Unicast and multicast are one case: both send to the sender too, and its own copy may land late.

A tag is one more vector, which block 0 sends and waits for last. Its value is the call itself.
A reduce-scatter uses one-shot's slots and waits, so one-shot stands for it.
A GEMM that sends does so a vector at a time, before the launch, by block 0's epoch.

Each call is chosen freely from a menu, and call numbers count from the oldest unfinished one. So
the states are finite, and a search that ends covers sequences of any length.
"""

from collections import deque
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

from fiar.capacity import CudaLayout

GRANULE_BYTES = 512
WORDS = (0, 1)
MAX_BLOCKS = 2
HEALTHY, TOLD, FAILED = range(3)  # TOLD: a peer's store to `failed` is in flight
GATHERS = ("gather", "gather with low bits")
SUM = -1  # in place of a sender: the sum over all ranks
TAG, TAGS_START = -1, 1000  # in place of an index, and the first tag's slot


class Call(NamedTuple):
    strategy: str
    vectors: int
    blocks: int = 1


class Store(NamedTuple):
    rank: int
    slot: int
    word: int
    value: tuple  # (call, sender, index of the vector)


class Thread(NamedTuple):
    step: int = -1  # before it has read its epoch and pushed
    buffer: int = 0


class Rank(NamedTuple):
    call: int = 0
    threads: tuple = ()  # none between launches; None for each that has left
    epochs: tuple = (0,) * MAX_BLOCKS
    health: int = HEALTHY
    stopped: bool = False
    sent: int = 0  # vectors that a GEMM has pushed for this call


class State(NamedTuple):
    calls: tuple  # of each call, what each rank makes of it
    ranks: tuple
    memory: frozenset


class Wait(NamedTuple):
    """Polls and clears `slots`, which must hold vector `index` of `senders`."""

    index: int
    slots: tuple
    senders: tuple
    overdue: int | None  # who is waited for, where only one is
    relays: bool = False
    cleared_unseen: tuple = ()


class Violation(Exception):
    pass


@dataclass(frozen=True)
class Protocol:
    ranks: int
    menu: tuple
    # "timeouts": any wait may time out at any moment.
    # "absence": a rank may stop between launches, and waits time out once nothing else can happen.
    # "mismatch": a rank may launch any call of the menu, whatever the others do.
    fault: str | None = None
    flaw: str | None = None  # a deliberate break
    gemms: bool = False  # any rank may have a GEMM send its data, in any call

    def verify(self, max_states=3_000_000):
        """The number of states. Raises Violation, with a shortest way to it."""
        start = State((), (Rank(),) * self.ranks, frozenset())
        came_from, queue = {start: None}, deque([start])
        while queue:
            state = queue.popleft()
            try:
                for label, successor in self._steps(state):
                    if (reached := _renumbered(successor)) not in came_from:
                        came_from[reached] = state, label
                        queue.append(reached)
            except Violation as violation:
                trace = []
                while came_from[state]:
                    state, label = came_from[state]
                    trace.append(label)
                raise Violation("\n".join([str(violation), *reversed(trace)])) from None
            assert len(came_from) < max_states, "the search does not end"
        return len(came_from)

    def _steps(self, state):
        steps = [step for rank in range(self.ranks) for step in self._rank_steps(state, rank)]
        stopped = [rank for rank, peer in enumerate(state.ranks) if peer.stopped]
        has_failed = any(peer.health for peer in state.ranks)
        if self.fault == "mismatch":  # nobody is told, so each rank must find it
            has_failed = all(peer.health for peer in state.ranks)
        if not steps and not stopped and not has_failed:
            raise Violation("deadlock")
        if self.fault == "timeouts" or (stopped and (has_failed or not steps)):
            steps += self._timeouts(state, stopped)
        if self.fault == "absence" and not stopped:
            for rank, own in enumerate(state.ranks):
                if not own.threads:
                    steps.append((f"rank {rank} stops", _with(state, rank, stopped=True)))
        return steps

    def _rank_steps(self, state, rank):
        own = state.ranks[rank]
        # Later launches of a failed rank push nothing.
        is_inert = own.health == FAILED and self.flaw != "pushes after a timeout"
        if not own.threads and not own.stopped and not is_inert:
            yield from self._launch(state, rank)
        for block, thread in enumerate(own.threads):
            if thread and thread.step < 0:
                yield from self._push(state, rank, block)
            elif thread:
                yield from self._poll(state, rank, block)

    def _launch(self, state, rank):
        own = state.ranks[rank]
        known = state.calls[own.call :][:1]
        for calls in known or self._choices():
            call = calls[rank]
            chosen = state if known else state._replace(calls=(*state.calls, calls))
            if self.gemms and call.strategy not in GATHERS and own.sent < call.vectors:
                memory = state.memory | self._data_stores(own, rank, call, 0, [own.sent])
                after = _with(chosen._replace(memory=memory), rank, sent=own.sent + 1)
                yield f"rank {rank}'s GEMM pushes {own.sent}", after
                if own.sent:
                    continue
            if call.vectors:
                after = _with(chosen, rank, threads=(Thread(),) * call.blocks)
            else:
                flips = self.flaw == "flips on zero tokens"
                epochs = tuple(epoch ^ flips for epoch in own.epochs)
                after = _with(chosen, rank, call=own.call + 1, epochs=epochs)
            yield f"rank {rank} launches {call}", after

    def _choices(self):
        if self.fault == "mismatch":
            return product(self.menu, repeat=self.ranks)
        return [(call,) * self.ranks for call in self.menu]

    def _data_stores(self, own, rank, call, block, indices):
        start, stores = self._start(own.epochs[block]), set()
        for index in indices:
            if call.strategy == "oneshot":
                slot = rank * call.vectors + index
                targets = list(range(self.ranks))
            elif call.strategy in GATHERS:
                slots = self._gather_slots(call, index) * (index % self.ranks == rank)
                places = product(range(self.ranks), slots, WORDS)
                stores |= {Store(to, start + s, w, (own.call, rank, index)) for to, s, w in places}
                continue
            else:
                owner = index % self.ranks
                slot, targets = index + rank - owner, [owner]
            assert 0 <= slot < self._buffer_vectors() // (1 + (call.strategy == "twoshot"))
            value = (own.call, rank, index)
            stores |= {Store(to, start + slot, word, value) for to in targets for word in WORDS}
        return stores

    def _push(self, state, rank, block):
        own = state.ranks[rank]
        call, buffer = state.calls[own.call][rank], own.epochs[block]
        is_sent = own.sent and self.flaw != "sends again after its GEMM"
        indices = () if is_sent else range(block, call.vectors, call.blocks)
        stores = self._data_stores(own, rank, call, block, indices)
        if block == 0 and self.flaw != "has no tags":
            slot, value = self._start(buffer) + TAGS_START + rank, (own.call, rank, TAG)
            stores |= {Store(to, slot, word, value) for to in range(self.ranks) for word in WORDS}
        pushed = state._replace(memory=state.memory | stores)
        name = f"rank {rank} block {block}"
        if own.health != FAILED:
            yield f"{name} pushes", self._advance(pushed, rank, block, Thread(0, buffer))
        if own.health != HEALTHY:
            after = pushed if self.flaw == "pushes after a timeout" else state
            yield f"{name} starts failed", self._fail(after, rank, block)

    def _poll(self, state, rank, block):
        own, name = state.ranks[rank], f"rank {rank} block {block}"
        thread, wait = own.threads[block], self._current_wait(state, rank, block)
        start = self._start(thread.buffer)
        if own.health != HEALTHY:
            yield f"{name} sees the failure", self._fail(state, rank, block)
        held = {}
        for store in state.memory:
            if store.rank == rank:
                held.setdefault((store.slot - start, store.word), []).append(store)
        differ = len(set(state.calls[own.call])) > 1
        has_tags = all((TAGS_START + sender, 0) in held for sender in range(self.ranks))
        looks = wait.index == TAG or self.flaw != "compares tags only after the data"
        if differ and has_tags and looks:
            yield f"{name} finds that the calls differ", self._fail(state, rank, block)
        if differ and wait.index == TAG:
            return
        tested = WORDS[:1] if self.flaw == "tests one word" else WORDS
        if not all((slot, word) in held for slot in wait.slots for word in tested):
            return
        seen = set()
        for (slot, sender), word in product(zip(wait.slots, wait.senders, strict=True), WORDS):
            values = {store.value for store in held.get((slot, word), ())}
            values |= {"the sentinel"} if word not in tested else set()
            if not differ and (wrong := values - {(own.call, sender, wait.index)}):
                raise Violation(f"wrong result: {name} takes {wrong.pop()} in call {own.call}")
            seen.update(held[slot, word])
        memory = state.memory if self.flaw == "never clears" else state.memory - seen
        if wait.relays:
            slot, value = start + self._sums_start() + wait.index, (own.call, SUM, wait.index)
            memory |= {Store(to, slot, word, value) for to in range(self.ranks) for word in WORDS}
        unseen = [s for slot in wait.cleared_unseen for w in WORDS for s in held.get((slot, w), ())]
        following = thread._replace(step=thread.step + 1)
        for left in {memory, memory.difference(unseen)}:
            after = self._advance(state._replace(memory=left), rank, block, following)
            yield f"{name} receives {wait.index}", after

    def _timeouts(self, state, stopped):
        for rank, own in enumerate(state.ranks):
            for block, thread in enumerate(own.threads):
                if not thread or thread.step < 0 or own.health == FAILED:
                    continue
                if stopped:
                    self._check_blame(state, rank, block, stopped)
                told = tuple(peer._replace(health=peer.health or TOLD) for peer in state.ranks)
                after = self._fail(state._replace(ranks=told), rank, block)
                yield f"rank {rank} block {block} times out", after

    def _check_blame(self, state, rank, block, stopped):
        call = state.ranks[rank].call
        blamed = [r for r, peer in enumerate(state.ranks) if peer.call + bool(peer.threads) <= call]
        if self.flaw == "blames the rank it waits for":
            overdue = self._current_wait(state, rank, block).overdue
            blamed = blamed if overdue is None else [overdue]
        if blamed != stopped:
            raise Violation(f"wrong blame: rank {rank} names {blamed}, not {stopped}")

    def _fail(self, state, rank, block):
        """A failed thread writes NaN from here on. It only clears words that nobody will sum."""
        return self._advance(_with(state, rank, health=FAILED), rank, block, None)

    def _advance(self, state, rank, block, thread):
        own = state.ranks[rank]
        call, epochs = state.calls[own.call][rank], list(own.epochs)
        if thread is None or thread.step == len(self._waits(call, rank, block)):
            thread = None
            advances_absent = block == 0 and self.flaw != "advances only its own epoch"
            for word in block, *range(call.blocks, MAX_BLOCKS * advances_absent):
                epochs[word] = 1 - own.epochs[block]
        threads = (*own.threads[:block], thread, *own.threads[block + 1 :])
        if any(threads):
            return _with(state, rank, threads=threads, epochs=tuple(epochs))
        if len(set(state.calls[own.call])) > 1 and own.health != FAILED:
            raise Violation(f"wrong result: rank {rank} gets past a call that differs")
        return _with(state, rank, threads=(), epochs=tuple(epochs), call=own.call + 1, sent=0)

    def _current_wait(self, state, rank, block):
        own = state.ranks[rank]
        return self._waits(state.calls[own.call][rank], rank, block)[own.threads[block].step]

    @cache  # noqa: B019
    def _waits(self, call, rank, block):
        ranks = tuple(range(self.ranks))
        tags = [Wait(TAG, tuple(TAGS_START + sender for sender in ranks), ranks, None)]
        return self._data_waits(call, rank, block) + tags * (
            not block and self.flaw != "has no tags"
        )

    def _data_waits(self, call, rank, block):
        ranks = tuple(range(self.ranks))
        indices = range(block, call.vectors, call.blocks)
        if call.strategy == "oneshot":
            echo = self.flaw != "does not wait for its echo"
            senders = tuple(peer for peer in ranks if echo or peer != rank)
            unseen = [rank] * (not echo)
            return [
                Wait(
                    index,
                    tuple(sender * call.vectors + index for sender in senders),
                    senders,
                    None,
                    cleared_unseen=tuple(sender * call.vectors + index for sender in unseen),
                )
                for index in indices
            ]
        if call.strategy in GATHERS:
            count = 1 if self.flaw == "does not wait for low bits" else 2
            slots = [(i, slot) for i in indices for slot in self._gather_slots(call, i)[:count]]
            return [Wait(i, (slot,), (i % self.ranks,), i % self.ranks) for i, slot in slots]
        owned = [index for index in indices if index % self.ranks == rank]
        relays = [Wait(i, tuple(i - rank + r for r in ranks), ranks, None, True) for i in owned]
        sums = [Wait(i, (self._sums_start() + i,), (SUM,), i % self.ranks) for i in indices]
        if self.flaw == "a rank that owns nothing does not wait" and rank >= call.vectors:
            sums = []
        return sums + relays if self.flaw == "receives before it relays" else relays + sums

    @cache  # noqa: B019
    def _buffer_vectors(self):
        """As fiar's own sizing gives it."""
        layout = CudaLayout(self.ranks)
        sizes = [layout.required_bytes(c.strategy, c.vectors, GRANULE_BYTES) for c in self.menu]
        return -(-max(sizes) // (2 * GRANULE_BYTES)) * 2

    def _gather_slots(self, call, index):
        return [self._sums_start() + index, index][: 1 + GATHERS.index(call.strategy)]

    def _start(self, buffer):
        return 0 if self.flaw == "has one buffer" else buffer * self._buffer_vectors()

    def _sums_start(self):
        return 0 if self.flaw == "puts sums over inputs" else self._buffer_vectors() // 2


def _with(state, rank, **changes):
    changed = state.ranks[rank]._replace(**changes)
    return state._replace(ranks=(*state.ranks[:rank], changed, *state.ranks[rank + 1 :]))


def _renumbered(state):
    """Forgets the calls that every rank has finished. Data left from them counts as call -1's."""
    done = min(peer.call for peer in state.ranks)
    if not done:
        return state
    return State(
        state.calls[done:],
        tuple(peer._replace(call=peer.call - done) for peer in state.ranks),
        frozenset(
            store._replace(value=(max(store.value[0] - done, -1), *store.value[1:]))
            for store in state.memory
        ),
    )

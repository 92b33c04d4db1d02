"""Workers' health, as Prometheus metrics. It runs where the engine serves /metrics."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge


class Metrics:
    """`group_labels` name the labels that tell an engine's tensor-parallel groups apart."""

    def __init__(self, group_labels: Sequence[str], registry: CollectorRegistry = REGISTRY) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"fiar_{name}", text, [*group_labels, *labels], registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            options: dict[str, Any] = {"registry": registry, "multiprocess_mode": "mostrecent"}
            return Gauge(f"fiar_{name}", text, [*group_labels, *labels], **options)

        self._calls = counter("calls", "Collectives, replayed ones too.", "backend", "pattern")
        self._bytes = counter("bytes", "One rank's input to them.", "backend", "pattern")
        self._fallbacks = counter("fallbacks", "All-reduces that were not one launch.", "reason")
        self._missed = counter("missed_deadlines", "Calls that a rank gave up on.", "rank")
        self._waits = counter(
            "wait_seconds", "Time that a rank waited for a peer.", "rank", "peer", "peer_host"
        )
        self._workspace = gauge("workspace_bytes", "Memory taken from each rank.", "backend")
        self._multicast = gauge("multicast", "1 if it sends by NVLink multicast.", "backend")
        self._deadline = gauge("deadline_seconds", "How long a rank waits for another.")
        self._last: dict[tuple[Any, ...], float] = {}

    def update(self, group: Sequence[object], health: Mapping[str, Any]) -> None:
        """`health` is one worker's `status.health`, and `group` the values of `group_labels`."""
        rank = health["rank"]
        totals: dict[tuple[Any, ...], float] = collections.defaultdict(float)
        totals[self._missed, rank] = health["missed_deadlines"]
        for peer, waited_s in enumerate(health["waited_s"] or ()):
            if peer != rank:
                totals[self._waits, rank, peer, health["hosts"][peer]] = waited_s
        if rank == 0:  # the rest is the same on every rank
            for row in health["traffic"]:
                totals[self._calls, row["backend"], row["pattern"]] += row["calls"]
                totals[self._bytes, row["backend"], row["pattern"]] += row["bytes"]
                if row["fallback"]:
                    totals[self._fallbacks, row["fallback"]] += row["calls"]
            for name, backend in health["backends"].items():
                self._workspace.labels(*group, name).set(backend["allocation_bytes"])
                self._multicast.labels(*group, name).set(backend["multicast"])
            self._deadline.labels(*group).set(health["timeout_s"])
        for (counter, *labels), total in totals.items():
            key = counter, *group, *labels
            last, self._last[key] = self._last.get(key, 0), total
            # A new workspace counts from zero.
            counter.labels(*group, *labels).inc(total - last if total >= last else total)

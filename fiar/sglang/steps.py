"""Sets the deadline for serving, looks for a failed call after each step, and feeds /metrics."""

import functools
import time
from typing import Any

from sglang.srt.runtime_context import get_device, get_observability, get_parallel

from fiar.serving import status
from fiar.serving.supervisor import serving_timeout_s
from fiar.serving.workspace import WorkspaceProxy
from fiar.sglang import callers

METRICS_PERIOD_S = 1.0


def run_event_loop(original: Any, scheduler: Any) -> None:
    live = callers.workspace()
    allreduce = live.allreduce
    allreduce.timeout_s = serving_timeout_s(allreduce.timeout_s, get_device().watchdog_timeout)
    original()
    live.destroy()  # after an error the GPU may never answer, and the process ends anyway


def guard_step(original: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    live = callers.workspace()
    result = live.supervisor.guard(original, *args, **kwargs)
    _publisher(live).publish_if_due()
    return result


class _Publisher:
    """SGLang's /metrics gathers what each of its processes has written."""

    def __init__(self, workspace: WorkspaceProxy) -> None:
        self._workspace, self._due_s, self._metrics = workspace, 0.0, None
        if get_observability().enable_metrics:
            from fiar.serving.metrics import Metrics

            self._metrics = Metrics(("engine", "stage"))

    def publish_if_due(self) -> None:
        now_s = time.monotonic()
        if self._metrics and now_s >= self._due_s:
            self._due_s = now_s + METRICS_PERIOD_S
            group = get_parallel().dp_rank or 0, get_parallel().pp_rank
            self._metrics.update(group, status.health(self._workspace))


_publisher = functools.cache(_Publisher)

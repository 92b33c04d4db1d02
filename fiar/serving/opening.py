"""Opens the AllReduce that serves an engine."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from fiar.allreduce import AllReduce
from fiar.backends.collective import Fallback
from fiar.patterns.pattern import pattern_names
from fiar.runtime.timing import AddRmsNorm, EngineFallback, EngineHalves
from fiar.serving.demands import Workload
from fiar.serving.settings import PluginSettings

GraphCapture = Callable[[], AbstractContextManager[object]]


def open_allreduce(
    group: dist.ProcessGroup,
    device: torch.device,
    deployment: Workload,
    settings: PluginSettings,
    *,
    backend: str | Sequence[str],
    fallback: Fallback,
    timeout_s: float,
    add_rms_norm: AddRmsNorm | None = None,
    graph_capture: GraphCapture | None = None,
    custom_all_reduce: Any = None,
    halves: EngineHalves | None = None,
    needed_patterns: Collection[str] = (),
) -> AllReduce:
    """A named `backend` works or raises. 'auto', or a list, ends in the fallback if none does.

    Arguments:
        fallback: the engine's own all-reduce, which must not lead back to fiar.
        add_rms_norm: the engine's in-place kernel of (x, residual, weight, eps).
        graph_capture: the context in which the engine captures `fallback`.
        custom_all_reduce: the engine's `ca_comm`, if it has one.
        halves: the engine's own gather and reduce-scatter, if it would hand those to fiar.
        needed_patterns: those that the engine sends and has no kernels of its own for.
    """
    capturing = partial(_capturing, graph_capture, custom_all_reduce) if graph_capture else None
    return AllReduce(
        group,
        deployment.demands(),
        device=device,
        backend=backend,
        max_workspace_bytes=settings.max_workspace_bytes,
        batch_invariant=deployment.batch_invariant,
        fallback=EngineFallback(fallback, add_rms_norm, capturing, halves),
        timeout_s=timeout_s,
        max_cutoff_bytes=deployment.cutoff_bytes(),
        own_patterns=[name for name in pattern_names() if name not in needed_patterns],
        profile=settings.profile,
        # Engines run MNNVL's kernels, which always release their dependents early, so those wait
        # before they read. trtllm's one-shot has been seen to fail so, and never does it.
        pdl=True,
        release_early=True,
    )


def _capturing(
    graph_capture: GraphCapture, custom: Any, x: torch.Tensor | None
) -> AbstractContextManager[object]:
    # Peers map a captured input of the custom all-reduce for good, so it must never be freed.
    if x is not None and custom is not None and not custom.disabled and custom.should_custom_ar(x):
        vars(custom).setdefault("fiar_timed_inputs", []).append(x)
    return graph_capture()

"""Installs the plugin, in each of a server's processes."""

import functools

from fiar.errors import SetupError
from fiar.serving.settings import given_variables, read_settings
from fiar.vllm.patches import ENGINE, PATCHED_NAMES

__all__ = ["PATCHED_NAMES", "install"]


@functools.cache
def install() -> None:
    """Bad settings stop the front end. A release that does not fit is left as it is."""
    read_settings(given_variables())
    ENGINE.report(fit := ENGINE.fit())
    if fit.problems:
        return
    try:
        ENGINE.install(ENGINE.required)
    except SetupError as mismatch:
        ENGINE.logger.warning("fiar: vLLM keeps its own all-reduce: %s", mismatch)
        return
    ENGINE.install_optional(fit)

    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from fiar.vllm import worker

    WorkerWrapperBase.fiar_stats = worker.fiar_stats
    WorkerWrapperBase.fiar_health = worker.fiar_health

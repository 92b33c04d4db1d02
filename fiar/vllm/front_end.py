"""In the API server: asks the workers for their health each time that vLLM logs its own stats.

A stat-logger plugin cannot do this. It is told only what the scheduler knows, and merely installing
one overrides --disable-log-stats, with fiar switched off too.
"""

import asyncio
import functools
from typing import Any

from vllm import envs

from fiar.vllm.patches import ENGINE


async def log_stats(original: Any, llm: Any) -> None:
    await original()
    client = llm.engine_core
    if client.client_index == 0 and not llm.errored:  # API servers share one set of metrics
        await asyncio.gather(*(_refresh(client, engine) for engine in client.core_engines))


async def _refresh(client: Any, engine: bytes) -> None:
    """The public `collective_rpc` answers for the first data-parallel engine alone."""
    request = "collective_rpc", "fiar_health", envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS
    try:
        answers = await client._call_utility_async(*request, engine=engine)
    except Exception as error:  # an error here would end vLLM's own logging
        _warn_once(repr(error))  # a checkpointed worker refuses every time
        return
    for health in filter(None, answers):
        _metrics().update((int.from_bytes(engine, "little"), health["stage"]), health)


@functools.lru_cache(1)
def _warn_once(error: str) -> None:
    ENGINE.logger.warning("fiar: the workers did not tell their health: %s", error)


@functools.cache
def _metrics() -> Any:
    """prometheus_client settles on one process or many when it is imported, so not before vLLM."""
    from fiar.serving.metrics import Metrics

    return Metrics(("engine", "stage"))

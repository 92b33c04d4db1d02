"""Takes hold in SGLang's scheduler processes, which run the models."""

import functools
from typing import Any

from fiar.sglang.patches import AT_START, ENGINE

_fit = functools.cache(ENGINE.fit)


@functools.cache
def install() -> None:
    """Imports none of SGLang, whose modules read variables that the launcher has yet to set."""
    ENGINE.report(_fit())
    if not _fit().problems:
        ENGINE.install(AT_START)


def init_model_worker(original: Any, scheduler: Any) -> None:
    """The groups exist. The workspace comes before any model, KV cache or graph."""
    try:
        from fiar.sglang.attachment import SglangAttachment
    except ImportError as error:  # a name that the plugin takes from SGLang has moved
        mismatch = ENGINE.mismatch(str(error))
        ENGINE.logger.warning("fiar: SGLang keeps its own all-reduce: %s", mismatch)
    else:
        ENGINE.install_optional(_fit())
        scheduler.fiar = SglangAttachment(scheduler)
    original()


def get_internal_state(original: Any, scheduler: Any, recv_req: Any) -> Any:
    reply = original(recv_req)
    reply.internal_state["fiar_stats"] = scheduler.fiar.stats()
    return reply

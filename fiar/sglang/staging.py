"""Keeps SGLang's `plan()` calls from overwriting metadata that is yet to be copied."""

from typing import Any

from fiar.attention.staging import guard_staging
from fiar.attention.staging_buffers import this_thread
from fiar.errors import SetupError


def guard() -> str:
    """For FlashInfer's own ways to plan. Says what became of it."""
    try:
        guard_staging()
    except SetupError as error:
        return f"not guarded: {error}"
    return "fiar guards it (buffers recycled by events)"


def fast_prefill_plan(original: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang calls the planner itself here, past the guard in FlashInfer's prefill `plan`."""
    destination = wrapper._int_workspace_buffer
    wrapper._pin_memory_int_workspace_buffer = this_thread.buffers.take_pinned(
        destination.get_device(), destination.nbytes
    )
    original(wrapper, *args, **kwargs)

"""FlashInfer's attention wrappers, and which of them leave their staging buffer open."""

import functools
import importlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from fiar.errors import SetupError

# The cascade wrappers only hold wrappers of these classes.
WRAPPER_NAMES = (
    "flashinfer.attention.BatchAttention",
    "flashinfer.decode.BatchDecodeMlaWithPagedKVCacheWrapper",
    "flashinfer.decode.BatchDecodeWithPagedKVCacheWrapper",
    "flashinfer.mla.BatchMLAPagedAttentionWrapper",
    "flashinfer.pod.BatchPODWithPagedKVCacheWrapper",
    "flashinfer.pod.PODWithPagedKVCacheWrapper",
    "flashinfer.prefill.BatchPrefillWithPagedKVCacheWrapper",
    "flashinfer.prefill.BatchPrefillWithRaggedKVCacheWrapper",
    "flashinfer.sparse.BlockSparseAttentionWrapper",
    "flashinfer.sparse.VariableBlockSparseAttentionWrapper",
)
_GONE_IN_07 = "BatchDecodeMlaWithPagedKVCacheWrapper"

# Each staging attribute, and the device buffer that it is copied to.
DESTINATIONS = {
    "_pin_memory_int_workspace_buffer": "_int_workspace_buffer",
    "_pin_memory_int_workspace_buffer_d": "_int_workspace_buffer_d",
    "_pin_memory_int_workspace_buffer_p": "_int_workspace_buffer_p",
    "page_locked_int_workspace_buffer": "int_workspace_buffer",
}


@functools.cache
def wrapper_classes() -> Mapping[type, tuple[str, ...]]:
    """Each wrapper class with its open staging attributes: none if FlashInfer guards it."""
    classes = {}
    for dotted in WRAPPER_NAMES:
        module, _, name = dotted.rpartition(".")
        try:
            cls = getattr(importlib.import_module(module), name, None)
        except ImportError as error:
            raise SetupError(
                f"the staging guard needs FlashInfer (pip install 'fiar[flashinfer]'): {error}"
            ) from error
        if cls is not None:
            classes[cls] = _open_attributes(cls)
        elif name != _GONE_IN_07:
            raise SetupError(f"this FlashInfer has no {dotted}")
    return classes


def find_wrappers(holder: Any) -> Iterator[tuple[Any, type]]:
    """The wrappers in `holder`, each with its FlashInfer class.

    Looks at `holder`, at its attributes, and on through containers and other "...Wrapper" objects.
    """
    seen: set[int] = set()
    pending = [holder]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type):
            continue
        seen.add(id(value))
        known = next((cls for cls in wrapper_classes() if isinstance(value, cls)), None)
        if known:
            yield value, known
        if isinstance(value, dict):
            pending.extend(value.values())
        elif isinstance(value, list | tuple | set):
            pending.extend(value)
        elif known or value is holder or "Wrapper" in type(value).__name__:
            pending.extend(getattr(value, "__dict__", {}).values())


def _open_attributes(cls: type) -> tuple[str, ...]:
    """Read from the constructor's code, since patch releases differ and forks keep the version."""
    names = inspect.unwrap(vars(cls)["__init__"]).__code__.co_names
    if "_pin_memory_copy_events" in names:
        return ()
    staging = tuple(name for name in DESTINATIONS if name in names and DESTINATIONS[name] in names)
    if staging or (cls.__name__ == "BatchMLAPagedAttentionWrapper" and _mla_stages_for_itself()):
        return staging
    raise SetupError(
        f"this FlashInfer's {cls.__name__} stages its plan in a way fiar does not know"
    )


def _mla_stages_for_itself() -> bool:
    modules = importlib.import_module("flashinfer.jit.attention.modules")
    return hasattr(modules, "_BatchMLAModuleProxy")

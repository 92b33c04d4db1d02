"""Applies the attention fixes that the installed vLLM lacks.

What it has is read from its source, and patches wait until vLLM imports their modules. Plugins load
in every process before a GPU is chosen, and importing FlashInfer initialises CUDA.
"""

import ast
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from fiar.attention.wrappers import WRAPPER_NAMES
from fiar.errors import SetupError
from fiar.serving.source import definition, find

_BACKEND = "vllm.v1.attention.backends.flashinfer"
_BUILDER = "FlashInferMetadataBuilder"
_FILL_INPUTS = "_compute_flashinfer_kv_metadata"
_INPUT_BUFFERS = ("paged_kv_indptr", "paged_kv_last_page_len")
_INDPTR_COPY = "paged_kv_indptr_cpu_buffer"
_ZEROED_WORKSPACE = "_get_trtllm_workspace_buffer"
# Each model runner, its call that pads a batch, and its call that builds attention metadata.
_RUNNERS = {
    "vllm.v1.worker.gpu.model_runner": ("dispatch_cg_and_sync_dp", "prepare_attn"),
    "vllm.v1.worker.gpu_model_runner": (
        "_determine_batch_execution_and_padding",
        "_build_attention_metadata",
    ),
}

# Patched only where vLLM has no staging guard of its own.
PATCHED_NAMES = (f"{_BACKEND}.{_BUILDER}.{_FILL_INPUTS}", *WRAPPER_NAMES)


# For "staging", "workspaces" and "padding": whether fiar applied the fix, or vLLM has it.
installed: dict[str, str] = {}


class Fixes:
    def problems(self) -> list[str]:
        try:
            self._report = _survey()
        except SetupError as error:
            return [str(error)]
        return []

    def load(self, package: str) -> Callable[[], None]:
        return self.install

    def install(self) -> None:
        """After `problems` has found none."""
        installed.update(self._report)
        if installed["staging"].startswith("fiar"):
            wrapt.register_post_import_hook(_guard_wrappers, "flashinfer")
            wrapt.register_post_import_hook(_patch_builder, _BACKEND)


def _survey() -> dict[str, str]:
    _require_separate_workspaces()
    _require_padding_first()
    if _waits_for_its_plans():
        staging = "vLLM has it (an event between plans)"
    else:
        fill_inputs = ast.unparse(definition(_BACKEND, f"{_BUILDER}.{_FILL_INPUTS}"))
        for name in _INPUT_BUFFERS:
            if f"self.{name}.np" not in fill_inputs:
                raise SetupError(f"{_BACKEND}.{_BUILDER}.{_FILL_INPUTS} does not fill {name}")
        staging = "fiar applied it (buffers recycled by events, new pinned inputs for each plan)"
    return {
        "staging": staging,
        "workspaces": "vLLM has it (a zeroed buffer apart from the wrappers')",
        "padding": "vLLM has it (batches are padded before attention metadata is built)",
    }


def _waits_for_its_plans() -> bool:
    events = [
        ast.unparse(node.targets[0])
        for node in ast.walk(definition(_BACKEND, _BUILDER))
        if isinstance(node, ast.Assign) and "Event" in _calls(node.value)
    ]
    build = ast.unparse(definition(_BACKEND, f"{_BUILDER}.build"))
    return any(f"{event}.synchronize(" in build and f"{event}.record(" in build for event in events)


def _require_separate_workspaces() -> None:
    if "zeros" not in _calls(definition(_BACKEND, _ZEROED_WORKSPACE)):
        raise SetupError(f"{_BACKEND}.{_ZEROED_WORKSPACE} does not make a buffer of zeros")
    scratch = definition(_BACKEND, f"{_BUILDER}._get_workspace_buffer")
    if "trtllm_workspace_buffer" in ast.unparse(scratch):
        raise SetupError(
            f"{_BACKEND}.{_BUILDER} gives its wrappers the buffer that XQA needs zeroed"
        )


def _require_padding_first() -> None:
    present = [module for module in _RUNNERS if find(module)]
    if not present:
        raise SetupError(f"there is neither {' nor '.join(_RUNNERS)}")
    for module in present:
        lines = _calls(definition(module, "GPUModelRunner.execute_model"))
        pad, build = _RUNNERS[module]
        if pad not in lines or build not in lines or lines[build] < lines[pad]:
            raise SetupError(f"execute_model in {module} does not call {pad} before {build}")


def _guard_wrappers(flashinfer: ModuleType) -> None:
    from fiar.attention.staging import guard_staging

    guard_staging()


def _patch_builder(backend: ModuleType) -> None:
    builder = getattr(backend, _BUILDER)
    setattr(builder, _FILL_INPUTS, _with_new_pinned_inputs(getattr(builder, _FILL_INPUTS)))


def _with_new_pinned_inputs(fill_inputs: Callable[..., Any]) -> Callable[..., Any]:
    """The V1 runner refills the same pinned tensors for each draft step, with copies queued.

    torch keeps pinned memory out of use until its own copies from it have run, so new tensors are
    safe and cheap. A fence would stop the host at every draft step instead.
    """
    import torch

    def renewed(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_pinned():
            return tensor
        with torch.inference_mode(False):
            return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    @functools.wraps(fill_inputs)
    def fill_new_inputs(builder: Any, *args: Any, **kwargs: Any) -> Any:
        for name in _INPUT_BUFFERS:
            buffer = getattr(builder, name)
            buffer.cpu = renewed(buffer.cpu)
            buffer.np = buffer.cpu.numpy()
        if hasattr(builder, _INDPTR_COPY):
            setattr(builder, _INDPTR_COPY, renewed(getattr(builder, _INDPTR_COPY)))
        return fill_inputs(builder, *args, **kwargs)

    return fill_new_inputs


def _calls(scope: ast.AST) -> dict[str, int]:
    """The first line on which each function or method is called."""
    lines: dict[str, int] = {}
    for node in ast.walk(scope):
        if isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            lines[name] = min(node.lineno, lines.get(name, node.lineno))
    return lines

"""FlashInfer on real ranks: its own entry point and choice of strategy."""

from functools import partial

from torch import Tensor

from fiar.allreduce import AllReduce
from fiar.backends.flashinfer import FlashInferBackend, import_flashinfer
from fiar.bench.bound import Bound, new_outputs
from fiar.bench.launches import flashinfer_arguments
from fiar.bench.pattern_cases import PatternCase
from fiar.errors import SetupError

UNTIMED = {
    "flashinfer-cutedsl": "it needs Blackwell GPUs with multicast, and is not set up by fiar bench"
}


def bind(name: str, ar: AllReduce, pdl: bool, case: PatternCase) -> Bound:
    backend, pattern, outputs = ar.implementation, case.pattern, new_outputs(case)
    assert isinstance(backend, FlashInferBackend)
    shape = pattern.shape
    route = ar.route(shape.tokens, shape.hidden, shape.dtype, pattern.name)
    workspace, size = backend.workspace(shape.dtype), (shape.tokens, shape.hidden, shape.dtype)
    fits = route.reason == "fits" and workspace.is_buffer_size_sufficient(ar.world_size, *size)
    if not (fits and backend.fuses(pattern)):
        raise SetupError(f"it cannot take {shape.tokens} x {shape.hidden} in one kernel")
    launch = partial(
        import_flashinfer("comm.allreduce").allreduce_fusion,
        workspace=workspace,
        launch_with_pdl=pdl,
        trigger_completion_at_end=not pdl,
        **flashinfer_arguments(pattern, outputs),
    )

    def call() -> list[Tensor]:
        launch()
        return outputs

    return Bound(name, case, call)

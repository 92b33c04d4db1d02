"""Makes the vLLM in this process the first of 8 ranks, with no other, and times its decode steps.

vLLM's groups really have one member. The tensor-parallel one only claims 8, which is enough for the
model to be sharded and its all-reduces to be fused. Each call of a step has a workspace of its own.
"""

from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import flashinfer.comm
import torch
from flashinfer.comm.trtllm_mnnvl_ar import MNNVLAllreduceFusionStrategy
from vllm import distributed
from vllm.distributed.device_communicators import flashinfer_all_reduce
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.model_executor.model_loader import dummy_loader
from vllm.v1.worker import gpu_worker
from wrapt import wrap_function_wrapper

from benchmarks.decode_step.engine import MAX_TOKENS, MODELS, RANKS, STEPS, Measurement, Setup
from fiar.backends.base import Backend, BackendContext, Kernel
from fiar.backends.streams import is_capturing
from fiar.bench.baselines.mnnvl import FlashInferSolo
from fiar.bench.cases import Case
from fiar.bench.workspaces import FiarSolo
from fiar.capacity import CudaLayout, Launch, Strategy
from fiar.patterns.pattern import Pattern, pattern_names
from fiar.runtime import startup

# A peer adds the same in every call, so it is kept small, or it would hide this rank's errors.
_PEER_SCALE = 2**-7
_WEIGHT_SCALE, _INPUT_SCALE = 0.01, 0.05


class Shard:
    """Patches vLLM when it is made, which must be before the engine is."""

    def __init__(self, side: str, setup: Setup, warm_up_lock: Any) -> None:
        self.setup, self.hidden = setup, MODELS[setup.model]["hidden_size"]
        self._workspaces: dict[int, Any] = {}  # by tokens
        self._captured: list[Any] = []  # the workspaces of each call in the current capture
        self._graphs: dict[torch.cuda.CUDAGraph, Any] = {}
        self._events: list[torch.cuda.Event] = []  # each step's start and end
        self._states = torch.empty(0)
        gpu_worker.init_worker_distributed_environment = _init_alone
        wrap_function_wrapper(distributed.GroupCoordinator, "__init__", _claim_peers)
        wrap_function_wrapper(dummy_loader, "initialize_single_dummy_weight", _initialise)
        wrap_function_wrapper(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
        wrap_function_wrapper(torch.cuda.CUDAGraph, "replay", self._replay)
        wrap_function_wrapper(gpu_worker.Worker, "sample_tokens", self._sample)
        if side == "fiar":
            warm_up = gpu_worker.Worker.compile_or_warm_up_model
            gpu_worker.Worker.compile_or_warm_up_model = warm_up_lock(warm_up)
            startup.set_up = lambda kind, context, collective: _SoloBackend(context, self)
        else:
            placeholder = SimpleNamespace(backend="mnnvl", destroy=lambda: None)
            flashinfer_all_reduce._create_workspace = lambda *arguments: placeholder
            wrap_function_wrapper(flashinfer.comm, "allreduce_fusion", self._call_flashinfer)

    def watch(self, model: Any) -> None:
        """Equal logits make both engines decode the same tokens."""
        model.lm_head.weight.data.zero_()
        model.logits_processor.register_forward_pre_hook(
            lambda _, inputs: setattr(self, "_states", inputs[1])
        )
        self._events.clear()

    def collect(self, tokens: int) -> Measurement:
        """Of the steps since the last call."""
        torch.cuda.synchronize()
        events, self._events = self._events, []
        if len(events) < 2 * STEPS:
            raise RuntimeError(f"{len(events) // 2} of {STEPS} steps replayed a graph with calls")
        pairs = zip(events[::2], events[1::2], strict=True)
        steps_us = [1e3 * start.elapsed_time(end) for start, end in pairs]
        hops = 1 if self._workspaces[tokens].strategy == "oneshot" else 2
        return Measurement(steps_us, hops, self._states.float().cpu())

    def workspaces(self, tokens: int, make: Callable[[Case], Any]) -> Any:
        """vLLM runs each size before it captures it, so none is allocated in a graph's pool."""
        if tokens not in self._workspaces:
            case = Case.random(RANKS, tokens, self.hidden, torch.bfloat16, torch.device("cuda"), 0)
            self._workspaces[tokens] = make(replace(case, inputs=case.inputs * _PEER_SCALE))
        return self._workspaces[tokens]

    def next_call(self, workspaces: Any) -> int:
        """The index of a workspace that will hold the peers' data when the call runs."""
        if not is_capturing():
            workspaces.refill()
            return 0
        self._captured.append(workspaces)
        return len(self._captured) - 1

    def _call_flashinfer(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        x = kwargs["input"]
        chosen = MNNVLAllreduceFusionStrategy.select_strategy(RANKS, *x.shape, x.dtype)
        strategy: Strategy = chosen.name.lower()

        def make(case: Case) -> FlashInferSolo:
            return FlashInferSolo(case, case.norm_pattern(x), strategy, self.setup.calls, pdl=True)

        solo = self.workspaces(len(x), make)
        return original(**kwargs | {"workspace": solo.workspaces[self.next_call(solo)]})

    def _end_capture(self, original: Any, graph: Any, args: Any, kwargs: Any) -> None:
        original(*args, **kwargs)
        calls, self._captured = self._captured, []
        if calls and len(calls) != self.setup.calls:
            raise RuntimeError(f"vLLM fused {len(calls)} of {self.setup.calls} all-reduces")
        if calls:
            self._graphs[graph] = calls[0]

    def _replay(self, original: Any, graph: Any, args: Any, kwargs: Any) -> None:
        if graph in self._graphs:
            self._graphs[graph].refill()
            self._mark()
        original(*args, **kwargs)

    def _sample(self, original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        if len(self._events) % 2:
            self._mark()
        return output

    def _mark(self) -> None:
        self._events.append(torch.cuda.Event(enable_timing=True))
        self._events[-1].record()


class _SoloBackend(Backend):
    """fiar's kernel for 8 ranks. A missed deadline shows as NaN in the results."""

    name = "cuda"

    def __init__(self, context: BackendContext, shard: Shard) -> None:
        super().__init__(context)
        layout, self._shard = CudaLayout(RANKS), shard
        size_bytes = layout.required_bytes("oneshot", MAX_TOKENS, 2 * shard.hidden)
        self.capacities = [context.capacity(layout, size_bytes)]

    def fuses(self, pattern: Pattern) -> bool:
        return pattern.name in pattern_names()

    def bind(self, pattern: Pattern, launch: Launch) -> Kernel:
        shard, setup = self._shard, self._shard.setup

        def make(case: Case) -> FiarSolo:
            wire_ns = round(1e3 * setup.wire_us)
            return FiarSolo(
                case, pattern, launch.strategy, setup.calls, pdl=True, simulated_wire_ns=wire_ns
            )

        solo = shard.workspaces(pattern.shape.tokens, make)
        kernels = [launcher.bind(pattern, launch) for launcher in solo.launchers]

        def call(*arguments: Any) -> bool:
            return kernels[shard.next_call(solo)].launch(*arguments)

        return Kernel(call)

    def open(self) -> None:
        pass

    def check(self, wait: bool) -> None:
        pass

    def close(self) -> None:
        pass


def _init_alone(config: Any, rank: int, init_method: str, local_rank: int, backend: str) -> None:
    distributed.set_custom_all_reduce(False)
    distributed.init_distributed_environment(1, rank, init_method, local_rank, backend)
    distributed.initialize_model_parallel(1, 1)


def _claim_peers(original: Any, group: Any, args: Any, kwargs: Any) -> None:
    original(*args, **kwargs)
    if kwargs.get("group_name") == "tp":
        group.world_size = RANKS
        group.device_communicator = CudaCommunicator(
            group.cpu_group, group.device, group.device_group, group.unique_name
        )
        # What is not fused: the prefill's sums, and the logits.
        group._all_reduce_out_place = torch.clone
        group._all_gather_out_place = lambda x, dim: torch.cat([x] * RANKS, dim)


def _initialise(original: Any, _: Any, args: Any, kwargs: Any) -> None:
    """vLLM's dummy weights are so small that no layer would show in the results."""
    tensor, name = args[0].data, kwargs["name"]
    if name.endswith(("weight_scale", "weight_scale_inv", "input_scale")):
        tensor.fill_(_INPUT_SCALE if name.endswith("input_scale") else _WEIGHT_SCALE)
    elif not name.endswith("weight"):
        original(*args, **kwargs)
    elif tensor.ndim == 1:
        tensor.fill_(1)
    else:  # vLLM has seeded the generator
        values = torch.randn(tensor.shape, dtype=torch.bfloat16, device=tensor.device)
        tensor.copy_(values if tensor.itemsize == 1 else values * _WEIGHT_SCALE)

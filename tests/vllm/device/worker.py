"""vLLM's own CPU worker, less what only its CPU wheel has. Triton kernels are interpreted."""

from contextlib import nullcontext

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class StandInWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        from vllm.v1.sample.ops import topk_topp_sampler

        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run this one kernel
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # it binds NUMA nodes
        super().__init__(*args, **kwargs)

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

"""vLLM's own CPU worker, less what only its CPU wheel has. Triton kernels are interpreted."""

from contextlib import nullcontext

import numpy as np
import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.vllm.device import RELEASE


def let_the_interpreter_take_booleans():
    """That of Triton 3.7 fails on a kernel argument of True or False."""
    from triton import language
    from triton.runtime import interpreter

    convert = interpreter._implicit_cvt

    def convert_booleans_too(value):
        if not isinstance(value, bool):
            return convert(value)
        handle = interpreter.TensorHandle(np.array([value]), language.int1)
        return language.tensor(handle, language.int1)

    interpreter._implicit_cvt = convert_booleans_too


class StandInWorker(CPUWorker):
    def __init__(self, *args, **kwargs):
        from vllm.v1.sample.ops import topk_topp_sampler

        topk_topp_sampler.HAS_TRITON = False  # the interpreter cannot run this one kernel
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # it binds NUMA nodes
        if RELEASE < (0, 29):
            let_the_interpreter_take_booleans()
        is_off = kwargs["vllm_config"].parallel_config.disable_custom_all_reduce
        super().__init__(*args, **kwargs)
        self.parallel_config.disable_custom_all_reduce = is_off  # as a GPU's worker leaves it

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()

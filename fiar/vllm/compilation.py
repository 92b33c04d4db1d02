"""The pass's token bound: one number, from the config alone, for target and drafter.

It ends a compile range, decides which ranges fuse, and is the op's `max_token_num`. It says
nothing about the workspace, which the op consults at each call.

With microbatches vLLM's own bound and ranges stay. Their threads take turns at each all-reduce, and
a fused call skips its turn.
"""

import hashlib
import inspect
import json
from typing import Any

from vllm import envs

from fiar.vllm import quant_op, quant_pass, quant_sites, worker
from fiar.vllm.deployment import describe
from fiar.vllm.patches import ENGINE
from fiar.vllm.stamp import StockSettings, get_stamp, put_stamp


def finish_config(original: Any, config: Any) -> None:
    """vLLM finishes it as it does without fiar, and the stamp keeps that for a disabled plugin."""
    given = StockSettings.of(config)
    original()
    if config.model_config is None or worker.runs_stock(config):
        return
    stock, passes = StockSettings.of(config), config.compilation_config.pass_config
    has_microbatches = config.parallel_config.use_ubatching
    if not (isinstance(given.fuses, bool) or has_microbatches):
        passes.fuse_allreduce_rms = stock.fuses or _fuses_though_invariant(config)
    stamp = put_stamp(config, describe(config), stock)
    if not has_microbatches:
        _end_a_range_at(stamp.token_bound, config, given.endpoints)


def _fuses_though_invariant(config: Any) -> bool:
    """vLLM's default is then not to fuse, since FlashInfer's kernels are not invariant."""
    if not envs.VLLM_BATCH_INVARIANT or config.optimization_level < 2:
        return False
    limits_mib = config.compilation_config.pass_config.default_fi_allreduce_fusion_max_size_mb()
    return config.parallel_config.tensor_parallel_size in limits_mib


def _end_a_range_at(bound: int | None, config: Any, given_endpoints: list[int] | None) -> None:
    compilation = config.compilation_config
    passes, fuses = compilation.pass_config, compilation.pass_config.fuse_allreduce_rms
    compilation.compile_ranges_endpoints = given_endpoints
    passes.fuse_allreduce_rms = False  # or vLLM adds its own bound for each hidden size
    config._set_compile_ranges()
    passes.fuse_allreduce_rms = fuses
    endpoints = {*compilation.compile_ranges_endpoints, bound} - {None}
    compilation.compile_ranges_endpoints = sorted(endpoints)


def init_pass(original: Any, fusion: Any, config: Any) -> None:
    workspace = worker.workspace()  # first, so that vLLM finds it and makes none
    original(config)
    if workspace is None or config.model_config is None:
        return
    stamp = get_stamp(config)
    # Inductor keeps a cache of its own, whose key has the pass's source but not the config.
    factors = [fusion.uuid(), stamp, *map(inspect.getsource, (quant_op, quant_pass, quant_sites))]
    uuid = hashlib.sha256(json.dumps(factors, sort_keys=True).encode()).hexdigest()
    fusion.uuid = lambda: uuid
    if stamp.token_bound is None:
        fusion.disabled = True
    elif fusion.disabled:
        ENGINE.logger.warning("fiar: vLLM has switched its fusion pass off, so nothing is fused")
    else:
        fusion.native_quantisers = quant_sites.NativeForms()
        if not config.parallel_config.use_ubatching:
            # The patterns share these parameters, and read them when they replace a match.
            fusion.max_token_num = fusion.allreduce_params.max_token_num = stamp.token_bound


def delete_pass(original: Any, fusion: Any) -> None:
    """The pass's destructor would free fiar's workspace, which all callers share."""
    if worker.is_idle():
        original()

"""Sends the linear layers on both sides of each all-reduce through `linear_op`.

Only the GEMM is replaced. A layer's quantiser stays in the graph, where the passes fuse it.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fiar.gemm.tuning import GroupChoices
from fiar.vllm import worker
from fiar.vllm.linear_op import LayerKind, kinds, linear, progress, stats
from fiar.vllm.stamp import get_stamp


def init_loader(original: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
    """Loaders override `load_model`, so it is wrapped on each object."""
    original(*args, **kwargs)
    loader.load_model = partial(_load_model, loader.load_model)


def _load_model(original: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> Any:
    """The target and the drafter both come through here."""
    model = original(vllm_config, *args, **kwargs)
    progress.is_warming_up = True
    if (live := worker.workspace()) and (mode := get_stamp(vllm_config)["gemm"]) != "off":
        hidden_sizes = {demand.hidden for demand in worker.attachment().deployment.demands()}
        adopt(model, hidden_sizes, live.allreduce.gemms.choices, is_forced=mode == "always")
    return model


def adopt(model: Module, hidden_sizes: set[int], choices: GroupChoices, *, is_forced: bool) -> None:
    """Takes the layers that read or write a tensor of an all-reduce's hidden size."""
    from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear

    for layer in model.modules():
        if isinstance(layer, LinearBase):
            precedes_call = isinstance(layer, RowParallelLinear)
            if (layer.output_size if precedes_call else layer.input_size) in hidden_sizes:
                _adopt_layer(layer, precedes_call, is_forced, choices)


def _adopt_layer(layer: Any, precedes_call: bool, is_forced: bool, choices: GroupChoices) -> None:
    owner, method, hook, stock = _find_gemm(layer, precedes_call)
    shape = getattr(getattr(layer, "weight", None), "shape", ())
    name = f"{type(owner).__name__} {list(shape)} {layer.params_dtype}"
    name += " bias" * layer.has_bias + " row" * precedes_call
    layer.fiar_kind = kinds.setdefault(name, LayerKind(stock, precedes_call, is_forced, choices))
    layer.fiar_kind.layers += 1
    if hook:
        setattr(owner, method, partial(hook, name))


def _find_gemm(
    layer: Any, precedes_call: bool
) -> tuple[Any, str, Callable[..., Tensor] | None, Any]:
    """The object and method that multiply for `layer`, their replacement, and vLLM's GEMM."""
    from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
    from vllm.model_executor.kernels.linear.fp8.block_base import (
        Fp8BlockDynamicLinearKernel,
        Fp8BlockLinearKernel,
    )
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    method = layer.quant_method
    if type(method) is UnquantizedLinearMethod:  # a subclass has a GEMM of its model's own
        return method, "apply", _apply, partial(_stock_plain, method._gemm_impl, layer)
    scheme = getattr(layer, "scheme", None) or method
    for name, gemm in vars(scheme).items():
        if isinstance(gemm, Fp8BlockDynamicLinearKernel) and not precedes_call:
            # Hopper's default quantises inside its op. Its half for large batches, DeepGEMM, takes
            # any batch and lets the quantiser join the call. Before a call that gains nothing.
            setattr(scheme, name, gemm := gemm.fallback)
        if isinstance(gemm, Fp8BlockLinearKernel) and gemm.apply_input_quant:
            hook = partial(_apply_block_scaled_mm, dtype=gemm.config.out_dtype)
            return gemm, "apply_block_scaled_mm", hook, partial(_stock_block, gemm)
        if isinstance(gemm, Fp8LinearKernel) and _is_unpadded(gemm, layer):
            return gemm, "apply_scaled_mm", _apply_scaled_mm, partial(_stock_scaled, gemm)
    return method, "apply", None, None


def _is_unpadded(gemm: Any, layer: Any) -> bool:
    shape = getattr(getattr(layer, gemm.layer_param_names[0], None), "shape", ())  # [k, n]
    return gemm.get_output_padding() is None and shape[::-1] == tuple(gemm.config.weight_shape)


def _apply(kind: str, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(kind, x, layer.weight, bias, None, None, x.dtype)


def _stock_plain(gemm: Any, layer: Any, *operands: Any) -> Tensor:
    return gemm(layer, *operands[:3])


def _apply_scaled_mm(kind: str, **given: Any) -> Tensor:
    operands = given["A"], given["B"].t(), given["bias"], given["As"], given["Bs"]
    return linear(kind, *operands, given["out_dtype"]).view(given["output_shape"])


def _stock_scaled(gemm: Any, *operands: Any) -> Tensor:
    x, weight, bias, x_scales, weight_scales, dtype = operands
    given = {"A": x, "B": weight.t(), "As": x_scales, "Bs": weight_scales, "bias": bias}
    size = [x.shape[0], weight.shape[0]]
    return type(gemm).apply_scaled_mm(gemm, **given, out_dtype=dtype, output_shape=size)


def _apply_block_scaled_mm(kind: str, *, dtype: torch.dtype, **given: Any) -> Tensor:
    return linear(kind, given["A"], given["B"], None, given["As"], given["Bs"], dtype)


def _stock_block(gemm: Any, *operands: Any) -> Tensor:
    x, weight, _, x_scales, weight_scales, dtype = operands
    return type(gemm).apply_block_scaled_mm(gemm, x, weight, x_scales, weight_scales).to(dtype)


def warm_up(original: Any) -> Any:
    """Around a worker's last warm-up runs and its captures."""
    progress.is_warming_up = True
    result = original()
    progress.is_warming_up = False
    if layers := stats():
        own = sum(kind["layers"] for kind in layers if kind["fiar_tokens"])
        total = sum(kind["layers"] for kind in layers)
        text = f"of {total} linear layers beside an all-reduce, {own} take fiar's GEMM"
        worker.attachment().log(logging.INFO, f"{text} and {total - own} keep vLLM's")
    return result

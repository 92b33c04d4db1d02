"""GLM-5.3's hyper-connection mix, which is DeepSeek-V4's, joined to the all-reduce before it."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from fiar.engines.vllm import hyper


def run_layer(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Sublayers leave their sums only meanwhile: the specialised decode calls them by itself."""
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.linear import RowParallelLinear

    has_mixes = layer.mhc and not layer.is_mtp_layer
    if not has_mixes or layer.is_sequence_parallel or hyper.mixing_workspace() is None:
        return original(*args, **kwargs)
    last_steps = {layer.self_attn: layer.self_attn.o_proj}
    if hyper.may_leave_a_layer():
        last_steps[layer.mlp] = layer.mlp.experts if layer._mlp_is_moe else layer.mlp.down_proj
    with ExitStack() as undo:
        for sublayer, step in last_steps.items():
            if isinstance(step, RowParallelLinear):
                _set(undo, step, "reduce_results", False)
            elif isinstance(step, MoERunner) and not step._fused_output_is_reduced:
                _set(undo, step.moe_config, "skip_final_all_reduce", True)
            else:  # it sums by itself, or is LoRA's wrapper, which would not read the switch
                continue
            undo.enter_context(sublayer.register_forward_hook(hyper.mark_unsummed))
        return original(*args, **kwargs)


def _set(undo: ExitStack, owner: Any, name: str, value: bool) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def last_mix(original: Any, layer: Any, *args: Any) -> Tensor:
    return hyper.mix(original, *args)


def state_for_a_drafter(original: Any, model: Any, x: Any, *operands: Any) -> Tensor:
    from vllm.model_executor.layers.mhc import hc_contract

    if not isinstance(x, hyper.Unsummed):
        return original(x, *operands)
    mixed = hyper.mix(model._aux_post_op, x, *operands)
    return hc_contract(mixed, mixed.shape[1])


def mix_and_project(
    original: Any,
    layer: Any,
    x: Any,
    residual: Tensor,
    post: Tensor,
    comb: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    if not isinstance(x, hyper.Unsummed):
        return original(x, residual, post, comb, *args, **kwargs)
    is_mega = layer.use_mega_mhc and len(residual) >= layer.mega_mhc_min_tokens
    is_apart = not is_mega and hyper.mix_is_apart(residual)
    mixed = x.try_mix(residual, post, comb) if is_apart else x.mixed
    if mixed is None:
        return original(x.total, residual, post, comb, *args, **kwargs)
    kwargs.pop("fn_split", None)
    return mixed, *layer.hc_pre(mixed, *args, **kwargs)

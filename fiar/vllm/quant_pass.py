"""After vLLM's pass has joined an all-reduce with its norm, joins the quantiser that follows."""

import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fiar.vllm.quant_op import QUANT_OP, Format
from fiar.vllm.quant_sites import (
    NativeForms,
    Site,
    custom_sites,
    operator_name,
    results,
    unshaped,
)

_FUSED_NORM = "vllm.flashinfer_trtllm_fused_allreduce_norm.default"
_NORM_ALONE = 1  # FlashInfer's kARResidualRMSNorm
_KEEP_NORM, _NORM = 6, 3  # among QUANT_OP's arguments, and its results


def fuse_quantisers(original: Any, fusion: Any, graph: fx.Graph) -> None:
    """In place of `AllReduceFusionPass.__call__`. The graph has no mutations yet."""
    from torch._inductor.pattern_matcher import stable_topological_sort

    original(graph)
    if fusion.disabled or not hasattr(fusion, "native_quantisers"):
        return
    calls = [
        node
        for node in graph.nodes
        if operator_name(node) == _FUSED_NORM and node.kwargs.get("pattern_code") == _NORM_ALONE
    ]
    joined = [node for call in calls if (node := _join(call, fusion.native_quantisers))]
    if joined:
        stable_topological_sort(graph)
        graph.eliminate_dead_code()
    for node in joined:
        if node.users and _NORM not in results(node):
            node.update_arg(_KEEP_NORM, False)
            node.meta["val"] = _evaluate(QUANT_OP, node.args)


def _join(call: fx.Node, native: NativeForms) -> fx.Node | None:
    # vLLM's op works in place. With a `norm_out`, the new residual takes the place of the input.
    given: Any = call.kwargs
    indices = (1, 2) if given.get("norm_out") is None else (3, 1)
    made = results(call)
    norm, added = map(made.get, indices)
    if norm is None or len(call.users) != 1 + (added is not None):
        return None
    x = given["allreduce_in"]
    norm.meta.setdefault("val", x.meta["val"])
    hidden = x.meta["val"].shape[-1]
    if not isinstance(hidden, int):
        return None

    def arguments(form: Format, scale: fx.Node | None) -> tuple[Any, ...]:
        numbers = given["rms_eps"], given.get("weight_bias", 0.0)
        return x, given["residual"], given["rms_gamma"], scale, *numbers, True, *form

    # One kernel writes one format. It serves every quantiser of that format and scale.
    sites: dict[tuple[Any, ...], list[Site]] = {}
    for site in *custom_sites(norm, hidden), *native.sites(norm):
        scale = site.given_scale and unshaped(site.given_scale)
        if scale is None or _is_a_parameter_of_one_float(scale):
            candidates = (arguments(form, scale) for form in site.formats)
            if args := next(
                (candidate for candidate in candidates if _fits(site, candidate)), None
            ):
                sites.setdefault(args, []).append(site)
    if not sites:
        return None
    args, served = next(iter(sites.items()))
    with call.graph.inserting_before(call):
        joined = _add(call.graph, QUANT_OP, *args)
        outputs = [_add(call.graph, operator.getitem, joined, index) for index in range(4)]
        for site in served:
            _replace(site.values, outputs[0])
            _replace(site.scales, outputs[1])
        _replace(added, outputs[2])
        _replace(norm, outputs[_NORM])
    return joined


def _is_a_parameter_of_one_float(scale: fx.Node) -> bool:
    """A scale that is computed might depend on the norm."""
    if scale.op != "placeholder" or scale.meta["val"].dtype != torch.float32:
        return False
    return statically_known_true(scale.meta["val"].numel() == 1)


def _fits(site: Site, args: tuple[Any, ...]) -> bool:
    values, scales, *_ = _evaluate(QUANT_OP, args)
    if site.values is None or not _can_stand_for(values, site.values):
        return False
    return site.scales is None or _can_stand_for(scales, site.scales)


def _can_stand_for(new: torch.Tensor, node: fx.Node) -> bool:
    old = node.meta["val"]
    if new.dtype != old.dtype:
        return False
    if _is_equal(new.shape, old.shape):
        axes = zip(new.shape, new.stride(), old.stride(), strict=True)
        return all(_is_equal(size, 1) or _is_equal(*strides) for size, *strides in axes)
    is_by_row = all(_is_equal(scales.stride(-1), 1) for scales in (new, old))
    open_sizes = sum(not isinstance(size, int) for size in old.shape)
    return is_by_row and open_sizes <= 1 and _is_equal(new.numel(), old.numel())


def _is_equal(one: Any, other: Any) -> bool:
    """For every batch, and without a guard."""
    return statically_known_true(sym_eq(one, other))


def _replace(old: fx.Node | None, new: fx.Node) -> None:
    if old is None:
        return
    if "val" in old.meta and not _is_equal(shape := old.meta["val"].shape, new.meta["val"].shape):
        sizes = [size if isinstance(size, int) else -1 for size in shape]
        new = _add(new.graph, torch.ops.aten.reshape.default, new, sizes)
    old.replace_all_uses_with(new)


def _add(graph: fx.Graph, function: Any, *args: Any) -> fx.Node:
    node = graph.call_function(function, args)
    node.meta["val"] = _evaluate(function, args)
    return node


def _evaluate(function: Any, args: Any) -> Any:
    values = fx.map_arg(args, lambda argument: argument.meta["val"])
    if function is operator.getitem:
        return function(*values)
    with values[0].fake_mode:
        return function(*values)

"""Finds vLLM's quantisers in a graph: as custom operators, and written out in torch."""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized

from fiar.quant import FP8
from fiar.vllm.quant_op import Format
from fiar.vllm.unfused import GROUP_LIMITS

_ATEN = torch.ops.aten
_RESHAPES = (
    *(_ATEN.reshape.default, _ATEN.view.default, _ATEN.unsqueeze.default),
    *(_ATEN.squeeze.dim, _ATEN.squeeze.dims),
)
_CONSTANTS = _ATEN.scalar_tensor.default, _ATEN.full.default
_SOME_TOKENS = 7  # in a template, for a count that the graph leaves open


class Site(NamedTuple):
    """A quantiser's nodes. Which of `formats` it has shows in the strides of its scales."""

    formats: tuple[Format, ...]
    values: fx.Node | None
    scales: fx.Node | None = None
    given_scale: fx.Node | None = None


def results(call: fx.Node) -> dict[Any, fx.Node]:
    return {user.args[1]: user for user in call.users if user.target is operator.getitem}


def operator_name(node: fx.Node) -> str:
    return str(node.args[0] if node.target is auto_functionalized else node.target)


def unshaped(node: fx.Node) -> fx.Node:
    while node.target in _RESHAPES:
        node = node.all_input_nodes[0]
    return node


def custom_sites(norm: fx.Node, hidden: int) -> Iterator[Site]:
    if norm.meta["val"].shape[-1] == hidden:
        for user in norm.users:
            if user.target in _RESHAPES:
                yield from custom_sites(user, hidden)
            elif site := _custom_site(user, norm):
                yield site


def _custom_site(call: fx.Node, x: fx.Node) -> Site | None:
    name, made = operator_name(call), results(call)
    given: dict[str, Any] = dict(call.kwargs)
    if name == "vllm.mxfp8_quantize.default":
        given |= zip(("x", "is_sf_swizzled_layout", "alignment"), call.args, strict=False)
        layout = "swizzled" if given.get("is_sf_swizzled_layout") else "linear"
        form = Format("mxfp8", layout, 32)
        return Site((form,), made.get(0), made.get(1)) if given.get("alignment", 0) <= 32 else None
    if given.get("input") is not x:
        return None
    scale, formats = None, []
    has_limits = all(given.get(key) == limit for key, limit in GROUP_LIMITS.items())
    if name == "_C.static_scaled_fp8_quant.default":
        scale, formats = given["scale"], [Format("fp8")]
    elif name == "_C.scaled_fp4_quant.out" and given["is_sf_swizzled_layout"]:
        scale, formats = given["input_scale"], [Format("nvfp4", "swizzled", 16)]
    elif name == "_C.dynamic_per_token_scaled_fp8_quant.default" and not given.get("scale_ub"):
        formats = [Format("fp8-token")]
    elif name == "_C.per_token_group_fp8_quant_packed.default" and has_limits:
        formats = [Format("fp8-group", "packed", given["group_size"], True)]
    elif name == "_C.per_token_group_fp8_quant.default" and has_limits:
        options = given["group_size"], given["scale_ue8m0"]
        formats = [Format("fp8-group", layout, *options) for layout in ("linear", "column", "tma")]
    return Site(tuple(formats), made.get(1), made.get(2), scale) if formats else None


class NativeForms:
    """`QuantFP8.forward_native` in each format, traced and compared with the graph node by node.

    Create it while a VllmConfig is current.
    """

    def __init__(self) -> None:
        from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
        from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape

        shapes = {Format("fp8"): GroupShape.PER_TENSOR, Format("fp8-token"): GroupShape.PER_TOKEN}
        # Scales by column are those by row with more steps, so they are tried first.
        for options in itertools.product(("column", "linear"), (128, 64), (False, True)):
            shapes[Format("fp8-group", *options)] = GroupShape(1, options[1])
        self._layers = {
            form: QuantFP8(
                static=form.name == "fp8",
                group_shape=shape,
                column_major_scales=form.layout == "column",
                use_ue8m0=form.power_of_two,
                compile_native=False,
            )
            for form, shape in shapes.items()
        }
        self._template = functools.cache(self._trace)

    def sites(self, norm: fx.Node) -> Iterator[Site]:
        x, nearby = norm.meta["val"], _elementwise_users(norm)
        tokens, hidden = _plain(x.numel() // x.shape[-1]), x.shape[-1]
        forms = [form for form in self._layers if hidden % (form.group_size or 1) == 0]
        for values in [near for near in nearby if near.meta["val"].dtype == FP8]:
            for form in forms:
                rows, scale, *outputs = self._template(form, tokens, hidden, x.dtype, x.device)
                bound = {rows: norm}
                if not _is_same(outputs[0], values, bound):
                    continue
                found = (near for near in nearby if _is_same(outputs[1], near, bound))
                scales = None if scale in bound else next(found, None)
                if scales or scale in bound:
                    yield Site((form,), values, scales, bound.get(scale))
                    nearby = [near for near in nearby if near is not scales]  # a twin has its own
                    break

    def _trace(
        self, form: Format, tokens: int, hidden: int, dtype: torch.dtype, device: torch.device
    ) -> list[fx.Node]:
        """The nodes of the rows, the given scale, the values and the scales."""
        from torch._guards import detect_fake_mode
        from torch._inductor.pattern_matcher import fwd_only
        from torch._subclasses import FakeTensorMode

        def run(rows: torch.Tensor, scale: torch.Tensor) -> Any:
            return self._layers[form].forward_native(rows, scale if form.name == "fp8" else None)

        with detect_fake_mode() or FakeTensorMode():
            rows = torch.empty(tokens, hidden, dtype=dtype, device=device)
            graph = fwd_only(run, [rows, rows.new_empty(1, dtype=torch.float32)]).graph
        outputs = graph.output_node().all_input_nodes
        return [*graph.find_nodes(op="placeholder"), *map(unshaped, outputs)]


def _elementwise_users(norm: fx.Node) -> list[fx.Node]:
    """All that follows from `norm` by the kinds of step that a quantiser has, up to FP8."""
    found = [norm]
    for node in found:
        if node.meta["val"].dtype != FP8:
            found += [user for user in node.users if user not in found and _is_light(user)]
    return [node for node in found if node.target not in _RESHAPES]


def _is_light(node: fx.Node) -> bool:
    others = _ATEN.amax.default, _ATEN.permute.default, torch.ops.prims.convert_element_type.default
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    has_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return has_tensor and (is_pointwise or node.target in (*_RESHAPES, *others))


def _plain(size: Any) -> int:
    return size if isinstance(size, int) else _SOME_TOKENS


def _is_same(template: Any, actual: Any, bound: dict[fx.Node, fx.Node]) -> bool:
    """Whether they compute the same. Reshapes count only by the shape that they end in."""
    if not (isinstance(template, fx.Node) and isinstance(actual, fx.Node)):
        return template == actual
    ours, theirs = template.meta["val"], actual.meta.get("val")
    if not isinstance(theirs, torch.Tensor) or ours.dtype != theirs.dtype:
        return False
    sizes = [*ours.shape], [*map(_plain, theirs.shape)]
    is_one_number = theirs.ndim <= 2 and {*sizes[0], *sizes[1]} <= {1}
    if sizes[0] != sizes[1] and not is_one_number:
        return False
    template, actual = unshaped(template), unshaped(actual)
    if template.op == "placeholder":
        return bound.setdefault(template, actual) is actual
    if template.target == _ATEN.scalar_tensor.default:  # which Inductor may have folded to `full`
        return actual.target in _CONSTANTS and actual.args[-1] == template.args[0]
    if (template.target, template.kwargs) != (actual.target, actual.kwargs):
        return False
    pairs = itertools.zip_longest(template.args, actual.args, fillvalue=...)
    return all(_is_same(*pair, bound) for pair in pairs)

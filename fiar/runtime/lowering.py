"""What needs the compiler loaded. On import, it tells Inductor that the operators are collectives.

Its scheduler then keeps them in the graph's order, among themselves and with torch's own.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch.utils._pytree import tree_map_only

from fiar.runtime.linear_op import NORM_THEN_LINEAR
from fiar.runtime.ops import ALL_REDUCE, ANY_PATTERN, RMSNORM
from fiar.runtime.tensors import views_overlap


@torch.compiler.allow_in_graph
def overlap_marker(first: Tensor, second: Tensor) -> Tensor:
    """One element if they overlap, else none: Dynamo can branch on a size, and not on storages."""
    return torch.empty(int(views_overlap(first, second)))


def _lower(operator: Any, *arguments: Any) -> Any:
    results = ir._CollectiveKernel.create(operator, *arguments)
    return tree_map_only(ir.IRNode, ir.TensorBox.create, results)


def lower_as_collectives(*operators: Any) -> None:
    for operator in operators:
        lowering.register_lowering(operator, type_promotion_kind=None)(partial(_lower, operator))


lower_as_collectives(ALL_REDUCE, ANY_PATTERN, RMSNORM, NORM_THEN_LINEAR)

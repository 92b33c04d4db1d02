"""A call's tag: what ranks compare, to find that they have made different calls."""

from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch

from fiar.capacity import Launch
from fiar.distributed.store import describe_by_rank
from fiar.errors import PeerError, name_ranks
from fiar.patterns.pattern import Pattern
from fiar.patterns.step import COLLECTIVES

_DTYPES = sorted({kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}, key=str)
_FORMS = [*product(COLLECTIVES, _DTYPES, (None, "oneshot", "twoshot"))]


class Tag(NamedTuple):
    """All that decides which bytes go where. What follows the sum is a rank's own business."""

    tokens: int
    hidden: int
    form: int  # the collective, the dtype and the strategy
    end_row: int = 0  # of this launch, in a call that is cut into chunks

    @classmethod
    def of(cls, pattern: Pattern, launch: Launch | None = None) -> "Tag":
        shape = pattern.shape
        form = _FORMS.index((pattern.collective, shape.dtype, launch.strategy if launch else None))
        return cls(shape.tokens, shape.hidden, form, launch.rows.stop if launch else 0)

    def describe(self, with_launch: bool) -> str:
        collective, dtype, strategy = _FORMS[self.form]
        call = f"{self.tokens}x{self.hidden} {str(dtype).removeprefix('torch.')}"
        call = call if collective == "all_reduce" else f"{collective} of {call} per rank"
        return f"{call}, {strategy} up to row {self.end_row}" if with_launch else call


def different_call(tags: Sequence[Tag], outcome: str = "") -> PeerError:
    """Names the ranks whose tag is not the commonest. The lowest rank breaks a tie."""
    [(usual, _)] = Counter(tags).most_common(1)
    odd = [rank for rank, tag in enumerate(tags) if tag != usual]
    look_alike = len({tag.describe(with_launch=False) for tag in tags}) == 1
    calls = describe_by_rank({rank: tag.describe(look_alike) for rank, tag in enumerate(tags)})
    return PeerError(f"{name_ranks(odd)} made a different call ({calls}){outcome}", odd)

"""What a caller declares before the workspace exists."""

from dataclasses import dataclass, field
from typing import Any

from fiar.capacity.units import dtype_name, whole_number


@dataclass(frozen=True, order=True)
class Demand:
    """A caller will reduce up to `max_tokens` rows of `hidden` elements.

    `dtype` is a torch.dtype or its name, and is kept as the name. `source` labels the caller in
    reports and has no effect on the plan.
    """

    hidden: int
    max_tokens: int
    dtype: Any = "bfloat16"
    source: str = field(default="", compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "hidden", whole_number("hidden", self.hidden))
        object.__setattr__(self, "max_tokens", whole_number("max_tokens", self.max_tokens))
        object.__setattr__(self, "dtype", dtype_name(self.dtype))

    def __str__(self) -> str:
        return f"{self.max_tokens}x{self.hidden} {self.dtype}"

"""Dtypes, counts and byte sizes, read as people write them."""

import numbers
import operator
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from fiar.errors import UsageError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
MAX_BYTES = 1 << 40
MAX_COUNT = 1 << 31
MAX_TIMEOUT_S = 1e7

_ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
DTYPE_NAMES = tuple(_ELEMENT_BYTES)
_DTYPE_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
}
# As in vLLM's size limits, K, M and G are powers of two however they are spelled.
_BYTE_UNITS = dict.fromkeys(("b", "byte", "bytes"), 1) | {
    prefix + ending: unit_bytes
    for prefix, unit_bytes in (("k", KIB), ("m", MIB), ("g", GIB))
    for ending in ("", "b", "i", "ib")
}
VLLM_COUNT_UNITS = {"k": 10**3, "K": KIB, "m": 10**6, "M": MIB}
_NUMBER = re.compile(
    r"(?=\.?\d)(\d{1,3}(?:[,_]\d{3}){1,5}|\d{0,18})(\.\d{1,18})? ?([A-Za-z]*)", re.ASCII
)


def dtype_name(dtype: object) -> str:
    """'bfloat16', 'float16' or 'float32', from a torch.dtype or any usual spelling."""
    text = str(dtype).strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(text, text)
    if name not in _ELEMENT_BYTES:
        raise UsageError(f"dtype must be bfloat16, float16 or float32, not {str(dtype)!r:.60}")
    return name


def element_bytes(dtype: object) -> int:
    return _ELEMENT_BYTES[dtype_name(dtype)]


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int, or a UsageError that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise UsageError(f"{name} must be an integer of at least {minimum}, not {value!r:.60}")
    return operator.index(value)


def require_timeout(timeout_s: Any) -> None:
    if not isinstance(timeout_s, numbers.Real) or not 0 < float(timeout_s) <= MAX_TIMEOUT_S:
        raise UsageError(
            f"timeout_s must be above 0 and at most {MAX_TIMEOUT_S:g}, not {timeout_s!r:.60}"
        )


def _parse_number(text: str, units: Mapping[str, int]) -> int | None:
    """Digits, in groups or not, times a unit and rounded down. None if it is no such number.

    A fraction needs a unit, since 1.024 may be someone's 1024.
    """
    match = _NUMBER.fullmatch(" ".join(text.split()))
    if not match:
        return None
    whole, fraction, unit = match.groups("")
    scale = units.get(unit) if unit else 1
    if scale is None or (scale == 1 and fraction not in ("", ".0")):
        return None
    return int(Fraction(re.sub("[,_]", "", whole) + fraction) * scale)


def parse_count(
    value: object,
    name: str = "it",
    *,
    minimum: int = 1,
    maximum: int = MAX_COUNT,
    units: Mapping[str, int] | None = None,
) -> int:
    """A whole number from 4096, 4096.0, '4,096' or, with `units`, '4K'. Errors call it `name`."""
    count = _parse_number(str(value), units or {})
    if count is None or not minimum <= count <= maximum:
        raise UsageError(
            f"{name} must be a whole number from {minimum} to {maximum}, not {value!r:.60}"
        )
    return count


def parse_bytes(size: str | int | float, name: str = "a size") -> int:
    """Bytes from 2097152, '2,097,152', '2MiB', '2 mib' or '0.5MiB', rounded down."""
    text = f"{size // 1}" if isinstance(size, float) else str(size)
    size_bytes = _parse_number(text.lower(), _BYTE_UNITS)
    if size_bytes is None:
        raise UsageError(
            f"{name} must look like 2097152, 2MiB or 0.5MiB (whole bytes, or a unit), "
            f"not {size!r:.60}"
        )
    if not 1 <= size_bytes <= MAX_BYTES:
        raise UsageError(f"{name} must be from 1 byte to {format_bytes(MAX_BYTES)}, not {size!r}")
    return size_bytes


def parse_capability(capability: object) -> tuple[int, int]:
    """A GPU's compute capability, from 9.0, (10, 0), '10.0a' or 'sm_100'."""
    text = ".".join(map(str, capability)) if isinstance(capability, tuple) else str(capability)
    pattern = r"sm_?(\d\d?)(\d)[af]?|(1\d|[1-9])(?:\.(\d)[af]?)?"
    match = re.fullmatch(pattern, text.strip().lower(), re.ASCII)
    if not match:
        raise UsageError(f"capability must look like 9.0, 10.0 or sm_100, not {capability!r:.60}")
    return int(match[1] or match[3]), int(match[2] or match[4] or 0)


def format_bytes(size_bytes: int) -> str:
    """'682 KiB', '2 MiB', '1.33 MiB'."""
    for unit, unit_bytes in ("GiB", GIB), ("MiB", MIB), ("KiB", KIB):
        if size_bytes >= unit_bytes:
            return f"{size_bytes / unit_bytes:.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{size_bytes} B"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple

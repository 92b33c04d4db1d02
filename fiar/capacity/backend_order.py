"""The rules of backend selection that the selector and `fiar plan` share. It needs no torch."""

from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

from fiar.capacity import BACKEND_NAMES, auto_order
from fiar.capacity.route import COLLECTIVE
from fiar.capacity.units import MIB

BATCH_INVARIANT = ("cuda", "host")
# Larger calls are bound by bandwidth as this one is, so they are not timed.
LARGEST_TIMED_BYTES = 32 * MIB
# Up to this input, fusing a step that the caller could launch itself is worth a slower backend.
# Past it one more launch is small beside the transfer, and not worth a second large workspace.
FUSION_PAYS_BYTES = 4 * MIB


def why_p2p_is_off(variables: Mapping[str, str]) -> str | None:
    """Operators set these where peer access hangs, and they mean every library, not only NCCL."""
    for name, values in ("NCCL_P2P_DISABLE", ("1",)), ("NCCL_P2P_LEVEL", ("LOC", "0")):
        if (value := variables.get(name, "").strip().upper()) in values:
            return f"{name}={value} switches peer access off"
    return None


def served_bytes(cutoffs_bytes: Mapping[str, int]) -> dict[str, int]:
    """The largest input that each backend of a profile serves under a plugin, if it serves any.

    `cutoffs_bytes` holds the entries that come before the fallback, in the profile's order.
    """
    served: dict[str, int] = {}
    for name, cutoff_bytes in cutoffs_bytes.items():
        if cutoff_bytes > max(served.values(), default=0):
            served[name] = cutoff_bytes
        elif name == "cuda":  # for the patterns that it alone fuses
            served[name] = min(cutoff_bytes, FUSION_PAYS_BYTES)
    return served


def rankings(
    wanted: str | Sequence[str],
    usual: Sequence[str],
    profiled: Sequence[str],
    barred: Collection[str],
) -> dict[str, list[str]]:
    """By their source. A later one counts only if no backend of the one before works.

    `usual` is the order of 'auto', and `profiled` a profile's.
    """

    def allowed(names: Sequence[str]) -> list[str]:
        return [
            name
            for name in dict.fromkeys(names)
            if name == COLLECTIVE or ((wanted == "auto" or name in wanted) and name not in barred)
        ]

    if isinstance(wanted, str) and wanted != "auto":
        return {"choice": allowed([wanted])}
    order = allowed(usual if wanted == "auto" else wanted)
    if not profiled:
        return {"order": order}
    measured = {"profile": allowed(profiled)}
    if profiled[0] == COLLECTIVE:
        return measured
    return measured | {"order": [name for name in order if name not in profiled]}


def backend_order(
    wanted: str | Sequence[str], profiled: Sequence[str], *, batch_invariant: bool
) -> list[str]:
    """Those that go before the NCCL fallback on GPUs, where none is timed."""
    barred = set(BACKEND_NAMES).difference(BATCH_INVARIANT) if batch_invariant else ()
    return [
        name
        for ranking in rankings(wanted, auto_order(on_gpus=True), profiled, barred).values()
        for name in takewhile(lambda name: name != COLLECTIVE, ranking)
    ]

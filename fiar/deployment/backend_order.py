"""The order in which backends are tried, told without torch. The selector and the plan share it."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from fiar.capacity import BACKEND_NAMES, auto_order
from fiar.capacity.route import COLLECTIVE

BATCH_INVARIANT = ("cuda", "host")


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
    """Those that go before the collective on GPUs, where none is timed."""
    barred = set(BACKEND_NAMES).difference(BATCH_INVARIANT) if batch_invariant else ()
    return [
        name
        for ranking in rankings(wanted, auto_order(on_gpus=True), profiled, barred).values()
        for name in takewhile(lambda name: name != COLLECTIVE, ranking)
    ]

"""Which backends vLLM's settings leave to the selector. The plugin and `fiar plan` ask here."""

from dataclasses import dataclass

# Only these can unmap their workspace and map it again, as a checkpoint needs.
_UNMAPPING_BACKENDS = ("mnnvl", "trtllm")
_INVARIANT_BACKENDS = ("auto", "cuda", "host")


@dataclass(frozen=True)
class BackendChoice:
    wanted: str | tuple[str, ...] | None  # None: the plugin stands aside
    reason: str = ""  # why that is not what was asked for


def choose_backend(
    fiar_backend: str, vllm_backend: str, *, batch_invariant: bool, sleep_mode: bool
) -> BackendChoice:
    """From FIAR_BACKEND and VLLM_FLASHINFER_ALLREDUCE_BACKEND."""
    name = vllm_backend if fiar_backend == "auto" and not batch_invariant else fiar_backend
    choice = BackendChoice(name)
    if sleep_mode and name in ("auto", "cuda"):
        reason = "not cuda: in sleep mode a checkpoint must unmap its memory"
        choice = BackendChoice(_UNMAPPING_BACKENDS, reason)
    if batch_invariant and choice.wanted not in _INVARIANT_BACKENDS:
        return BackendChoice(None, "VLLM_BATCH_INVARIANT is set, which needs the backend cuda")
    return choice


def why_no_peer_stores(
    fiar_backend: str, *, custom_all_reduce_is_off: bool, stock_uses_flashinfer: bool
) -> str | None:
    """Why a plugin stands aside, if fiar's would be the only kernels to store into peers' memory.

    Where such stores do not arrive, users switch the engine's own off, or it does after a test.
    """
    if fiar_backend != "auto" or stock_uses_flashinfer or not custom_all_reduce_is_off:
        return None
    return (
        "its custom all-reduce and FlashInfer's are off, and fiar's needs the same access to "
        "peers. To use fiar all the same, name a backend in FIAR_BACKEND"
    )

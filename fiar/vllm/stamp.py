"""What the plugin leaves in a VllmConfig: `additional_config["fiar"]`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import fiar
from fiar.errors import SetupError, UsageError
from fiar.serving.demands import Deployment
from fiar.serving.settings import given_variables
from fiar.vllm import SWITCH, plugin

KEY = "fiar"
_GEMM_MODES = {"auto": "auto", "1": "auto", "off": "off", "0": "off", "always": "always"}


class StockSettings(NamedTuple):
    """All that the plugin changes in a config, but for the stamp."""

    endpoints: list[int] | None
    fuses: Any  # a bool, once vLLM has filled in its default

    @classmethod
    def of(cls, config: Any) -> "StockSettings":
        compilation = config.compilation_config
        return cls(compilation.compile_ranges_endpoints, compilation.pass_config.fuse_allreduce_rms)


class Stamp(dict[str, Any]):
    """The pass's token bound and all its inputs, as a dict that vLLM hashes into its cache key.

    It also takes the plugin wherever the config goes. Unpickling it installs that, so a
    worker that was started without the front end's environment runs the plugin too, and one that
    has no fiar fails. The attributes travel along, outside the key: they change no graph.
    """

    variables: Mapping[str, str]
    stock: StockSettings

    @property
    def token_bound(self) -> int | None:
        return self["fusion_tokens"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (dict(self), vars(self))


def _arrive(entries: Mapping[str, Any], attributes: Mapping[str, Any]) -> Stamp:
    if entries["version"] != fiar.__version__:
        raise SetupError(
            f"the front end has fiar {entries['version']}, and this worker {fiar.__version__}"
        )
    stamp = Stamp(entries)
    vars(stamp).update(attributes)
    plugin.install()
    return stamp


def put_stamp(config: Any, deployment: Deployment, stock: StockSettings) -> Stamp:
    others = config.additional_config
    if not isinstance(others, dict):
        raise UsageError(f"fiar needs additional_config to be a dict, not {type(others).__name__}")
    drafter = deployment.active_drafter
    variables = {**getattr(others.get(KEY), "variables", {}), **given_variables()}
    stamp = Stamp(
        version=fiar.__version__,
        fusion_tokens=deployment.fusion_token_bound(),
        fusion_bytes=deployment.limits.fusion_bytes,
        dtype=deployment.dtype,
        target_hidden=deployment.target.hidden,
        drafter_hidden=drafter and drafter.hidden,
        drafter_method=drafter and deployment.method,
        max_num_batched_tokens=deployment.max_num_batched_tokens,
        has_microbatches=config.parallel_config.use_ubatching,
        gemm=_gemm_mode(config, deployment, variables.get("FIAR_GEMM", "auto").lower()),
    )
    stamp.variables = variables
    stamp.stock = getattr(others.get(KEY), "stock", stock)  # a derived config starts from fiar's
    config.additional_config = {**others, KEY: stamp}  # the caller's dict stays as it is
    return stamp


def _gemm_mode(config: Any, deployment: Deployment, wanted: str) -> str:
    """FIAR_GEMM, or 'off' for a server in which fiar's GEMM would be wrong or gain nothing."""
    from vllm.platforms import current_platform

    if wanted not in _GEMM_MODES:
        raise UsageError(f"FIAR_GEMM must be auto, off or always, not {wanted!r:.60}")
    offload, capability = config.offload_config, current_platform.get_device_capability()
    # The GEMM loads its weight early, so nothing may copy weights in during a forward pass.
    offloads = offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size
    if offloads or deployment.batch_invariant or not capability or capability.major not in (9, 10):
        return "off"
    has_graphs = config.compilation_config.cudagraph_mode.name != "NONE"
    return "off" if _GEMM_MODES[wanted] == "auto" and not has_graphs else _GEMM_MODES[wanted]


def remove_stamp(config: Any) -> None:
    """Leaves the config, and so the cache key, as vLLM makes it without fiar."""
    others, compilation = config.additional_config, config.compilation_config
    if isinstance(others, dict) and isinstance(stamp := others.get(KEY), Stamp):
        config.additional_config = {key: value for key, value in others.items() if key != KEY}
        compilation.compile_ranges_endpoints = stamp.stock.endpoints
        compilation.pass_config.fuse_allreduce_rms = stamp.stock.fuses


def get_stamp(config: Any) -> Stamp:
    others = config.additional_config
    stamp = others.get(KEY) if isinstance(others, dict) else None
    if not isinstance(stamp, Stamp):
        raise SetupError(
            f"{SWITCH} is on in this worker, but its config was made without fiar",
            remedy=f"Set {SWITCH}=1 where vLLM is started, and add fiar to VLLM_PLUGINS if that "
            "is set",
        )
    return stamp

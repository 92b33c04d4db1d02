"""The hidden sizes that a model all-reduces, and its dtype, from the mapping in its config file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fiar.capacity import dtype_name
from fiar.capacity.units import VLLM_COUNT_UNITS, parse_count
from fiar.errors import UsageError

MAX_COUNT = 1 << 24

_HIDDEN_SIZE_KEYS = ("hidden_size", "n_embd", "d_model", "dim")
# Where the language model's settings can be. As in vLLM, a nested section outranks the top level,
# whose hidden size can be a projector's.
_TEXT_SECTIONS = (
    "transformer_layer_config.",
    "text_config.",
    "thinker_config.text_config.",
    "language_config.",
    "llm_config.",
    "",
)
_LATENT_KEYS = ("routed_expert_hidden_size", "moe_latent_size")
_MARKOV_KEYS = (
    "dspark_markov_rank",
    "markov_rank",
    "mtp.dspark.markov_rank",
    "mtp_config.dspark.markov_rank",
)
_ENCODER_KEYS = ("vision_config", "vision_encoder", "audio_config", "thinker_config")


@dataclass(frozen=True)
class HiddenSizes:
    """What one model all-reduces.

    `others` pairs a label with each further hidden size that has a row for every token. `markov`
    is a DSpark drafter's, with a row for every request. `has_encoder` marks a model with an image
    or audio encoder, whose rows the scheduler's token budget does not bound.
    """

    hidden: int
    others: tuple[tuple[str, int], ...] = ()
    markov: int | None = None
    has_encoder: bool = False


def read_hidden_sizes(config: Mapping[str, Any], name: str = "the model's config") -> HiddenSizes:
    """From a config.json, a params.json or `hf_config.to_dict()`. Errors start with `name`."""
    found = next(settings(config, *_HIDDEN_SIZE_KEYS), None)
    if found is None:
        raise UsageError(
            f"{name} gives no hidden size: none of {', '.join(_HIDDEN_SIZE_KEYS)} is at its top "
            "level, in text_config or in transformer_layer_config"
        )

    def optional(*keys: str) -> int | None:
        # Configs switch a feature off with 0 as well as with null.
        given = (
            read_count(value, f"{name}: {key}") for key, value in settings(config, *keys) if value
        )
        return next(given, None)

    others = []
    if latent := optional(*_LATENT_KEYS):
        others.append(("latent MoE", latent))
    if per_layer := optional("hidden_size_per_layer_input"):
        others.append(("per-layer embedding", per_layer * (optional("num_hidden_layers") or 1)))
    if backbone := optional("backbone_hidden_size"):  # Gemma-4's drafter ends at its target's size
        others.append(("output projection", backbone))
    return HiddenSizes(
        hidden=read_count(found[1], f"{name}: {found[0]}"),
        others=tuple(others),
        markov=optional(*_MARKOV_KEYS),
        has_encoder=any(config.get(key) for key in _ENCODER_KEYS),
    )


def read_dtype(config: Mapping[str, Any], name: str = "the model's config") -> str | None:
    """The dtype that the config states, or None. Here the top level outranks a nested section."""
    stated = sorted(settings(config, "dtype", "torch_dtype"), key=lambda found: "." in found[0])
    for key, value in stated:
        if value == "auto":
            continue
        try:
            return dtype_name(value)
        except UsageError:
            raise UsageError(
                f"{name}: {key} must be bfloat16, float16 or float32, not {value!r:.60}"
            ) from None
    return None


def settings(config: Mapping[str, Any], *keys: str) -> Iterator[tuple[str, Any]]:
    """(dotted path, value) for each of `keys` that the language model sets, the best first."""
    for path in (section + key for section in _TEXT_SECTIONS for key in keys):
        value: Any = config
        for part in path.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is not None:
            yield path, value


def architectures(config: Mapping[str, Any]) -> set[str]:
    lists = (value for _, value in settings(config, "architectures") if isinstance(value, list))
    return {name for names in lists for name in names if isinstance(name, str)}


def read_count(value: object, name: str) -> int:
    """As in vLLM, 8k is 8000 and 8K is 8192."""
    return parse_count(value, name, maximum=MAX_COUNT, units=VLLM_COUNT_UNITS)

"""Which drafter runs, by which method and for how many tokens, where the flags leave it open."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fiar.capacity.units import parse_count
from fiar.errors import UsageError
from fiar.serving.config_files import ModelConfig
from fiar.serving.demands import METHODS_WITHOUT_ALL_REDUCE, STANDALONE
from fiar.serving.hidden_sizes import architectures, read_count, read_hidden_sizes, settings
from fiar.tools.plan.flags import Arguments, one_of
from fiar.tools.plan.server_command import ServerCommand

_IN_TARGET_FILE = ("mtp", "dspark", "dfly")
_METHODS = (
    *("eagle3", "eagle", "dspark", "dflash", "dfly", "mtp", STANDALONE),
    *sorted(METHODS_WITHOUT_ALL_REDUCE),
)
_TOKENS = "num_speculative_tokens"
_KEYS_OF_FLAGS = {"spec_model": "model", "spec_method": "method", "spec_tokens": _TOKENS}
_MTP_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules", "mtp")


@dataclass(frozen=True)
class Speculation:
    method: str | None = None
    tokens: int = 0
    drafter: ModelConfig | None = None  # the target's own config, for a drafter in its file
    notes: tuple[str, ...] = ()  # what was assumed


def speculative_config(arguments: Arguments) -> dict[str, Any]:
    """With the flags that stand for its keys."""
    config = dict(arguments.flags.speculative_config or {})
    for flag, key in _KEYS_OF_FLAGS.items():
        if (value := getattr(arguments.flags, flag)) is not None:
            if config.get(key) not in (None, value) and flag not in arguments.overridden:
                raise UsageError(f"--speculative-config and --{flag.replace('_', '-')} disagree")
            config[key] = value
    if not all(
        isinstance(config.get(key), str | None) for key in ("model", "revision", "subfolder")
    ):
        raise UsageError("--speculative-config: model, revision and subfolder must be strings")
    if config and not any(map(config.get, ("model", "method", "subfolder", _TOKENS))):
        raise UsageError(f"--speculative-config has none of model, method and {_TOKENS}")
    return config


def load_speculation(
    command: ServerCommand, target: ModelConfig, revision: str | None, config: dict[str, Any]
) -> Speculation:
    own = "mtp" if any(value for _, value in settings(target.values, *_MTP_KEYS)) else None
    own = "dspark" if read_hidden_sizes(target.values, target.file).markov else own
    if not config:
        left_out = f"The model's {own} drafter is left out: give --num-speculative-tokens."
        return Speculation(notes=(left_out,) if own else ())

    model, drafter, notes = config.get("model"), None, []
    method = _method(config.get("method") or (model in ("ngram", "[ngram]") and "ngram"))
    if model and method not in METHODS_WITHOUT_ALL_REDUCE:
        drafter = command.load_config(model, config.get("revision"))
    elif subfolder := config.get("subfolder"):
        drafter = command.load_config(target.model, revision, subfolder)
    elif method and method not in (*_IN_TARGET_FILE, *METHODS_WITHOUT_ALL_REDUCE):
        with suppress(UsageError):  # vLLM looks in a folder of the method's name
            drafter = command.load_config(target.model, revision, method)

    if method is None or (drafter and method == STANDALONE):  # vLLM detects in both cases
        given, method = method, _detect_method(drafter) if drafter else own or "ngram"
        if method != given:
            notes.append(f"Assumed the speculative method {method}, from the config or name.")
    if method in METHODS_WITHOUT_ALL_REDUCE:
        drafter = None
    elif not drafter and method in _IN_TARGET_FILE:
        drafter = target
    elif not drafter:
        raise UsageError(f"the speculative method {method} needs a drafter", remedy="Give --draft")
    if (tokens := config.get(_TOKENS)) is None:
        tokens = _stated_tokens(drafter, method) if drafter else 1
        notes.append(f"Assumed --num-speculative-tokens {tokens}.")
    return Speculation(method, parse_count(tokens, _TOKENS, maximum=1024), drafter, tuple(notes))


def _method(given: object) -> str | None:
    name = str(given).strip("[]").lower().replace("-", "_").replace("eagle_3", "eagle3")
    name = "mtp" if name.endswith("_mtp") else name
    return one_of(*_METHODS)(name, "the speculative method") if given else None


def _detect_method(drafter: ModelConfig) -> str:
    kinds = [str(drafter.values.get(key, "")) for key in ("speculators_model_type", "model_type")]
    declared = " ".join([*kinds, *architectures(drafter.values)]).lower()
    declared = re.sub(r"gemma4_?(unified_?)?assistant", "mtp", declared)
    named = (
        word for word in ("eagle3", "eagle-", "dflash", "dspark") if word in drafter.model.lower()
    )
    found = [*(method for method in _METHODS if method in declared), *named]
    if found:
        return found[0].rstrip("-")
    return "dspark" if read_hidden_sizes(drafter.values, drafter.file).markov else STANDALONE


def _stated_tokens(drafter: ModelConfig, method: str) -> object:
    match drafter.values:
        case {"speculators_config": {"proposal_methods": [{"speculative_tokens": tokens}, *_]}}:
            return tokens
        case {"dfly_block_size": block} if method == "dfly":
            return read_count(block, "dfly_block_size") - 1  # one row is the anchor
    keys = "n_predict", "num_nextn_predict_layers"
    if method == "dspark":
        keys = "block_size", "dspark_block_size"
    return next((value for _, value in settings(drafter.values, *keys) if value), 1)

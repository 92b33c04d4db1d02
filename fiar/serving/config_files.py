"""Finds a model's config in a folder, a file or on the Hugging Face Hub, and parses it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from fiar.capacity.units import MIB
from fiar.errors import UsageError
from fiar.files import read_file

MAX_CONFIG_BYTES = 16 * MIB
MAX_DEPTH = 64
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class ModelConfig:
    model: str  # as the user gave it
    file: str  # what errors name
    values: dict[str, Any]


def load_config(
    model: str, revision: str | None = None, hub_cache: str | None = None, subfolder: str = ""
) -> ModelConfig:
    """Only a name that is no local path goes to the Hub, and only its config is fetched."""
    path = os.path.expanduser(model)
    names = [os.path.join(subfolder, name) for name in ("config.json", "params.json")]
    if os.path.isdir(path):
        files = (os.path.join(path, name) for name in names)
        path = file = next(filter(os.path.lexists, files), "")
        if not file:
            raise UsageError(f"the folder {model} has neither {' nor '.join(names)}")
    elif os.path.lexists(path) and not subfolder:
        file = model
    elif _HUB_NAME.fullmatch(model) and not model.lower().endswith(".json"):
        path = _find_on_hub(model, names, revision, hub_cache)
        file = os.path.join(model, subfolder, os.path.basename(path))
    else:
        raise UsageError(f"{model!r:.300} is no file or folder")
    data = read_file(path, file, MAX_CONFIG_BYTES)
    # Only numbers and ASCII names are read, so a stray byte in some other string does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    name = os.path.join(model, subfolder) if subfolder else model
    return ModelConfig(name, file, parse_object(text, file))


def parse_object(text: str, name: str) -> dict[str, Any]:
    """A JSON object, or a UsageError that starts with `name`."""
    if text.startswith("version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer: fetch the file with `git lfs pull`")
    try:
        document = json.loads(text)
        _require_shallow(document, MAX_DEPTH)
    except RecursionError:
        raise UsageError(f"{name} is nested more than {MAX_DEPTH} levels deep") from None
    except ValueError as error:
        raise UsageError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise UsageError(f"{name} must hold a JSON object, not {json.dumps(document):.40}")
    return document


def merged(*objects: Mapping[str, Any]) -> dict[str, Any]:
    """One object from several, with underscores in its keys. The later value wins, but a list
    under `key+` extends that under `key`."""
    result: dict[str, Any] = {}
    for name, value in (item for mapping in objects for item in mapping.items()):
        key = name.replace("-", "_").removesuffix("+")
        earlier = result.get(key)
        if isinstance(value, dict) and isinstance(earlier, dict):
            result[key] = merged(earlier, value)
        elif name.endswith("+") and isinstance(value, list) and isinstance(earlier, list):
            result[key] = earlier + value
        else:
            result[key] = merged(value) if isinstance(value, dict) else value
    return result


def _require_shallow(value: object, levels: int) -> None:
    if isinstance(value, dict | list):
        if not levels:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            _require_shallow(child, levels - 1)


def _find_on_hub(model: str, names: Sequence[str], revision: str | None, cache: str | None) -> str:
    """The local path of the first of `names` that `model` has. `cache` comes before the user's."""
    import huggingface_hub as hub

    for folder, name in product((cache, None), names):
        with suppress(OSError, ValueError):  # the download names what is wrong
            if isinstance(path := hub.try_to_load_from_cache(model, name, folder, revision), str):
                return path
    for name in names:
        try:
            # It asks once. With no network, a download would retry for half a minute.
            size_bytes = hub.get_hf_file_metadata(
                hub.hf_hub_url(model, name, revision=revision)
            ).size
            if (size_bytes or 0) <= MAX_CONFIG_BYTES:
                return hub.hf_hub_download(model, name, revision=revision)
            reason = f"its {name} is over {MAX_CONFIG_BYTES} bytes"
        except hub.errors.EntryNotFoundError:
            continue
        except hub.errors.GatedRepoError:
            reason = "the Hugging Face model is gated: accept its terms and set HF_TOKEN"
        except hub.errors.RepositoryNotFoundError:
            reason = "the Hugging Face Hub has no such model (a private one needs HF_TOKEN)"
        except Exception as error:  # the Hub's HTTP client and its errors change between releases
            detail = " ".join(str(error).split())
            reason = f"the Hugging Face Hub is out of reach or refused ({detail:.160})"
        pinned = f" --revision {revision}" if revision else ""
        raise UsageError(
            f"{model} is no file or folder, and {reason}; its cache has no copy",
            remedy=f"Fetch {name} with `hf download {model} {name}{pinned}`, or give a copy's path",
        )
    raise UsageError(f"the Hugging Face model {model} has neither {' nor '.join(names)}")

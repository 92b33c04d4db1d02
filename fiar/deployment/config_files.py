"""Finds a model's config in a folder, a file or on the Hugging Face Hub, and parses it."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fiar.capacity.units import MIB
from fiar.deployment.hub import find_on_hub
from fiar.errors import UsageError
from fiar.files import read_file

MAX_CONFIG_BYTES = 16 * MIB
MAX_DEPTH = 64
_FILE_NAMES = ("config.json", "params.json")
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


@dataclass(frozen=True)
class ModelConfig:
    model: str  # as the user gave it
    file: str  # what errors name
    values: dict[str, Any]


def load_config(
    model: str,
    revision: str | None = None,
    hub_cache: str | None = None,
    subfolder: str = "",
) -> ModelConfig:
    """Only a name that is no local path goes to the Hub, and only its config is fetched."""
    path = os.path.expanduser(model)
    names = [os.path.join(subfolder, name) for name in _FILE_NAMES]
    if os.path.isdir(path):
        files = (os.path.join(path, name) for name in names)
        path = file = next(filter(os.path.lexists, files), "")
        if not file:
            raise UsageError(f"the folder {model} has neither {' nor '.join(names)}")
    elif os.path.lexists(path) and not subfolder:
        file = model
    elif _HUB_NAME.fullmatch(model) and not model.lower().endswith(".json"):
        path = find_on_hub(model, names, revision, hub_cache, MAX_CONFIG_BYTES)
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
    too_deep = UsageError(f"{name} is nested more than {MAX_DEPTH} levels deep")
    if not text.strip():
        raise UsageError(f"{name} is empty")
    if text.startswith("version https://git-lfs"):
        raise UsageError(f"{name} is a Git LFS pointer: fetch the file with `git lfs pull`")
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        reason = error.msg.removesuffix(" at")
        raise UsageError(f"{name} is not valid JSON: {reason} at {place}") from None
    except ValueError:
        raise UsageError(f"{name} holds a number of thousands of digits") from None
    level = [document]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [
            child
            for each in children
            if not isinstance(each, str | int | float | None)
            for child in each
            if isinstance(child, dict | list)
        ]
    if level:
        raise too_deep
    if not isinstance(document, dict):
        raise UsageError(f"{name} must hold a JSON object, not {json.dumps(document):.40}")
    return document


def merged(*objects: Mapping[str, Any]) -> dict[str, Any]:
    """One object from several, with underscores in its keys. The later value wins."""
    result: dict[str, Any] = {}
    for name, value in (item for each in objects for item in each.items()):
        key = name.replace("-", "_")
        if isinstance(value, dict):
            earlier = result.get(key)
            result[key] = merged(earlier if isinstance(earlier, dict) else {}, value)
        else:
            result[key] = value
    return result

"""A server's `--config` file: a YAML mapping from flags to their values."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from fiar.capacity.units import KIB
from fiar.deployment.config_files import MAX_DEPTH
from fiar.errors import UsageError
from fiar.files import read_file

MAX_YAML_BYTES = 64 * KIB
_MAX_ALIASES = 8  # each can double what the file expands to


def read_yaml_flags(path: str) -> list[str]:
    """The file as words of a command line."""
    data = read_file(path, path, MAX_YAML_BYTES)
    try:
        require_modest(data)
        document = yaml.safe_load(data)
        if isinstance(document, dict):
            return [word for key, value in document.items() for word in _words(key, value)]
    except (yaml.YAMLError, ValueError, TypeError) as error:
        reason = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise UsageError(f"cannot read {path} as YAML: {reason:.300}") from None
    raise UsageError(f"{path} must hold lines such as `tensor-parallel-size: 8`")


def require_modest(data: bytes | str) -> None:
    aliases = depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if aliases > _MAX_ALIASES or depth > MAX_DEPTH:
            raise ValueError(f"it has over {_MAX_ALIASES} aliases or {MAX_DEPTH} nested levels")


def _words(key: object, value: Any) -> Iterator[str]:
    flag = f"--{str(key).removeprefix('--')}"
    if isinstance(value, list):
        yield from (flag, *map(str, value)) if value else ()
    elif isinstance(value, dict):
        yield f"{flag}={json.dumps(value, default=str)}"
    elif value is not None:
        yield f"{flag}={value}"

"""The containers of a Compose file, a Kubernetes manifest or an srt-slurm recipe."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import yaml

from fiar.errors import UsageError
from fiar.serving.config_files import MAX_DEPTH
from fiar.tools.plan.server_command import ServerCommand
from fiar.tools.plan.unknowns import unknown

# The start of a YAML or JSON document, or of a template for one.
MANIFEST = re.compile(r"(\s*+#.*+)*+\s*+(---|- |[\w\"'./-]+:(\s|$)|\{\s*[\"{]|\[\s*\{)")
MAX_EXPANDED_CHARACTERS = 1 << 20
_COMMAND_KEYS = ("entrypoint", "command", "args")
_KUBERNETES_KEYS = {"name", "args", "env", "envFrom", "volumeMounts"}  # which Compose lacks


def load_yaml(data: bytes | str, name: str) -> list[Any]:
    """Every document. Aliases are counted first, since each can double what a file expands to."""
    total, starts, sizes = 0, [], dict[str | None, int]()
    try:
        for event in yaml.parse(data, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent | yaml.ScalarEvent):
                starts.append((event.anchor, total))
                total += 1 + len(getattr(event, "value", ""))
            if isinstance(event, yaml.CollectionEndEvent | yaml.ScalarEvent):
                anchor, start = starts.pop()
                sizes[anchor] = total - start
            if isinstance(event, yaml.AliasEvent):
                if event.anchor not in sizes:
                    raise ValueError(f"the alias {event.anchor} is circular or has no anchor")
                total += sizes[event.anchor]
            if total > MAX_EXPANDED_CHARACTERS or len(starts) > MAX_DEPTH:
                raise ValueError(f"its aliases expand past 1 MiB, or it is nested {MAX_DEPTH} deep")
        return list(yaml.safe_load_all(data))
    except (yaml.YAMLError, ValueError) as error:
        reason = " ".join(re.sub(r'in "<\w+ string>", ', "at ", str(error)).split())
        raise UsageError(f"cannot read {name} as YAML: {reason:.300}") from None


def as_flags(settings: Mapping[Any, Any]) -> list[str]:
    """A mapping from flags to their values, as words of a command line."""
    words: list[str] = []
    for key, value in settings.items():
        flag = f"--{str(key).removeprefix('--')}"
        if isinstance(value, list):
            words += [flag, *map(_text, value)] if value else []
        elif value is not None:
            words.append(f"{flag}={_text(value)}")
    return words


def read_containers(text: str, interpolate: Callable[[str], str]) -> list[ServerCommand]:
    """`interpolate` fills in the host's variables, as Compose does."""
    if re.search(r"\{\{-?\s*(\.Values|\.Release|include |if |range |with )", text):
        raise UsageError("this is a Helm template", remedy="Give the output of `helm template`")
    is_json = text.lstrip().startswith(("{", "["))  # which may be indented with tabs
    documents = load_yaml(text.expandtabs() if is_json else text, "the manifest")
    maps = {
        _mapping(node.get("metadata")).get("name"): _mapping(node.get("data"))
        for node, _ in _walk(documents, {"envs": []})
        if node.get("kind") == "ConfigMap"
    }
    containers: list[ServerCommand] = []
    for node, around in _walk(documents, {"envs": []}):
        try:
            name = str(node.get("name") or around.get("key", ""))
            if "model" in node and node.keys() & {"backend", "roles"}:
                containers += _recipe(node)
            elif isinstance(node.get("run"), str):  # SkyPilot's
                variables = _variables(node.get("envs"))
                containers.append(ServerCommand(["sh", "-c", node["run"]], variables, name=name))
            elif any(isinstance(node.get(key), list | str) for key in _COMMAND_KEYS):
                is_pod = node.keys() & _KUBERNETES_KEYS
                found = _pod(node, around, maps) if is_pod else _service(node, interpolate)
                containers.append(replace(found, name=name))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UsageError(f"the manifest has a malformed container: {error}") from None
    return containers


def _walk(node: Any, around: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each mapping, with what those around it give to a container."""
    if isinstance(node, list):
        for item in node:
            yield from _walk(item, around)
    elif isinstance(node, dict):
        yield node, around
        around = around | {key: node[key] for key in ("volumes", "size") if key in node}
        if isinstance(node.get("envs"), list):  # Dynamo's
            around["envs"] = around["envs"] + node["envs"]
        for key, value in node.items():
            # A probe's command is under exec, and Compose's fragments for reuse under x-.
            if key not in ("exec", "annotations", "healthcheck") and not str(key).startswith("x-"):
                is_part = key in ("extraPodSpec", "mainContainer")
                yield from _walk(value, around if is_part else around | {"key": key})


def _service(service: dict[str, Any], interpolate: Callable[[str], str]) -> ServerCommand:
    def words(value: Any) -> list[str]:
        if isinstance(value, str):
            return shlex.split(interpolate(value).replace("\\\n", " "))
        return [interpolate(_text(word)) for word in value or ()]

    entry_point, variables = (
        words(service.get("entrypoint")),
        _variables(service.get("environment")),
    )
    return ServerCommand(
        ["exec"] * bool(entry_point) + entry_point + words(service.get("command")),
        {name: interpolate(value) for name, value in variables.items()},
        image=interpolate(str(service.get("image", ""))),
        mounts=words(
            f"{mount.get('source')}:{mount.get('target')}" if isinstance(mount, dict) else mount
            for mount in service.get("volumes") or ()
        ),
        notes=[
            f"What {key} gives is left out." for key in service.keys() & {"env_file", "extends"}
        ],
    )


def _pod(spec: dict[str, Any], around: dict[str, Any], maps: dict[Any, Any]) -> ServerCommand:
    variables, missing = dict[str, str](), []
    if "size" in around:  # of a LeaderWorkerSet, whose leader is planned
        variables |= {"LWS_GROUP_SIZE": _text(around["size"]), "LWS_WORKER_INDEX": "0"}

    def fill(found: re.Match[str]) -> str:
        return variables.get(found[1], unknown(found[0])) if found[1] else "$"

    def filled(value: Any) -> list[str]:
        words = value if isinstance(value, list) else [value]
        return [re.sub(r"\$\$|\$\(([A-Za-z_]\w*)\)", fill, _text(word)) for word in words]

    for origin in spec.get("envFrom") or ():
        name = (origin.get("configMapRef") or origin["secretRef"])["name"]
        variables |= _variables(maps.get(name))
        missing += [] if name in maps else [f"those of {name}"]
    for entry in *around["envs"], *(spec.get("env") or ()):
        name, origin = entry["name"], entry.get("valueFrom")
        reference = _mapping(origin).get("configMapKeyRef", {})
        value = maps.get(reference.get("name"), {}).get(reference.get("key"), entry.get("value"))
        if value is None and origin is not None:
            missing.append(name)
            value = "" if name.startswith(("FIAR_", "VLLM_")) else unknown(f"${name}")
        variables[name] = filled(value)[0]

    volumes = {volume["name"]: volume for volume in around.get("volumes") or ()}
    for mount in spec.get("volumeMounts") or ():
        volume = volumes.get(mount["name"], {}).get("configMap", {})
        paths = {item["key"]: item["path"] for item in volume.get("items") or ()}
        for key, text in maps.get(volume.get("name"), {}).items():
            path = os.path.relpath(paths.get(key, key), mount.get("subPath", "."))
            variables[os.path.normpath(f"{mount['mountPath']}/{path}")] = _text(text)

    words = filled(spec.get("args") or [])
    if "modelCommand" in spec:  # llm-d's values, to which its chart adds flags
        words = []
    elif spec.get("command"):
        words = ["exec", *filled(spec["command"]), *words]
    elif words and " " in words[0].strip():  # Dynamo gives it to a shell
        words = ["sh", "-c", " ".join(words)]
    notes = [f"The manifest lacks these values (valueFrom, envFrom): {', '.join(missing)}."]
    return ServerCommand(
        words, variables, image=str(spec.get("image")), notes=notes[: len(missing)]
    )


def _recipe(recipe: dict[str, Any]) -> Iterator[ServerCommand]:
    """The second schema has `roles`, and the first a section for each under `backend`."""
    backend, model = _mapping(recipe.get("backend")), _mapping(recipe["model"])
    engine = recipe.get("engine") or backend
    engine = engine if isinstance(engine, str) else engine.get("type", "sglang")
    roles = recipe.get("roles") or {
        name: {"args": flags, "env": backend.get(f"{name}_environment")}
        for name, flags in backend.get(f"{engine}_config", {}).items()
    }
    for name, role in roles.items():
        yield ServerCommand(
            [f"dynamo.{engine}", *as_flags({"model": model.get("path"), **role.get("args", {})})],
            _variables(recipe.get("environment")) | _variables(role.get("env")),
            name=name,
            image=str(model.get("container")),
            gpu=str(recipe.get("resources", {}).get("gpu_type")).lower(),
        )


def _variables(listed: Any) -> dict[str, str]:
    """From a mapping or a list of NAME=value. A name alone takes the host's value."""
    if not isinstance(listed, dict):
        parts = (entry.partition("=") for entry in listed or ())
        listed = {name: value if equals else None for name, equals, value in parts}
    return {str(n): f"${{{n}:-}}" if value is None else _text(value) for n, value in listed.items()}


def _mapping(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: Any) -> str:
    if isinstance(value, dict | bool):
        return json.dumps(value, default=str, skipkeys=True, ensure_ascii=False)
    return "" if value is None else str(value)

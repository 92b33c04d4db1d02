"""One server's command, with its environment and the files that it sees."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fiar.errors import UsageError
from fiar.files import read_file
from fiar.serving.config_files import ModelConfig, load_config
from fiar.tools.plan.shell_words import MAX_CHARACTERS, absolute
from fiar.tools.plan.unknowns import require_known, shown, unset_as_empty


@dataclass(frozen=True)
class ServerCommand:
    arguments: Sequence[str]
    variables: Mapping[str, str]  # its environment, and by their paths the files that it is given
    engine: str = ""  # empty for a container, whose arguments are still to be searched
    mounts: Sequence[str] = ()  # HOST:INSIDE
    name: str = ""  # of its container or role
    image: str = ""
    gpu: str = ""
    notes: Sequence[str] = ()

    def variable(self, name: str) -> str:
        """Empty if it is not set."""
        return require_known(name, unset_as_empty(self.variables.get(name, ""))).strip()

    def with_variables(self, variables: Mapping[str, str]) -> "ServerCommand":
        return replace(self, variables={**self.variables, **variables})

    def host_path(self, path: str) -> str:
        """Where the server's `path` is, seen from here. A Hub name stays as it is."""
        ends = ([end.rstrip("/") for end in mount.split(":")[1::-1]] for mount in self.mounts)
        for inside, outside in sorted((pair for pair in ends if len(pair) == 2), reverse=True):
            if f"{path}/".startswith(f"{inside}/"):
                path = outside + path.removeprefix(inside)
                break
        moved = absolute(self.variables.get("PWD", ""), path)
        is_moved = moved != absolute("", path) and os.path.lexists(moved)
        return os.path.relpath(moved) if is_moved else path

    def read(self, path: str) -> bytes:
        """A file that the launch file holds or writes, or else the one that is here."""
        for name in path, self.host_path(path):
            if (
                text := self.variables.get(absolute(self.variables.get("PWD", ""), name))
            ) is not None:
                return text.encode(errors="replace")
        return read_file(self.host_path(path), shown(path), MAX_CHARACTERS)

    def load_config(self, model: str, revision: str | None = None, folder: str = "") -> ModelConfig:
        """The server's Hugging Face cache is used, but not its HF_ENDPOINT, which gets a token."""
        home = self.variables.get("HF_HOME") or ("/root/.cache/huggingface" if self.mounts else "")
        cache = self.variables.get("HF_HUB_CACHE") or (home and f"{home}/hub")
        cache = cache and os.path.expanduser(self.host_path(cache))
        path = require_known("the model", self.host_path(model))
        try:
            return load_config(path, revision, cache or None, folder)
        except UsageError as error:
            if error.remedy or not self.arguments or os.path.lexists(path):
                raise
            remedy = "Before --, give a copy of its config as MODEL or --draft"
            raise UsageError(error.args[0], remedy=remedy) from None

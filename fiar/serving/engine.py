"""What a plugin tells the shared code about its engine, and whether the installed release fits."""

import importlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from typing import NamedTuple

from fiar.errors import SetupError
from fiar.serving import source
from fiar.serving.patching import Change

HALVES_GROUP = "gathers and reduce-scatters"  # an optional group of each plugin
_REPORTED = "_FIAR_FIT_REPORTED"  # which a server's other processes inherit


class Fit(NamedTuple):
    engine: str
    version: str
    is_tested: bool
    problems: list[str]  # with required patches, so that the engine runs as it does without fiar
    lost: dict[str, str]  # the optional groups that are off, and why

    def __str__(self) -> str:
        release = f"{self.engine} {self.version}"
        if self.problems:
            return f"the plugin does not fit {release}: {'; '.join(self.problems)}"
        tested = "is tested with it" if self.is_tested else "has not been tested with it"
        lost = "".join(f". It goes without {name}: {why}" for name, why in self.lost.items())
        return f"the plugin fits {release}, and {tested}{lost}"


@dataclass(frozen=True)
class Engine:
    name: str
    package: str  # the plugin's
    tested: Sequence[str]  # releases, each with those that start so: '0.27' covers 0.27.1
    required: Sequence[Change]
    optional: Mapping[str, Sequence[Change]]  # groups, each installed whole or not at all
    installed: set[str] = field(default_factory=set)  # those of them that are, in this process

    @property
    def logger(self) -> logging.Logger:
        """Under the engine's, for its handlers and level."""
        return logging.getLogger(f"{self.name.lower()}.fiar")

    def fit(self) -> Fit:
        version = metadata.version(self.name)
        numbers = f"{version.partition('+')[0]}."
        is_tested = any(numbers.startswith(f"{release}.") for release in self.tested)
        problems = _problems(self.required)
        lost = {name: "; ".join(_problems(group)) for name, group in self.optional.items()}
        source.parse.cache_clear()
        lost = {name: why for name, why in lost.items() if why}
        return Fit(self.name, version, is_tested, problems, lost)

    def report(self, fit: Fit) -> None:
        """Logs one line for a server, unless all is well."""
        if os.environ.get(_REPORTED) == str(fit):
            return
        os.environ[_REPORTED] = str(fit)
        if fit.problems:
            self.logger.warning("fiar: %s keeps its own all-reduce: %s", self.name, fit)
        elif fit.lost or not fit.is_tested:
            self.logger.warning("fiar: %s", fit)

    def install(self, changes: Iterable[Change]) -> None:
        """All of them, or SetupError and none."""
        try:
            installers = [change.load(self.package) for change in changes]
        except ImportError as error:  # a name that the plugin takes from the engine has moved
            raise self.mismatch(str(error)) from error
        for install in installers:
            install()

    def install_optional(self, fit: Fit) -> None:
        for name in self.optional:
            try:
                if name not in fit.lost:
                    self.install(self.optional[name])
                    self.installed.add(name)
            except SetupError as error:
                self.logger.warning("fiar: going without %s: %s", name, error)

    def mismatch(self, problem: str) -> SetupError:
        return SetupError(str(Fit(self.name, metadata.version(self.name), False, [problem], {})))


def check_engines() -> list[Fit]:
    """One for each engine that is installed. It reads their source, and needs no GPU."""
    return [
        importlib.import_module(f"fiar.{name}.patches").ENGINE.fit()
        for name in ("vllm", "sglang")
        if any(metadata.distributions(name=name))
    ]


def _problems(changes: Iterable[Change]) -> list[str]:
    return list(dict.fromkeys(problem for change in changes for problem in change.problems()))

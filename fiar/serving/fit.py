"""Whether the installed engines fit their plugins."""

import importlib
from importlib import metadata

from fiar.serving.engine import Fit


def check_engines() -> list[Fit]:
    """One for each engine that is installed. It reads their source, and needs no GPU."""
    return [
        importlib.import_module(f"fiar.{name}.patches").ENGINE.fit()
        for name in ("vllm", "sglang")
        if any(metadata.distributions(name=name))
    ]

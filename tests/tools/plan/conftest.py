import json
import os
from types import SimpleNamespace

import pytest

from tests.vllm.conftest import host  # noqa: F401 - a fixture

NEWEST_INSTALLED = SimpleNamespace(version=lambda _: "0.36.0", PackageNotFoundError=LookupError)


@pytest.fixture(autouse=True)
def no_settings_from_the_shell(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("FIAR_", "VLLM_ALLREDUCE", "VLLM_BATCH", "NCCL_P2P", "PYTORCH_")):
            monkeypatch.delenv(name)
    monkeypatch.setattr("fiar.tools.commands.plan.metadata", NEWEST_INSTALLED)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def model(tmp_path_factory, monkeypatch):
    """Writes a model folder, and returns its path relative to a fresh working directory."""
    root = tmp_path_factory.mktemp("models")
    monkeypatch.chdir(root)

    def write(config, name="target", file="config.json"):
        (root / name).mkdir(exist_ok=True)
        data = config if isinstance(config, bytes) else json.dumps(config, indent=2).encode()
        (root / name / file).write_bytes(data)
        return name

    return write

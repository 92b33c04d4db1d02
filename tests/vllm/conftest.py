import pytest

from tests.vllm.device import RELEASE
from tests.vllm.device.host import Host


def pytest_configure(config):
    config.addinivalue_line("markers", "since(release): for code that older vLLM does not have")


def pytest_collection_modifyitems(config, items):
    marked = ((item, item.get_closest_marker("since")) for item in items)
    if others := [item for item, marker in marked if marker and marker.args[0] > RELEASE]:
        config.hook.pytest_deselected(items=others)
        items[:] = [item for item in items if item not in others]


@pytest.fixture(scope="package")
def host(tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("vllm"))
    yield host
    host.close()

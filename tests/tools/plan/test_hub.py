"""Model names, against a cache folder and a Hub on the loopback interface."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

COMMIT = "0" * 40


class Hub(BaseHTTPRequestHandler):
    """acme/small has only a params.json, acme/huge a config too large, and acme/gated terms."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        found = self.path == "/acme/small/resolve/main/params.json"
        huge, name = self.path.startswith("/acme/huge/"), self.path.split("/")[2]
        self.body = b'{"dim": 1536}' if found else b""
        self.send_response(200 if found or huge else 404)
        codes = {"small": "EntryNotFound", "gated": "GatedRepo"}
        if not (found or huge):
            self.send_header("X-Error-Code", codes.get(name, "RepoNotFound"))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", '"1234"')
        self.send_header("Content-Length", str(1 << 30 if huge else len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths, endpoint = [], f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name in "HF_HOME", "HF_HUB_CACHE":
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def put_in_cache(cache, hidden, ref="main"):
    folder = cache / "models--acme--cached"
    for path, text in {
        f"refs/{ref}": COMMIT,
        f"snapshots/{COMMIT}/config.json": json.dumps({"hidden_size": hidden}),
    }.items():
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_text(text)


def planned_hidden(cli, command):
    return cli.json("plan", "--", command)["demands"][0]["hidden"]


def test_a_name_fetches_the_config_alone_and_once(cli, hub):
    assert planned_hidden(cli, "vllm serve acme/small -tp 2") == 1536
    assert {path.rpartition("/")[2] for path in hub.paths} == {"config.json", "params.json"}
    hub.paths.clear()
    assert (planned_hidden(cli, "vllm serve acme/small -tp 2"), hub.paths) == (1536, [])


def test_the_servers_own_cache_is_read_and_the_hub_is_not_asked(cli, hub, tmp_path):
    put_in_cache(tmp_path / "home" / "hub", 2048, "v2")
    for start in (
        f"HF_HOME={tmp_path}/home vllm serve",
        f"docker run -v {tmp_path}/home:/root/.cache/huggingface vllm/vllm-openai",
    ):
        assert planned_hidden(cli, f"{start} acme/cached -tp 2 --revision v2") == 2048
    assert hub.paths == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [("typo", "has no such model"), ("gated", "is gated"), ("huge", "config.json is over")],
)
def test_the_hubs_refusals_are_named(cli, hub, name, cause):
    assert cause in cli.refusal("plan", f"acme/{name}", "--tp", 2)


@pytest.mark.parametrize("is_offline", [True, False])
def test_with_no_hub_and_no_copy_the_error_names_the_file(cli, hub, monkeypatch, is_offline):
    hub.shutdown()
    hub.server_close()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    message = cli.refusal("plan", "acme/other", "--tp", 2)
    assert "`hf download acme/other config.json`" in message
    assert "Retrying" not in message

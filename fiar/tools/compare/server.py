"""The user's server, seen from outside: its command, its log and its HTTP API."""

import json
import os
import re
import socket
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

from fiar.errors import UsageError
from fiar.tools.compare.processes import POLL_S, ProcessTree

_SWITCHES = ("FIAR_VLLM", "FIAR_SGLANG")
_ANNOUNCED_URL = re.compile(
    r"(?:Starting vLLM .{0,20}server.{0,9}|Uvicorn running) on (http\S+:\d+)"
)
_KV_CACHE_TOKENS = re.compile(r"(?:KV cache size: |max_total_num_tokens=)(\d[\d,]*)")
_FIAR_STARTED = re.compile(r"fiar: backend \w+")
_FIAR_DISABLED = re.compile(r"fiar: \w+ (keeps its own all-reduce.{0,400})")
_NOT_FIARS_KERNELS = ("vllm", "sglang", "collective")
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def flag_value(command: Sequence[str], flag: str) -> str | None:
    """The last value of `flag`, which may stand inside a quoted script."""
    values = re.findall(rf"""(?<!\S){flag}[ =]['"]?([^\s'";]+)""", " ".join(command))
    return values[-1] if values else None


class Server:
    """One that is ready for requests."""

    def __init__(self, processes: ProcessTree, command: Sequence[str], url: str) -> None:
        self.processes, self.command, self.url = processes, command, url
        self.api_key = (
            flag_value(command, "--api-key")
            or os.environ.get("VLLM_API_KEY")
            or os.environ.get("OPENAI_API_KEY", "")
        )
        with self._asking("/v1/models"):
            model = json.loads(self._request("/v1/models"))["data"][0]
            self.engine, self.model_name = model["owned_by"], model["id"]
            self.model_path = model.get("root") or self.model_name
        if self.engine not in ("vllm", "sglang"):
            raise UsageError(f"the server says that it is {self.engine!r:.60}, not vLLM or SGLang")

    def kv_cache_tokens(self) -> int | None:
        counts = _KV_CACHE_TOKENS.findall(self.processes.output())
        return int(counts[-1].replace(",", "")) if counts else None

    def runs_fiar(self) -> bool:
        return bool(_FIAR_STARTED.search(self.processes.output()) or self.fiar_share() is not None)

    def fiar_share(self) -> float | None:
        """The share of the group's collectives, of every kind, that fiar's kernels took."""
        taken = total = 0.0
        with self._asking("/metrics"), suppress(HTTPError):  # metrics may be off
            for family in text_string_to_metric_families(self._request("/metrics")):
                for sample in family.samples:
                    if sample.name == "fiar_calls_total":
                        total += sample.value
                        taken += sample.value * (sample.labels["backend"] not in _NOT_FIARS_KERNELS)
        return taken / total if total else None

    def greedy_output(self, prompt: str, tokens: int) -> list[tuple[str, dict[str, float]]] | None:
        """Each token, with the logprobs of the likeliest at its place. None if that is refused."""
        body = {"model": self.model_name, "prompt": prompt, "max_tokens": tokens}
        body |= {"temperature": 0, "logprobs": 5}
        with self._asking("/v1/completions"), suppress(HTTPError):
            logprobs = json.loads(self._request("/v1/completions", body))["choices"][0]["logprobs"]
            return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))
        return None

    def _request(self, path: str, body: dict[str, Any] | None = None) -> str:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.api_key}"}
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, headers)
        with _HTTP.open(request, timeout=600) as reply:  # a first request may compile kernels
            return reply.read().decode()

    @contextmanager
    def _asking(self, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
            raise self.processes.failure(f"did not answer {path} as expected: {error!r}") from None


@contextmanager
def serving(
    name: str, command: Sequence[str], with_fiar: bool, url: str | None, timeout_s: float, log: Path
) -> Iterator[Server]:
    """Starts `command`, waits until it is ready, and ends it afterwards.

    Without a `url`, the server is where its log says, or else at the command's --port.
    """
    port = flag_value(command, "--port") or ""
    fallback_url = f"http://127.0.0.1:{port}" if re.fullmatch(r"\d{1,5}", port) else None
    taken_ports = {c.laddr[1] for c in psutil.net_connections("tcp") if c.status == "LISTEN"}

    def require_own(found: str | None) -> None:
        """Another server at that address would be measured in this one's place."""
        if found and (_accepts(url) if url else int(found.rpartition(":")[2]) in taken_ports):
            raise UsageError(f"{found} is already in use", remedy="Stop it, or use another port")

    require_own(url or fallback_url)
    deadline_s = time.monotonic() + timeout_s
    with ProcessTree(name, command, dict.fromkeys(_SWITCHES, f"{with_fiar:d}"), log) as processes:
        while True:
            processes.members()  # so that workers in other sessions are known if it dies
            processes.require_running()
            found = url or _announced_url(processes.output()) or fallback_url
            require_own(None if url else found)
            if found and _is_healthy(found):
                break
            if time.monotonic() > deadline_s:
                where = f"at {found}" if found else "and logged no address (--url gives one)"
                raise processes.failure(f"was not ready after {timeout_s:g} s {where}")
            time.sleep(POLL_S)
        if disabled := _FIAR_DISABLED.search(processes.output()):
            raise processes.failure(disabled[1].rstrip("."))
        yield Server(processes, command, found)


def _announced_url(log: str) -> str | None:
    found = _ANNOUNCED_URL.search(log)
    return found[1].replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]") if found else None


def _accepts(url: str) -> bool:
    parts = urlsplit(url)
    with suppress(OSError):
        address = parts.hostname, parts.port or socket.getservbyname(parts.scheme)
        socket.create_connection(address, timeout=5).close()
        return True
    return False


def _is_healthy(url: str) -> bool:
    with suppress(OSError, HTTPException):
        _HTTP.open(f"{url}/health", timeout=5).close()
        return True
    return False

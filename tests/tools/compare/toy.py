"""A small server with vLLM's API, and a client with `vllm bench serve`'s. They start at once.

The server takes its script as JSON, for stock and for fiar. The client reports the rates in it.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

METRICS = """\
# TYPE fiar_calls_total counter
fiar_calls_total{backend="cuda",pattern="norm"} 90.0
fiar_calls_total{backend="collective",pattern="sum"} 4.0
fiar_calls_total{backend="vllm",pattern="sum"} 6.0
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        script = self.server.script
        if self.path == "/health":
            self.reply("", 503 if script.get("never_ready") else 200)
        elif self.path == "/metrics":
            self.reply(METRICS if script["fiar"] else "")
        elif self.path == "/v1/models":
            is_allowed = self.headers["Authorization"].split()[1:] == script.get("keys", [])
            model = {"id": "toy", "root": "/toy", "owned_by": script.get("engine", "vllm")}
            self.reply(json.dumps({"data": [model]}), 200 if is_allowed else 401)
        else:
            rate = script["rates"].pop(0)
            if rate == "die":
                print("CUDA error: an illegal memory access was encountered", flush=True)
                os._exit(3)
            if rate == "hang":
                Path(script["pids"]).with_name("hanging").touch()
                time.sleep(600)
            self.reply(json.dumps(rate))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        last = self.server.script.get("last_token", {"b": -0.1, "c": -3.0})
        logprobs = {"tokens": ["a", max(last, key=last.get)], "top_logprobs": [{"a": 0.0}, last]}
        self.reply(json.dumps({"choices": [{"logprobs": logprobs}]}))

    def reply(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


def serve(options):
    is_on = os.environ["FIAR_VLLM"] == "1"
    script = {"fiar": is_on} | json.loads(options.scripts)[is_on]
    # A worker in a session of its own, as Ray starts them.
    worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open(script["pids"], "a") as file:
        print(os.getpid(), worker.pid, file=file)
    if script.get("ignores_sigterm"):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if script.get("dies_at_start"):
        worker.kill()
        sys.exit("ValueError: no such model")
    server = HTTPServer(("127.0.0.1", options.port), Handler)
    server.script = script
    print(script.get("says", ""))
    print(f"GPU KV cache size: {1000 + is_on:,} tokens")
    print(f"Starting vLLM server on http://0.0.0.0:{script.get('announces', server.server_port)}")
    server.serve_forever()


def bench(options):
    rate = json.load(build_opener(ProxyHandler({})).open(f"{options.base_url}/rate"))
    result = {
        "completed": options.num_prompts - (rate < 0),
        "output_throughput": rate,
        "median_tpot_ms": 1000 * options.max_concurrency / rate,
        "spec_decode_acceptance_length": 2.5,
        "arguments": sys.argv,
    }
    Path(options.result_filename).write_text(json.dumps(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in "--scripts", "--base-url", "--result-filename":
        parser.add_argument(flag)
    for flag in "--port", "--num-prompts", "--max-concurrency":
        parser.add_argument(flag, type=int, default=0)
    {"serve": serve, "bench": bench}[sys.argv[1]](parser.parse_known_args()[0])

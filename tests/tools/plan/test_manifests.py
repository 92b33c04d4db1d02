"""Compose files, Kubernetes manifests and recipes, with one server or several."""

import json

import pytest
import yaml

SERVE = ["vllm", "serve", "m"]
ROLES = {
    "containers": [
        {"name": "router", "image": "example/router", "args": ["--port", "80"]},
        {"name": "prefill", "command": [*SERVE, "-dp", "4"]},
        {"name": "decode", "command": [*SERVE, "-tp", "4"]},
    ]
}
AT_TP_4 = {
    "a wrapper's arguments": """
services:
  llm:
    entrypoint: [sh, -c, 'exec vllm serve "$$@"', sh]
    command: [m, -tp, "${SIZE:-4}"]""",
    "a merged fragment": """
x-base: &base {image: vllm/vllm-openai, command: m -tp 4}
services:
  llm: {<<: *base}""",
    "a mounted ConfigMap": """
kind: Pod
spec:
  volumes: [{name: v, configMap: {name: flags}}]
  containers:
  - command: [python, -m, dynamo.sglang, --config, /etc/llm/a.yaml]
    volumeMounts: [{name: v, mountPath: /etc/llm}]
---
{kind: ConfigMap, metadata: {name: flags}, data: {a.yaml: "model-path: m\\ntp-size: 4"}}""",
    "a script in a ConfigMap": """
kind: ConfigMap
metadata: {name: c}
data: {start: "vllm serve m -tp $N", N: "4"}
---
volumes: [{name: v, configMap: {name: c, items: [{key: start, path: go.sh}]}}]
containers:
- command: [bash, /go.sh]
  envFrom: [configMapRef: {name: c}]
  volumeMounts: [{name: v, mountPath: /go.sh, subPath: go.sh}]""",
    "a ConfigMap's key": """
kind: ConfigMap
metadata: {name: c}
data: {size: "4"}
---
env: [{name: N, valueFrom: {configMapKeyRef: {name: c, key: size}}}]
command: [vllm, serve, m, -tp, $(N)]""",
    "a group's size": """
leaderWorkerTemplate:
  size: 2
  containers:
  - {command: [sh, -c], args: ["vllm serve m -tp $((LWS_GROUP_SIZE * 2)) -n $(LWS_GROUP_SIZE)"]}""",
    "Dynamo's graph": """
spec:
  envs: [{name: N, value: "4"}]
  services:
    Frontend: {extraPodSpec: {mainContainer: {args: [python3 -m dynamo.frontend]}}}
    Worker: {extraPodSpec: {mainContainer: {args: [python3 -m dynamo.vllm --model m -tp $N]}}}""",
    "a recipe's roles": "model: {path: m}\nengine: sglang\nroles: {agg: {args: {tp-size: 4}}}",
    "SkyPilot's task": "envs: {N: 4}\nrun: |\n  vllm serve m -tp $N",
    "a code block": "```yaml\r\nargs: [m, -tp, 4]\r\n```",
    "JSON with tabs": json.dumps(ROLES, indent="\t"),
}


@pytest.fixture(autouse=True)
def m(model):
    model({"hidden_size": 4096, "dtype": "bfloat16"}, "m")


@pytest.mark.parametrize("case", AT_TP_4)
def test_the_values_that_a_file_holds_are_used(cli, case):
    report = cli.json("plan", "--", AT_TP_4[case])
    assert (report["model"], report["tp"]) == ("m", 4)


def test_the_first_server_with_an_all_reduce_is_planned_and_the_others_are_named(cli):
    text = yaml.dump(ROLES)
    report = cli.json("plan", "--", text)
    assert report["tp"] == 4 and "1, prefill on vLLM at TP 1" in report["notes"][0]
    assert [cli.json("plan", "--server", n, "--", text)["tp"] for n in (1, 2)] == [1, 4]
    assert "the command starts 2" in cli.refusal("plan", "--server", 3, "--", text)


def test_a_recipe_gives_its_roles_flags_variables_and_gpu(cli):
    recipe = """
model: {path: m}
resources: {gpu_type: h100}
backend:
  type: vllm
  decode_environment: {FIAR_BACKEND: mnnvl}
  vllm_config:
    prefill: {tensor-parallel-size: 2, data-parallel-size: 4, enable-expert-parallel: true}
    decode: {tensor-parallel-size: 8, max-num-seqs: 16}"""
    report = cli.json("plan", "--", recipe)
    keys = "tp", "max_num_seqs", "backend", "gpu"
    assert [report[key] for key in keys] == [8, 16, "mnnvl", "h100"]


def test_many_aliases_lose_no_variable(cli):
    others = "".join(f"  s{n}: {{environment: *shared}}\n" for n in range(30))
    text = f"x-e: &shared {{FIAR_MAX_WORKSPACE: 64MiB}}\nservices:\n{others}"
    text += "  llm: {environment: *shared, command: vllm serve m -tp 8}"
    assert cli.json("plan", "--", text)["allocation_bytes"] == 64 << 20


def test_a_value_from_elsewhere_gets_a_note(cli):
    text = "env: [{name: FIAR_MAX_WORKSPACE, valueFrom: {secretKeyRef: {}}}]\nargs: [m, -tp, 4]"
    assert "(valueFrom, envFrom): FIAR_MAX_WORKSPACE" in cli.json("plan", "--", text)["notes"][0]


def test_the_image_gives_the_release(cli):
    report = cli.json("plan", "--", "docker run vllm/vllm-openai:v0.27.1 m -tp 4")
    assert report["vllm_version"] == "0.27"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("command: [python3, -m, dynamo.trtllm]\nargs: [--model-path, m]", "TensorRT-LLM"),
        ("trtllm-serve m --tp_size 4", "TensorRT-LLM"),
        ("docker run example/text-generation-inference:3 --model-id m", "Text Generation"),
        ("command: [python3, -m, other.server, --tp, 4]", "starts no server"),
        ("engine:\n  models: [{url: m, tensorParallelSize: 4}]", "`helm template`"),
        ("args: [m, -tp, {{ .Values.size }}]", "`helm template`"),
        ("command: [vllm, serve, m\nenv: a: b", "line 2"),
        ("env: [{name: N, valueFrom: {}}]\nargs: [m, -tp, $(N)]", "-tp depends on $N"),
        ("env: [N]\nargs: [m]", "malformed"),
    ],
)
def test_refusals(cli, text, cause):
    assert cause in cli.refusal("plan", "--", text)

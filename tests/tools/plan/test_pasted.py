"""`fiar plan -- COMMAND`: the ways that operators write one server down."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fiar.errors import UsageError
from fiar.tools.plan.flags import read_arguments
from fiar.tools.plan.launch import find_servers
from fiar.tools.plan.shell_words import MAX_CHARACTERS
from fiar.tools.plan.vllm import FLAGS as VLLM_FLAGS

CONFIG = {"hidden_size": 4096, "dtype": "bfloat16"}
FLAGS = "-tp 4 --max-num-seqs 48"
ON_ONE_LINE = [
    f"vllm serve ./m {FLAGS}",
    f"./m {FLAGS}",
    f"A=1 B='two words' env -u C nohup /opt/env/bin/vllm serve ./m {FLAGS} >log 2>&1 &",
    f"export A=1; ls && srun -c 8 -J 'my job' -n 8 uv run vllm serve ./m {FLAGS} | tee -a log",
    f"python3 -u -m vllm.entrypoints.openai.api_server {FLAGS} --model ./m &> log",
    f"python -m vllm.entrypoints.cli.main serve --model=./m {FLAGS}",
    f"docker run --rm -it --gpus all --name vllm -p 80:80 example/llm:1 --model ./m {FLAGS}",
    f"sudo podman run -d --ipc=host vllm/vllm-openai:latest ./m {FLAGS}",
    f"docker run --entrypoint vllm image serve ./m {FLAGS}",
    f"docker run --entrypoint /bin/bash image -lc 'pip install x && vllm serve ./m {FLAGS}'",
    f"""ssh node7 "bash -c 'vllm serve ./m {FLAGS}'" """,
    f"vllm serve --port 9000 --trust-remote-code ./m {FLAGS}",
    f"vllm serve --new-switch ./m --new-path /data/x {FLAGS}",
    f"vllm serve --tokenizer acme/words --enable-anything ./m {FLAGS}",
    f"vllm serve --cudagraph-metrics --seed -1 ./m {FLAGS} --served-model-name a b/c",
    "vllm serve ./m --tensor_parallel_size=4 --max_num_seqs=48 --max-model-len auto",
    "vllm serve ./m --tensor-par 4 --max-num-seq 48 --max-model-len 32k --gpu-memory-util .9",
    "vllm serve ./m -tp4 --max-num-seqs 9 --max-num-seqs 48 --max-model-len -1 -O 2",
    f"vllm serve ./m {FLAGS} --enforce-eager --no-enforce-eager -dp 2 -pp 2 -O3",
    f"""vllm serve ./m {FLAGS} --limit-mm-per-prompt.image 0 --kv-config '{{"a": "b; c"}}'""",
    f"vllm serve ./m {FLAGS} -O.custom_ops+=+rms_norm",
    f"srun --container-mounts=/a:/b,.:/srv vllm serve /srv/m {FLAGS}",
    f"apptainer exec --nv -B .:/srv server.sif vllm serve /srv/m {FLAGS}",
    f"apptainer instance run --bind .:/srv server.sif first --model /srv/m {FLAGS}",
    f"docker run --mount type=bind,target=/srv,src=. image /srv/m {FLAGS}",
    f"""vllm serve ./m {FLAGS} -cc "{{\\"custom_ops\\": [\\"+rms_norm\\"]}}" """,
]
AS_TEXT = [
    "vllm serve ./m \\\n  -tp 4 \\\r\n--max-num-seqs 48\\\n  --port 1 \\",
    "vllm serve ./m \\  \n  # the group\n\n  -tp 4 \\ # of four\n  --port 1\n  --max-num-seqs 48",
    "vllm serve ./m \\ -tp 4 \\ --max-num-seqs 48",
    "vllm serve ./m `# why` --port <PORT> \u2014tp\u00a04 --max-num-seqs \u201c48\u201d",
    f"```bash\n$ vllm serve ./m {FLAGS}  # don't use -tp 8\n```",
    f"echo vllm serve x -tp 2\npkill -f 'vllm serve'\nvllm serve ./m {FLAGS}\necho it's up",
    f"VLLM_ALLREDUCE_USE_FLASHINFER=0 ray start\ndocker run -it image bash\nvllm serve ./m {FLAGS}",
    f"export VLLM_BATCH_INVARIANT=1\ndocker run image ./m {FLAGS}",
    f"export VLLM_BATCH_INVARIANT=1\nunset VLLM_BATCH_INVARIANT\nvllm serve ./m {FLAGS}",
    'M=./m; N=${N:-4}\nMORE="--max-num-seqs 48"\nvllm serve "${M:?}" -tp $N $MORE --host $(a -i)',
    f"`vllm serve ./m {FLAGS}`",
    f"log 'vllm serve starts'\ndocker run -e M=./m image sh -c 'vllm serve $M {FLAGS}'",
    'A=(\n  -tp 4  # a host\n  -cc \'{"custom_ops": []}\'\n)\nB=()\nA+=(--max-num-seqs "48")\n'
    'vllm serve ./m --enable-anything "${B[@]}" "${A[@]}"',
    'RUN=(vllm serve ./m)\nRUN+=(-tp 4)\n"${RUN[@]}" --max-num-seqs 48',
    f'RUN="vllm serve ./m"\nRUN+=" {FLAGS}"\neval "$RUN"',
    ': "${N:=4}"; S=48; vllm serve ./m ${N:+-tp "$N"} ${D:+--draft $D} --max-num-seqs ${R:-$S}',
    'N=4\ncase $1 in\n  tp) N="$2" ;;\nesac\nvllm serve ./m -tp $N --max-num-seqs 48',
    "  command: >\n    vllm serve ./m\n    -tp 4\n    --max-num-seqs 48",
    f"services:\n  llm:\n    command: ./m {FLAGS}",
    'args: [--model, ./m, -tp, "4", --max-num-seqs=48]',
    """services:
  proxy: {image: example/proxy, command: [--port, 80]}
  llm:
    image: vllm/vllm-openai
    volumes: [".:/srv"]
    command: /srv/m -tp ${N:-4} --max-num-seqs 48""",
    """kind: Service
---
spec:
  containers:
  - image: example/llm
    readinessProbe: {exec: {command: [vllm, serve, wrong]}}
    env: [{name: N, value: "4"}, {name: KEY, valueFrom: {}}]
    command: [/bin/sh, -c]
    args:
    - |
      vllm serve ./m -tp $(N) \\
        --max-num-seqs 48""",
]


@pytest.fixture
def m(model):
    return "./" + model(CONFIG, "m")


def plan(cli, *words, **options):
    return cli.json("plan", "--", *words, **options)


def test_each_form_gives_the_plan_of_the_flags(cli, m):
    expected = cli.json("plan", m, "--tp", 4, "--max-num-seqs", 48)
    for words in *map(shlex.split, ON_ONE_LINE), *([text] for text in ON_ONE_LINE + AS_TEXT):
        assert plan(cli, *words) | {"notes": []} == expected, words


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_ignored_flags_are_listed_on_one_line_and_change_no_output(cli, m, form):
    command = "VLLM_LOGGING_LEVEL=INFO vllm serve ./m -tp 8 --port 9 --api-key=k3y -q x -O3 --a\x1b"
    result = cli.run("plan", *form, "--", *command.split())
    assert result.stdout == cli.text("plan", m, "--tp", 8, *form)
    assert result.stderr == "Ignored: --port --api-key -q --a\\x1b\n"


def test_a_container_has_its_own_variables_and_paths(cli, m):
    Path("s.yaml").write_text("tensor-parallel-size: 8")
    start = f"docker run -v {Path.cwd()}:/srv:ro -e FIAR_MAX_WORKSPACE --env=FIAR_BACKEND=mnnvl"
    report = plan(cli, f"FIAR_MAX_WORKSPACE=4MiB {start} image /srv/m --config /srv/s.yaml")
    assert [report[key] for key in ("tp", "backend", "allocation_bytes")] == [8, "mnnvl", 4 << 20]


@pytest.mark.parametrize("variables", ["[FIAR_BACKEND=mnnvl]", "{FIAR_BACKEND: mnnvl}"])
def test_a_compose_file_gives_its_variables(cli, m, variables):
    assert plan(cli, f"environment: {variables}\ncommand: {m} -tp 8")["backend"] == "mnnvl"


@pytest.mark.parametrize("line", ["ENV FIAR_BACKEND=mnnvl", "ENV FIAR_BACKEND mnnvl"])
def test_a_dockerfile_gives_its_variables(cli, m, line):
    assert plan(cli, f"FROM base\n{line}\nCMD vllm serve {m} -tp 8")["backend"] == "mnnvl"


def test_every_kind_of_parallelism_counts_towards_the_hosts(cli, m):
    assert plan(cli, "vllm serve ./m -tp 8 -pp 2 -dp 2 -pcp 2 --nnodes 16")["nodes"] == 2


def test_paths_are_taken_from_where_the_script_went(cli, m):
    assert plan(cli, "cd m && vllm serve config.json -tp 2")["model"] == "m/config.json"


def test_what_comes_before_the_dashes_wins(cli, m):
    command = """vllm serve /far/m -tp $N -sc '{"model": "/far/d", "num_speculative_tokens": 3}'"""
    report = cli.json("plan", m, "--draft", m, "--tp", 2, "--", command)
    keys = "model", "draft", "tp", "num_speculative_tokens"
    assert [report[key] for key in keys] == [m, m, 2, 3]


def test_one_rank_has_every_key_and_nothing_to_plan(cli, m):
    report = plan(cli, "vllm serve acme/absent -dp 8")
    assert report.keys() == plan(cli, "vllm serve ./m -tp 2").keys()
    assert (report["tp"], report["demands"], report["allocation_bytes"]) == (1, [], 0)
    assert "no all-reduce" in cli.text("plan", "--", "vllm serve acme/absent")


def test_a_second_json_flag_replaces_the_first_as_in_vllm(cli, m):
    report = plan(cli, """vllm serve ./m -tp 8 -cc.cudagraph_mode=NONE -cc '{"mode": 0}'""")
    assert (report["fused_by"], report["demands"][0]["graph_tokens"]) == ("pass", [])
    assert "Only the last counts" in report["notes"][-1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_gives_what_the_command_leaves_open(cli, m, encoding):
    lines = "# café", "model: ./m", "tensor_parallel_size: 8", "max-num-seqs: 48", "port: 1"
    lines += "enforce-eager: false", "revision:", "speculative-config:", "  method: mtp"
    Path("s.yaml").write_text("\r\n".join(lines), encoding)
    expected = cli.json("plan", m, "--tp", 4, "--max-num-seqs", 48, "--spec-method", "mtp")
    assert plan(cli, "vllm serve -tp 4 --download-dir /data --config s.yaml") == expected


DOUBLING = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
BAD_YAML = {
    "": "must hold lines",
    "- tp": "must hold lines",
    "a: 1\n\tb: 2": "line 2",
    "a: !!python/name:os.system": "cannot read s.yaml as YAML",
    "a: &a {b: *a}": "circular",
    "max-num-seqs: many": "--max-num-seqs must be a whole number",
    "a: " + "[" * 1000: "nested",
    DOUBLING: "aliases",
    "#" * (MAX_CHARACTERS + 1): "over 128 KiB",
}


@pytest.mark.parametrize("text", BAD_YAML, ids=range(len(BAD_YAML)))
def test_a_bad_yaml_file_is_refused(cli, m, text):
    Path("s.yaml").write_text(text)
    assert BAD_YAML[text] in cli.refusal("plan", "--", "vllm serve ./m -tp 2 --config s.yaml")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm bench serve --model ./m", "starts no server"),
        ("docker run rocm/vllm:1 vllm serve ./m -tp 8", "vLLM for rocm"),
        ("sglang serve --model-path ./m --device npu --tp 8", "NVIDIA GPUs only"),
        ("vllm serve ./m -tp 8 --quantization ascend", "vLLM for ascend"),
        ("# nothing", "starts no server"),
        ("vllm serve -tp 8 --port 1", "no model is named"),
        ("vllm serve $(touch ran) -tp 8", "$(touch ran), which cannot be known"),
        ("vllm serve ./m -tp <N> --port 1", "depends on <N>"),
        ("vllm serve ./m $MORE", "$MORE, which is not set"),
        ('vllm serve "${ALL[@]}"', "$ALL, which is not set"),
        ("vllm serve ./m --headless $MORE_ARGS", "the list of flags depends on"),
        ("./start.sh --port 1", "$(cat FILE)"),
        ("command: &a [*a]", "circular"),
        ("A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 40, "with its variables filled in"),
        ("vllm serve /far/m -tp 8", "give a copy of its config"),
        ("vllm serve ./m -tp --port 1", "-tp needs a value"),
        ("vllm serve ./m -tp 8 --max-num 4", "could be any of"),
        ("vllm serve ./m -tp 8 --dtype.a 4", "has no key"),
        ("vllm serve ./m -tp 8 -sc '{", "may not be closed"),
        ("vllm serve ./m --config gone.yaml", "cannot read gone.yaml"),
        ("VLLM_BATCH_INVARIANT=2 vllm serve ./m -tp 8", "VLLM_BATCH_INVARIANT must be 1 or 0"),
        ("A=xx\n" + "A=$A$A$A$A\n" * 40, "with its variables filled in"),
        ("docker run i " * 999, "to read"),
    ],
    ids=lambda text: text[:24],
)
def test_refusals_name_the_cause(cli, m, command, cause):
    assert cause in cli.refusal("plan", "--", command)
    assert not Path("ran").exists()


def test_a_mistyped_option_of_fiars_is_not_ignored(cli, m):
    assert "'--jsn' is no option" in cli.refusal("plan", m, "--tp", 8, "--jsn")


PIECES = [*"\"'\\$(){}<>#`;&= \n-.", "vllm serve ", "docker run ", "-c ", "-tp ", "-cc", "A", "8"]
PIECES += ["A=(", "${A[@]}", "${A:+", "args: ", "[", "]"]


@settings(deadline=None, max_examples=200, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_is_read_or_refused(text):
    for command in text, f"vllm serve m {text}":
        try:
            found, *_ = find_servers([command], {})
            read_arguments(found, VLLM_FLAGS)
        except UsageError:
            continue
        assert command == text or "`" in text or (found.engine, found.arguments[0]) == ("vLLM", "m")

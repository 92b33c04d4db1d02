"""The reading of `vllm serve`, against the installed vLLM's parser and the config that it makes."""

import shlex
from dataclasses import replace

import pytest

from fiar.serving.demands import SizeLimits
from fiar.serving.gpus import GPUS
from fiar.serving.vllm_releases import RELEASES
from fiar.tools.plan.flags import read_arguments, read_truth, scan
from fiar.tools.plan.server_command import ServerCommand
from fiar.tools.plan.vllm import FLAGS
from tests.tools.plan import parser_jobs
from tests.tools.plan.servers import read_server
from tests.vllm.device import RELEASE, models

pytestmark = pytest.mark.extended

INSTALLED = RELEASES["{}.{}".format(*RELEASE)]
YAML = """\
model: {target}
tensor_parallel_size: 8
max-num-batched-tokens: 2K
enforce-eager: false
cudagraph-capture-sizes: [1, 6, 30]
compilation-config:
  pass_config: {{fi_allreduce_fusion_max_size_mb: 3}}
"""
COMMANDS = [
    "TARGET -tp 8",
    "-tp=4 --model TARGET --dtype half --max-model-len auto --port 9000",
    "--trust-remote-code --seed 3 TARGET --tensor-par 2 --max_num_seqs=7 --max-model-len 0.5k",
    "TARGET -tp 8 -O0",
    "TARGET -tp 8 -O 1",
    "TARGET -tp 8 -O1 -cc.pass_config.fuse_allreduce_rms true --max-num-batched-tokens 1K",
    "TARGET -tp 8 -O=3 --enforce-eager --no-enforce-eager --performance-mode throughput",
    "TARGET -tp 8 --enforce-eager --no-enable-chunked-prefill",
    "TARGET -tp 8 --max-cudagraph-capture-size 700",
    """TARGET -tp 8 -cc '{"max_cudagraph_capture_size": 100}' --max-num-batched-tokens 70""",
    """TARGET -tp 8 -cc.cudagraph_mode=piecewise -cc '{"mode": 0}'""",
    "TARGET -tp 8 -cc.cudagraph_capture_sizes [1,8] -cc.cudagraph_capture_sizes+ 16,24",
    "TARGET -tp 8 -cc.mode=0 --compilation_config.cudagraph_mode FULL_DECODE_ONLY",
    "--config YAML",
    "TARGET --max-num-batched-tokens 64 --config YAML -tp 2",
    "TARGET -tp 2 --hf-overrides.hidden_size 1024",
    "TARGET -tp 8 -sc.method draft_model -sc.model DRAFTER -sc.num_speculative_tokens 2",
    """TARGET -tp 8 --speculative_config '{"model": "DRAFTER", "num_speculative_tokens": 4}'""",
    "TORCH_COMPILE_DISABLE=1 TARGET -tp 8",
    "VLLM_USE_BREAKABLE_CUDAGRAPH=1 TARGET -tp 8",
]
if RELEASE >= (0, 35):
    COMMANDS += [
        "TARGET -tp 8 -cc.max_prefill_cudagraph_capture_tokens 1k",
        "TARGET -tp 8 -cc.max_decode_cudagraph_capture_requests 90",
    ]


def test_a_command_gives_the_deployment_that_the_plugin_sees(host):
    target, drafter = (models.qwen3(host.folder, hidden) for hidden in (4096, 2048))
    (yaml := host.folder / "serve.yaml").write_text(YAML.format(target=target))
    commands = []
    for line in COMMANDS:
        words = shlex.split(
            line.replace("TARGET", target).replace("DRAFTER", drafter).replace("YAML", str(yaml))
        )
        variables = [words.pop(0).split("=")] if words[0][0].isupper() else []
        commands.append((dict(variables), words))
    results = host.run(parser_jobs.configure, commands)
    for (variables, words), (model, theirs, mode, sizes) in zip(commands, results, strict=True):
        server = read_server(words, variables, GPUS["h100"], INSTALLED)
        ours = server.deployment()
        assert (server.target.model, ours.graphs.cudagraph_mode) == (model, mode), words
        if not ours.method:
            assert list(ours.callers()[0].graph_tokens) == sizes, words
        known_to_a_front_end = SizeLimits(ours.limits.fusion_bytes)
        assert replace(ours, limits=known_to_a_front_end, graphs=theirs.graphs) == theirs, words


def test_every_flag_and_abbreviation_of_vllms_means_the_same(host):
    theirs = host.run(parser_jobs.flags)
    keys = {names.split()[0][2:].replace("-", "_"): read for names, read in FLAGS.items()}
    for name, (key, takes_value) in theirs.items():
        is_positive = name == f"--{key.replace('_', '-')}"
        prefixes = [name[:end] for end in range(3, len(name)) if is_positive]
        unique = [p for p in prefixes if sum(other.startswith(p) for other in theirs) == 1]
        for spelling in name, *unique:
            given = scan([spelling, *["1"] * takes_value], FLAGS).given
            assert [flag.key for flag in given] == [key] * (key in keys), spelling
        if key in keys:
            assert takes_value == (keys[key] is not read_truth), name
        else:
            words = name, *["acme/value"] * takes_value, "acme/model", "--port", "1"
            assert (
                read_arguments(ServerCommand(words, {}, "vLLM"), FLAGS).flags.model == "acme/model"
            )
    if RELEASE >= (0, 35):
        assert keys.keys() <= {key for key, _ in theirs.values()}

"""The flags of `vllm serve` that bear on the all-reduce."""

from collections.abc import Callable
from typing import Any

from fiar.capacity import dtype_name
from fiar.deployment.config_files import parse_object
from fiar.deployment.flags import ServerFlag, one_of, read_count, read_truth
from fiar.deployment.vllm.speculation import method_name


def read_object(text: str) -> dict[str, Any]:
    return {} if text.strip() in ("", "None") else parse_object(text, "the value")


def read_compilation_object(text: str) -> dict[str, Any]:
    """Older recipes give the mode alone."""
    return {"mode": text} if text.isdecimal() else read_object(text)


def _unless_auto(read: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.strip().lower() in ("auto", "-1", "none") else read(text)


def _flag(names: str, read: Callable[[str], Any], text: str, **more: Any) -> ServerFlag:
    return ServerFlag(tuple(names.split()), read, text, **more)


_limit = _unless_auto(read_count)
OBJECT_READERS = (read_object, read_compilation_object)
# The keys of --speculative-config that flags stand for.
SPECULATIVE_KEYS = {
    "spec_model": "model",
    "spec_method": "method",
    "spec_tokens": "num_speculative_tokens",
}
FLAGS = (
    _flag("--model", str, "In place of MODEL."),
    _flag("--config", str, "A YAML file of these flags."),
    _flag("--revision", str, "The model's revision on the Hugging Face Hub."),
    _flag("--hf-config-path", str, "Where the config is, if not with the model."),
    _flag("--hf-overrides", read_object, "JSON that is laid over the model's config."),
    _flag("--dtype", _unless_auto(dtype_name), "auto, bf16, fp16 or fp32."),
    _flag("--tensor-parallel-size -tp --tp", read_count, "World size."),
    _flag("--pipeline-parallel-size -pp", read_count, "Counts with --nnodes."),
    _flag("--prefill-context-parallel-size -pcp", read_count, "Counts with --nnodes."),
    _flag("--data-parallel-size -dp", read_count, "Counts with --nnodes and --all2all-backend."),
    _flag("--nnodes -n", read_count, "Hosts of the whole server."),
    _flag("--spec-model --draft --speculative-model", str, "The drafter."),
    _flag("--spec-method", method_name, "eagle3, mtp, dspark, draft_model..."),
    _flag("--spec-tokens --num-speculative-tokens", read_count, "Drafted tokens a step."),
    _flag("--speculative-config -sc", read_object, "The last three as JSON."),
    _flag("--max-num-seqs", _limit, "Requests a batch."),
    _flag("--max-num-batched-tokens", _limit, "Tokens a batch."),
    _flag("--max-model-len", _limit, "A number, or auto."),
    _flag(
        "--enable-chunked-prefill",
        read_truth,
        "Without it, a batch holds a whole prompt.",
        opposite="--disable-chunked-prefill",
        lookalike="--disable-chunked-mm-input",
    ),
    _flag(
        "--performance-mode",
        one_of("balanced", "interactivity", "throughput"),
        "throughput doubles the default batch.",
    ),
    _flag("--all2all-backend", str, "Some lower the default batch."),
    _flag("--enforce-eager", read_truth, "No compilation and no CUDA graphs."),
    _flag("--optimization-level -O", one_of("0", "1", "2", "3"), "The pass runs from 2."),
    _flag("--compilation-config -cc", read_compilation_object, "JSON, as in vllm serve."),
    _flag("--cudagraph-capture-sizes", read_count, "One or more counts.", takes_several=True),
    _flag("--max-cudagraph-capture-size", _limit, "The largest graph, in tokens."),
    _flag(
        "--enable-sleep-mode",
        read_truth,
        "The plugin then takes FlashInfer's backends.",
        opposite="--disable-sleep-mode",
        lookalike="--disable-sliding-window",
    ),
    _flag("--enable-dbo", read_truth, "Not modelled.", opposite="--disable-dbo"),
    _flag("--additional-config", read_object, "Its decode_backend is --monokernel."),
    _flag("--monokernel", read_truth, "Not modelled.", lookalike="--no-mm-encoder-only"),
)

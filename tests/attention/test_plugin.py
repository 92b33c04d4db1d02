"""The plugin's attention fixes, on the installed vLLM's own metadata builder."""

import importlib
import json
import pkgutil
import subprocess
import sys
import types

import pytest
import torch

from fiar import SetupError
from fiar.vllm import attention
from tests.attention import plans
from tests.attention.vllm_oracle import IS_027
from tests.vllm.altering import alter

BACKEND = "vllm.v1.attention.backends.flashinfer"
RUNNER = "vllm.v1.worker.gpu.model_runner"


@pytest.fixture
def backend(simulated_gpu, monkeypatch):
    """vLLM's FlashInfer backend, as yet unpatched and restored afterwards."""
    module = importlib.import_module("vllm.v1.attention.backends.flashinfer")
    builder, name = module.FlashInferMetadataBuilder, "_compute_flashinfer_kv_metadata"
    monkeypatch.setattr(builder, name, getattr(builder, name))
    monkeypatch.setattr(attention, "installed", {})
    return module


def install():
    fixes = attention.Fixes()
    assert fixes.problems() == []
    fixes.install()
    return attention.installed


def patched_state():
    def state(name):
        try:
            found = pkgutil.resolve_name(name)
        except AttributeError:  # a class that FlashInfer 0.7 dropped
            return None
        return dict(vars(found)) if isinstance(found, type) else found

    return [state(name) for name in attention.PATCHED_NAMES]


def test_install_patches_only_what_vllm_lacks(backend):
    stock = patched_state()
    report = install()
    assert {fix: text.split(" (")[0] for fix, text in report.items()} == {
        "staging": "fiar applied it" if IS_027 else "vLLM has it",
        "workspaces": "vLLM has it",
        "padding": "vLLM has it",
    }
    once = patched_state()
    assert [new != old for new, old in zip(once, stock, strict=True)] == [IS_027] * len(stock)


def test_install_imports_nothing_heavy_and_guards_flashinfer_when_it_loads():
    code = """
import json, sys, wrapt
from fiar.vllm import attention
fixes = attention.Fixes()
fixes.problems()
fixes.install()
early = [name for name in ("flashinfer", "vllm.v1") if name in sys.modules]
hooks = sorted(wrapt.importer._post_import_hooks)
guarded = None
if hooks:
    import flashinfer
    guarded = flashinfer.BatchDecodeWithPagedKVCacheWrapper._fiar_staging_mode
print(json.dumps([early, hooks, guarded]))
"""
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout
    hooks = ["flashinfer", "vllm.v1.attention.backends.flashinfer"]
    expected = [[], hooks, "events"] if IS_027 else [[], [], None]
    assert json.loads(output.splitlines()[-1]) == expected


def queue_uploads(gpu, monkeypatch):
    """Makes non-blocking copies from pinned memory wait for the simulated stream."""
    copy = torch.Tensor.copy_

    def copy_later(target, source, non_blocking=False):
        if not non_blocking:
            return copy(target, source)
        uploaded = gpu.upload(source)
        gpu.stream.submit(lambda: copy(target, uploaded))
        return target

    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)


def make_builder(backend, monkeypatch):
    """The real constructor, on 0.27's V1 runner, for a described model with native decode."""
    from vllm.config import CUDAGraphMode
    from vllm.v1.attention.backends.utils import PerLayerParameters
    from vllm.v1.kv_cache_interface import FullAttentionSpec

    described = types.SimpleNamespace
    layer = PerLayerParameters(window_left=-1, logits_soft_cap=None, sm_scale=0.125)
    for name, stand_in in {
        "PIN_MEMORY": True,
        "can_use_trtllm_attention": lambda *_, **__: False,
        "use_trtllm_attention": lambda *_, **__: False,
        "get_kv_cache_layout": lambda: "NHD",
        "get_num_attention_heads_from_layers": lambda *_: plans.QO_HEADS,
        "get_per_layer_parameters": lambda *_: {"layer": layer},
        "_copy_page_indices_kernel": {(2,): lambda *_, **__: None},
    }.items():
        monkeypatch.setattr(backend, name, stand_in)
    config = described(
        use_v2_model_runner=False,
        speculative_config=None,
        cache_config=described(cache_dtype="auto"),
        model_config=described(max_model_len=4096, dtype=torch.float16),
        parallel_config=described(decode_context_parallel_size=1),
        scheduler_config=described(max_num_seqs=2, max_num_batched_tokens=64),
        attention_config=described(
            disable_flashinfer_q_quantization=True, use_trtllm_attention=False
        ),
        compilation_config=described(
            cudagraph_mode=CUDAGraphMode.FULL_DECODE_ONLY, max_cudagraph_capture_size=2
        ),
    )
    spec = FullAttentionSpec(
        block_size=plans.PAGE,
        num_kv_heads=plans.KV_HEADS,
        head_size=plans.HEAD_DIM,
        dtype=torch.float16,
    )
    builder = backend.FlashInferMetadataBuilder(spec, ["layer"], config, torch.device("cpu"))
    builder.set_workspace_buffer(plans.scratch("cpu"))
    return builder


def draft_step(gpu, builder, seq_lens):
    """Builds a step's metadata. Returns what its kernels will see: the plan, and its two inputs."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    starts, lengths = plans.ints([0, 1, 2]), plans.ints(seq_lens)
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        _seq_lens_cpu=lengths,
        num_reqs=2,
        num_actual_tokens=2,
        max_query_len=1,
        max_seq_len=max(seq_lens),
        block_table_tensor=torch.zeros(2, 256, dtype=torch.int32),
        slot_mapping=torch.zeros(2, dtype=torch.int64),
    )
    wrapper = builder.build_for_drafting(common, draft_index=1).decode.wrapper
    seen = (
        wrapper._int_workspace_buffer[:32],
        wrapper._paged_kv_indptr_buf,
        wrapper._paged_kv_last_page_len_buf,
    )
    return [gpu.snapshot(tensor) for tensor in seen]


if IS_027:  # later releases are not patched, which the tests above show

    @pytest.mark.parametrize("installed", [False, True])
    def test_both_races_of_the_v1_runner(backend, simulated_gpu, monkeypatch, installed):
        if installed:
            install()
        queue_uploads(simulated_gpu, monkeypatch)
        builder = make_builder(backend, monkeypatch)
        with torch.inference_mode():
            right = draft_step(simulated_gpu, builder, [32, 47])
            assert [tensor.tolist() for tensor in right[1:]] == [[0, 2, 5], [16, 15]]
            first_copy_is_queued = simulated_gpu.hold()
            seen = draft_step(simulated_gpu, builder, [32, 47])
            draft_step(simulated_gpu, builder, [33, 48])
            assert first_copy_is_queued()
            simulated_gpu.finish()
        assert list(map(torch.equal, seen, right)) == [installed] * 3


@pytest.fixture
def altered_vllm(monkeypatch):
    def survey(module, replacements):
        alter(module, replacements, monkeypatch.setattr)
        return attention._survey()

    return survey


def test_the_guard_is_found_in_the_code_not_by_the_version(altered_vllm):
    if IS_027:
        replacements = {
            "self._cascade_wrapper = None": "self._copied = torch.cuda.Event()",
            "page_size = self.page_size\n": "self._copied.synchronize(); self._copied.record()\n",
        }
    else:
        replacements = {"self._plan_copied.synchronize()": "pass"}
    staging = altered_vllm(BACKEND, replacements)["staging"]
    assert staging.startswith("vLLM has it" if IS_027 else "fiar applied it")


NO_GUARD = {"self._plan_copied.record()": "pass"}


@pytest.mark.parametrize(
    ("name", "replacements", "cause"),
    [
        (BACKEND, {"class FlashInferMetadataBuilder": "class B"}, "Builder.* is missing"),
        (BACKEND, {"def _compute_flashinfer": "def _", **NO_GUARD}, "kv_metadata is missing"),
        (BACKEND, {"paged_kv_indptr.np": "other", **NO_GUARD}, "does not fill paged_kv_indptr"),
        (BACKEND, {"torch.zeros(": "torch.empty("}, "does not make a buffer of zeros"),
        (
            BACKEND,
            {"return self._workspace_buffer": "return _get_trtllm_workspace_buffer()"},
            "the buffer that XQA needs zeroed",
        ),
        (RUNNER, {"= dispatch_cg_and_sync_dp(": "= other("}, "does not call dispatch_cg"),
        (RUNNER, {"class ": "clas "}, "model_runner cannot be read"),
    ],
)
def test_a_vllm_of_another_shape_is_named(altered_vllm, name, replacements, cause):
    with pytest.raises(SetupError, match=cause):
        altered_vllm(name, replacements)

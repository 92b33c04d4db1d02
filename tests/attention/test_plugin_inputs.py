"""The plugin's new pinned inputs rest on torch's host allocator, so a real GPU checks them."""

import types

import pytest
import torch

from fiar.vllm import attention


@pytest.mark.parametrize("patched", [False, True])
def test_each_step_uploads_its_own_inputs(any_gpu, patched):
    def pinned_buffer():
        tensor = torch.zeros(64, dtype=torch.int32, pin_memory=True)
        return types.SimpleNamespace(cpu=tensor, np=tensor.numpy())

    def fill_inputs(builder, value):
        builder.paged_kv_indptr.np[8:16] = value
        return any_gpu.upload(builder.paged_kv_indptr.cpu[8:16])

    builder = types.SimpleNamespace(
        paged_kv_indptr=pinned_buffer(), paged_kv_last_page_len=pinned_buffer()
    )
    step = attention._with_new_pinned_inputs(fill_inputs) if patched else fill_inputs
    for _ in range(2):  # the first round fills torch's cache
        any_gpu.finish()
        first_copy_is_queued = any_gpu.hold()
        uploads = [step(builder, value) for value in range(4)]
    assert first_copy_is_queued()
    any_gpu.finish()
    assert [int(upload[0]) for upload in uploads] == ([0, 1, 2, 3] if patched else [3] * 4)

"""Stands in for SGLang's CPU kernels, which need Intel AMX: attention, and chains of draft tokens.

None of them communicates or normalises. Any other kernel can be imported, and raises if called.
"""

import torch
from torch.nn.functional import scaled_dot_product_attention


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args, **kwargs):
        raise NotImplementedError(f"the stand-in has no {name}")

    return absent


def _attend(queries, keys, values, scale):
    """Causal, for the last rows of a sequence. All are [tokens, heads, size]."""
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    by_head = (tensor.transpose(0, 1).float() for tensor in (queries, keys, values))
    result = scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
    return result.transpose(0, 1)


def extend_attention(q, k, v, out, keys, values, k_scale, v_scale, table, requests, *more):
    lengths, new_lengths, starts, _, scale = more[:5]
    for request, length, new, start in zip(requests, lengths, new_lengths, starts, strict=True):
        slots, rows = table[request, :length], slice(start, start + new)
        out[rows] = _attend(q[rows], keys[slots], values[slots], scale)


def decode_attention(q, keys, values, k_scale, v_scale, out, k, v, new_slots, *more):
    _, table, requests, lengths, scale = more[:5]
    keys[new_slots], values[new_slots] = k, v
    for row, (request, length) in enumerate(zip(requests, lengths, strict=True)):
        slots = table[request, :length]
        out[row] = _attend(q[row, None], keys[slots], values[slots], scale)[0]


torch.ops.sgl_kernel.extend_attention_cpu = extend_attention
torch.ops.sgl_kernel.decode_attention_cpu = decode_attention


def build_draft_decode_metadata_cpu(table, requests, *_):
    return table[requests]


def assign_extend_cache_locs_cpu(requests, table, starts, ends, out, _):
    spans = zip(requests, starts, ends, strict=True)
    slots = torch.cat([table[request, start:end] for request, start, end in spans])
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(requests, table, lengths, out, _, top_k, steps):
    assign_extend_cache_locs_cpu(requests, table, lengths, lengths + top_k * steps, out, _)


def build_tree_kernel_efficient_cpu(parents, scores, lengths, mask, positions, index, *_):
    """The verifier below needs no links between the tokens of a chain."""
    positions.copy_((lengths[:, None] + torch.arange(index.shape[1])).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))


def verify_tree_greedy_cpu(predicts, accept_index, accept_token_num, candidates, **more):
    wanted, index = more["target_predict"], more["retrive_index"]
    accept_token_num.copy_((candidates[:, 1:] == wanted[:, :-1]).cumprod(1).sum(1))
    for row, end in enumerate(accept_token_num + 1):
        accept_index[row, :end] = index[row, :end]
        predicts[index[row, :end]] = wanted[row, :end].to(predicts.dtype)


def fill_bonus_tokens_cpu(accepted, lengths, out, stride):
    out.copy_(accepted.view(-1, stride)[torch.arange(len(lengths)), lengths - 1])


def copy_all_layer_kv_cache_cpu(pointers, strides, targets, sources):
    assert torch.equal(targets, sources), "only the warm-up, or a tree of drafts, copies slots"


def assign_req_to_token_pool_cpu(requests, table, starts, ends, slots, _):
    parts = slots.split((ends - starts).tolist())
    for request, start, end, part in zip(requests, starts, ends, parts, strict=True):
        table[request, start:end] = part

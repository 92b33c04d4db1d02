"""Causal attention over a paged cache of shape [blocks, heads, block size, key and value]."""

import torch
from torch.nn import functional
from vllm.v1 import kv_cache_interface
from vllm.v1.attention import backend


class PassThroughBuilder(backend.AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class TorchAttentionImpl(backend.AttentionImpl):
    def __init__(self, num_heads, head_size, scale, num_kv_heads=None, *args, **kwargs):
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, "auto"

    def forward(self, layer, query, key, value, cache, batch, output, *args, **kwargs):
        output.zero_()
        if batch is None or not cache.numel():
            return output
        pages = cache.transpose(1, 2)
        page_size = pages.shape[1]
        for row, slot in enumerate(batch.slot_mapping[: batch.num_actual_tokens].tolist()):
            if slot >= 0:
                pages[divmod(slot, page_size)] = torch.cat((key[row], value[row]), dim=-1)
        starts = batch.query_start_loc.tolist()
        for request in range(batch.num_reqs):
            rows, length = slice(*starts[request : request + 2]), int(batch.seq_lens[request])
            if rows.stop > rows.start and length:
                owned = batch.block_table_tensor[request, : -(-length // page_size)].long()
                output[rows] = self._attend(query[rows], pages[owned].flatten(0, 1)[:length])
        return output

    def _attend(self, queries, history):
        keys, values = history.float().transpose(0, 1).split(self.head_size, dim=-1)
        visible = torch.ones(len(queries), len(history), dtype=torch.bool)
        return functional.scaled_dot_product_attention(
            queries.float().transpose(0, 1),
            keys,
            values,
            attn_mask=visible.tril(len(history) - len(queries)),
            scale=self.scale,
            enable_gqa=True,
        ).transpose(0, 1)


class TorchAttention(backend.AttentionBackend):
    @staticmethod
    def get_name():
        return "CUSTOM"

    @staticmethod
    def get_impl_cls():
        return TorchAttentionImpl

    @staticmethod
    def get_builder_cls():
        return PassThroughBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(*args, **kwargs):
        return [backend.MultipleOf(16)]

    @staticmethod
    def get_kv_cache_shape(num_blocks, block_size, num_kv_heads, head_size, *args, **kwargs):
        """How 0.27 asks for the layout."""
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @classmethod
    def supported_kv_cache_layouts(cls):
        """How 0.35 asks."""
        return (kv_cache_interface.KVCacheLayout.LBHNC,)

"""Makes the padded rows of attention metadata harmless."""

import numpy as np
import torch

from fiar.attention.padding import Batch
from fiar.capacity.units import whole_number
from fiar.errors import UsageError

Array = torch.Tensor | np.ndarray

_NULL_BLOCK = 0
_NO_SLOT = -1


def fill_padded_rows(
    batch: Batch,
    requests: int,
    tokens: int,
    *,
    query_start_loc: Array | None = None,
    seq_lens: Array | None = None,
    block_table: Array | None = None,
    slot_mapping: Array | None = None,
    kv_indptr: Array | None = None,
    kv_last_page_len: Array | None = None,
) -> None:
    """Fill the rows between the real `requests` and `tokens` and the padded `batch`, in place.

    A padded request is empty: it has no query, no keys and the null block. A padded token has no
    slot in the KV cache. Nothing is allocated or waited for. Rows past the batch are left alone.

    Arguments, each int32 or int64, with at least these rows of the padded batch:
        query_start_loc, kv_indptr: [requests + 1].
        seq_lens, kv_last_page_len: [requests].
        block_table: [requests, blocks].
        slot_mapping: [tokens].
    """
    if not isinstance(batch, Batch):
        raise UsageError(f"batch must be a Batch from Dispatcher.dispatch, not {batch!r:.60}")
    requests = whole_number("requests", requests, minimum=0)
    tokens = whole_number("tokens", tokens, minimum=0)
    if requests > batch.requests or tokens > batch.tokens:
        raise UsageError(f"{requests} requests of {tokens} tokens do not fit in {batch}")

    # The array, its dimensions, its real and padded rows, and the value; None repeats the last.
    fills = {
        "query_start_loc": (query_start_loc, 1, requests + 1, batch.requests + 1, tokens),
        "seq_lens": (seq_lens, 1, requests, batch.requests, 0),
        "block_table": (block_table, 2, requests, batch.requests, _NULL_BLOCK),
        "slot_mapping": (slot_mapping, 1, tokens, batch.tokens, _NO_SLOT),
        "kv_indptr": (kv_indptr, 1, requests + 1, batch.requests + 1, None),
        "kv_last_page_len": (kv_last_page_len, 1, requests, batch.requests, 0),
    }
    checked = [
        (_as_tensor(name, array, dimensions, padded), real, padded, value)
        for name, (array, dimensions, real, padded, value) in fills.items()
        if array is not None
    ]
    for tensor, real, padded, value in checked:
        if real == padded:
            continue
        if value is None:  # only the device knows it
            tensor[real:padded].copy_(tensor[real - 1 : real].expand(padded - real))
        else:
            tensor[real:padded].fill_(value)


def _as_tensor(name: str, array: Array, dimensions: int, rows: int) -> torch.Tensor:
    if isinstance(array, np.ndarray) and array.dtype in (np.int32, np.int64):
        if not array.flags.writeable or min(array.strides, default=0) < 0:
            raise UsageError(f"{name} must be writeable, and not a reversed view")
        array = torch.from_numpy(array)
    if not isinstance(array, torch.Tensor) or array.dtype not in (torch.int32, torch.int64):
        kind = getattr(array, "dtype", type(array).__name__)
        raise UsageError(f"{name} must be an int32 or int64 tensor or NumPy array, not {kind}")
    if array.dim() != dimensions or len(array) < rows:
        raise UsageError(
            f"{name} must be {dimensions}-D with at least {rows} rows for the padded batch, "
            f"not of shape {tuple(array.shape)}"
        )
    return array

"""Every way to plan, and a check of what reached the device."""

import dataclasses
from collections.abc import Callable
from unittest import mock

import flashinfer
import torch

IS_06 = flashinfer.__version__.startswith("0.6.")
QO_HEADS, KV_HEADS, HEAD_DIM, PAGE = 8, 2, 64, 16
SHAPE = QO_HEADS, KV_HEADS, HEAD_DIM, PAGE
_REQUESTS, _MAX_PAGES = 4, 4096


@dataclasses.dataclass
class Case:
    holder: object
    plan: Callable[[int], None]  # plans the batch of that number
    children: tuple = ()
    watched_bytes: int = 32 << 10

    def tensors(self, wanted):
        """The first bytes of each tensor whose attribute name is `wanted`."""
        found = []
        for wrapper in self.children or [self.holder]:
            for name, value in sorted(vars(wrapper).items()):
                if wanted(name):
                    found += value if isinstance(value, list) else [value]
        return [tensor[: self.watched_bytes] for tensor in found]

    def on_device(self):
        return self.tensors(lambda name: name.startswith("_int_workspace_buffer"))


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def indptr_of(counts):
    return ints([0, *counts]).cumsum(0, dtype=torch.int32)


def scratch(device):
    return torch.empty(128 << 20, dtype=torch.uint8, device=device)


def paged(number, device):
    """A batch's indptr, indices and last_page_len. As in engines, indices are on the device."""
    indptr = indptr_of([40 + 17 * number, 9, 25 + 9 * (number % 3), 3])
    indices = torch.zeros(int(indptr[-1]), dtype=torch.int32, device=device)
    return indptr, indices, ints([PAGE] * _REQUESTS)


def queries(number):
    return indptr_of([1 + 16 * number, 2, 3, 4])


def graph_wrapper(device, requests=_REQUESTS, pages=_MAX_PAGES, **options):
    return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        scratch(device),
        use_cuda_graph=True,
        paged_kv_indptr_buffer=ints([0] * (requests + 1), device),
        paged_kv_indices_buffer=torch.zeros(pages, dtype=torch.int32, device=device),
        paged_kv_last_page_len_buffer=ints([0] * requests, device),
        **options,
    )


def decode(device, method="plan", **options):
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(scratch(device), **options)
    return Case(wrapper, lambda n: getattr(wrapper, method)(*paged(n, device), *SHAPE))


def decode_begin_forward(device):
    return decode(device, "begin_forward")


def decode_tensor_cores(device):
    return decode(device, use_tensor_cores=True, backend="fa2")


def decode_graph(device):
    wrapper = graph_wrapper(device)
    return Case(wrapper, lambda n: wrapper.plan(*paged(n, device), *SHAPE))


def fast_decode_plan(device):
    wrapper = graph_wrapper(device, use_tensor_cores=True, backend="fa2")
    wrapper.plan(*paged(0, device), *SHAPE)
    fast_plan = flashinfer.decode.fast_decode_plan
    return Case(wrapper, lambda n: fast_plan(wrapper, *paged(n, device), *SHAPE))


def paged_prefill(device):
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(scratch(device), backend="fa2")
    return Case(wrapper, lambda n: wrapper.plan(queries(n), *paged(n, device), *SHAPE))


def ragged_prefill(device):
    wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(scratch(device), backend="fa2")
    return Case(wrapper, lambda n: wrapper.plan(queries(n), queries(n), *SHAPE[:3]))


class ContextParallelWrapper:
    """Like an engine's DCP wrapper: one child for the context and one for the new tokens."""

    def __init__(self, context, new_tokens):
        self._context, self._new_tokens = context, new_tokens


def dcp(device):
    parts = paged_prefill(device), ragged_prefill(device)
    children = tuple(part.holder for part in parts)
    return Case(ContextParallelWrapper(*children), lambda n: [p.plan(n) for p in parts], children)


def cascade(device):
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, scratch(device))
    for child in wrapper._batch_prefill_wrappers:
        child._backend = child._requested_backend = "fa2"  # spares compiling a second module

    def plan(number):
        wrapper.plan(*([part] * 2 for part in (queries(number), *paged(number, device))), *SHAPE)

    return Case(wrapper, plan, tuple(wrapper._batch_prefill_wrappers))


def cascade_decode(device):
    wrapper = flashinfer.BatchDecodeWithSharedPrefixPagedKVCacheWrapper(scratch(device))
    children = (wrapper._batch_decode_wrapper,)
    return Case(wrapper, lambda n: wrapper.begin_forward(*paged(n, device), *SHAPE), children)


def pod(device):
    wrapper = flashinfer.PODWithPagedKVCacheWrapper(scratch(device))
    return Case(wrapper, lambda n: wrapper.plan(*paged(n, device), *SHAPE))


def batch_pod(device):
    wrapper = flashinfer.BatchPODWithPagedKVCacheWrapper(scratch(device))
    one_each = indptr_of([1] * _REQUESTS)

    def plan(number):
        pages = paged(number, device)
        wrapper.plan(queries(number), *pages, one_each, *pages, *SHAPE)

    return Case(wrapper, plan)


def block_sparse(device):
    wrapper = flashinfer.BlockSparseAttentionWrapper(scratch(device), backend="fa2")

    def plan(number):
        indptr, indices, _ = paged(number, "cpu")
        wrapper.plan(indptr, indices, _REQUESTS, PAGE * _MAX_PAGES, 1, PAGE, 2, 2, HEAD_DIM)

    return Case(wrapper, plan)


def mla(device):
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(scratch(device), backend="fa2")

    def plan(number):
        indptr, indices, _ = paged(number, "cpu")
        batch = indptr_of([1] * _REQUESTS), indptr, indices, indptr.diff() * PAGE
        wrapper.plan(*batch, 16, 512, 64, PAGE, False, 0.1, torch.float16, torch.float16)

    return Case(wrapper, plan, watched_bytes=1 << 20)


ALWAYS_OPEN = [
    decode,
    decode_begin_forward,
    decode_tensor_cores,
    decode_graph,
    fast_decode_plan,
    cascade_decode,
    pod,
    batch_pod,
    block_sparse,
]
OPEN_IN_06 = [paged_prefill, ragged_prefill, dcp, cascade, mla]


def _new_bytes_hold(value):
    empty = torch.empty

    def filled(*arguments, **options):
        tensor = empty(*arguments, **options)
        return tensor.fill_(value) if tensor.dtype == torch.uint8 else tensor

    return mock.patch("torch.empty", filled)


def expected_metadata(gpu, make_case, numbers):
    """For each batch, the bytes that a stock wrapper uploads when nothing races, and their mask.

    The planner skips alignment gaps, so a byte counts if it is the same over two backgrounds.
    """
    case, expected = make_case(gpu.device), []
    case.plan(0)
    for number in numbers:
        results = []
        for background in 0x00, 0xFF:
            gpu.finish()
            for tensor in case.tensors(lambda name: "int_workspace_buffer" in name):
                tensor.fill_(background)
            with _new_bytes_hold(background):  # MLA in 0.7 makes new buffers for each plan
                case.plan(number)
            gpu.finish()
            results.append(torch.cat(case.on_device()))
        written = results[0] == results[1]
        assert written.any()
        expected.append((written, results[0][written]))
    return expected


def plan_ahead(gpu, case, expected):
    """Plan each batch behind a busy GPU.

    Returns whether each plan's metadata was intact where its kernels would run, and whether the
    first copy was still queued when the last plan had returned.
    """

    def plan_all():
        snapshots = []
        for number in range(len(expected)):
            case.plan(number)
            snapshots.append([gpu.snapshot(tensor) for tensor in case.on_device()])
        return snapshots

    plan_all()  # loading a kernel or growing an allocator may wait for the device
    gpu.finish()
    still_queued = gpu.hold()
    snapshots = plan_all()
    ran_ahead = still_queued()
    gpu.finish()
    intact = [
        torch.equal(torch.cat(snapshot)[written], metadata)
        for snapshot, (written, metadata) in zip(snapshots, expected, strict=True)
    ]
    return intact, ran_ahead

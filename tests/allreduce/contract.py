"""What every backend owes its caller. Each function is one rank's part, on any device."""

import hashlib
from dataclasses import replace

import torch

import fiar
from tests.support.reference import DTYPES, EPS, PAYLOADS, Problem, as_array, as_bits, check_call

# Small, large and small again finds stale words. The sizes take in partial warps and odd rows.
SHAPES = [(1, 7168), (33, 7168), (2, 7168), (0, 7168), (7, 1000), (8192, 64), (5, 101), (3, 1)]


def open_allreduce(group, device, backend, hidden=7168, max_tokens=40, dtypes=DTYPES, **options):
    demands = [fiar.Demand(hidden, max_tokens, dtype) for dtype in dtypes]
    return fiar.AllReduce(group, demands, device=device, backend=backend, timeout_s=120, **options)


def is_exact(ar):
    return ar.backend in ("host", "cuda")


def digest(*tensors):
    return hashlib.sha256(b"".join(as_array(tensor).tobytes() for tensor in tensors)).hexdigest()


def numerics(group, device, backend, **options):
    """Returns a digest of all results, for comparison between ranks."""
    digests = []
    with open_allreduce(group, device, backend, **options) as ar:
        exact = is_exact(ar) or bool(options.get("batch_invariant"))
        for turn, dtype in enumerate(DTYPES):
            for seed, (tokens, hidden) in enumerate(SHAPES):
                payload = PAYLOADS[(seed + turn) % len(PAYLOADS)]
                problem = Problem.make(ar.world_size, tokens, hidden, dtype, seed, payload)
                digests.append(digest(*check_call(ar, problem, exact)))
        ar.check()
        return digests, ar.stats()


def variants(ar, tokens, hidden):
    """No residual, a biased weight, and weights of another dtype."""
    base = Problem.make(ar.world_size, tokens, hidden, torch.bfloat16)
    check_call(ar, replace(base, residual=None), is_exact(ar))
    learned = torch.nn.Parameter(base.weight.to(ar.device))
    check_call(ar, replace(base, weight=learned, weight_bias=1.0), is_exact(ar))
    for weight_dtype in torch.float32, torch.float16:
        problem = Problem.make(
            ar.world_size, tokens, hidden, torch.bfloat16, 1, "normal", weight_dtype
        )
        check_call(ar, problem, is_exact(ar))


def layouts(ar, tokens, hidden):
    """3-D, strided, misaligned, in-place and overlapping tensors. `tokens` is even."""
    problem = Problem.make(ar.world_size, tokens, hidden, torch.bfloat16, 2)
    own, residual, weight = (
        tensor.to(ar.device)
        for tensor in (problem.inputs[ar.rank], problem.residual, problem.weight)
    )

    def folded(tensor):
        return tensor.clone().view(2, -1, hidden)

    def transposed(tensor):
        return tensor.T.contiguous().T

    def spaced(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1]

    def misaligned(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    for arrange in folded, transposed, spaced, misaligned:
        x, added = arrange(own), arrange(residual)
        gain = weight if arrange in (folded, transposed) else arrange(weight)
        normed, new = ar.all_reduce_rmsnorm(x, gain, added, EPS)
        assert normed.shape == new.shape == x.shape
        problem.assert_fused(normed, new, is_exact(ar))
        results = ar.all_reduce_rmsnorm(x, gain, added, EPS, out=x, residual_out=added)
        assert results[0] is x and results[1] is added
        problem.assert_fused(x, added, is_exact(ar))
        x = arrange(own)
        assert ar.all_reduce(x, out=x) is x
        problem.assert_sum(x, is_exact(ar))

    x, added = own.clone(), residual.clone()
    ar.all_reduce_rmsnorm(x, weight, added, EPS, out=added, residual_out=x)
    problem.assert_fused(added, x, is_exact(ar))

    shifted = torch.cat([own, own[:1]])
    problem.assert_sum(ar.all_reduce(shifted[:-1], out=shifted[1:]), is_exact(ar))


def fp8(ar, tokens, hidden, dtype=torch.bfloat16):
    problem = Problem.make(ar.world_size, tokens, hidden, dtype, 3)
    normed, residual = check_call(ar, problem, is_exact(ar))
    x, added, weight = (
        tensor.to(ar.device)
        for tensor in (problem.inputs[ar.rank], problem.residual, problem.weight)
    )
    scale = torch.tensor([0.0037], device=ar.device)  # no power of two, and some values saturate
    quantised, new = ar.all_reduce_rmsnorm(x, weight, added, EPS, fp8_scale=scale)
    expected = (normed.float() * (1 / scale)).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert quantised.dtype == torch.float8_e4m3fn
    assert torch.equal(quantised.float(), expected.float())
    assert torch.equal(new, residual)
    assert quantised.float().abs().max() == 448


def forms(group, device, backend):
    """Each form of call, in one launch, in chunks and past the cutoff."""
    options = {"hidden": 1024, "max_tokens": 4, "dtypes": DTYPES[:1], "cutoff_bytes": "3MiB"}
    with open_allreduce(group, device, backend, **options) as ar:
        usable = ar.usable_tokens(1024, torch.bfloat16)
        for tokens, hidden in (4, 1024), (4, 1001), (usable // 2 * 2 + 2, 1024), (1538, 1024):
            variants(ar, tokens, hidden)
            layouts(ar, tokens, hidden)
            fp8(ar, tokens, hidden)
        ar.check()
        return ar.stats()


def invariance(group, device, backend, **options):
    """Digests of one row: alone, and among others under each strategy and in chunks."""
    problem = Problem.make(group.size(), 200, 7168, torch.bfloat16, 4)
    digests, kinds = set(), set()
    for limit_bytes in 0, "1GiB":
        options |= {"oneshot_limit_bytes": limit_bytes, "dtypes": DTYPES[:1]}
        with open_allreduce(group, device, backend, **options) as ar:
            x, residual, weight = (
                tensor.to(device)
                for tensor in (problem.inputs[ar.rank], problem.residual, problem.weight)
            )
            for first, last in (17, 18), (15, 18), (0, 40), (0, 200):
                outputs = ar.all_reduce_rmsnorm(x[first:last], weight, residual[first:last], EPS)
                rows = [as_bits(output[17 - first]) for output in outputs]
                digests.add(digest(*rows))
                kinds.add(ar.route(last - first, 7168, "bf16").kind)
    return digests, kinds

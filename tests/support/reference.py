"""The numerical recipe in NumPy, sharing no code with fiar, and inputs that strain it."""

from dataclasses import dataclass

import numpy as np
import torch

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
PAYLOADS = ("normal", "look-alikes", "nan-row")
EPS = 1e-5


def rounded(values, dtype):
    """float32 values, rounded to nearest even in `dtype`."""
    if dtype == torch.float16:
        return values.astype(np.float16).astype(np.float32)
    if dtype == torch.bfloat16:
        bits = values.view(np.uint32).astype(np.uint64)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).astype(np.uint32)
        return np.where(np.isnan(values), np.float32("nan"), nearest.view(np.float32))
    return values


def as_array(tensor):
    return tensor.detach().float().cpu().numpy()


def as_bits(tensor):
    return tensor.contiguous().view(torch.int32 if tensor.itemsize == 4 else torch.int16)


@dataclass
class Problem:
    inputs: torch.Tensor  # [ranks, tokens, hidden]
    residual: torch.Tensor | None
    weight: torch.Tensor
    weight_bias: float = 0.0

    @classmethod
    def make(cls, ranks, tokens, hidden, dtype, seed=0, payload="normal", weight_dtype=None):
        generator = torch.Generator().manual_seed(seed)
        values = torch.randn(ranks + 1, tokens, hidden, generator=generator).to(dtype)
        weight = torch.randn(hidden, generator=generator).to(weight_dtype or dtype)
        bits, sign = as_bits(values), -(1 << (8 * dtype.itemsize - 1))
        if (
            payload == "look-alikes"
        ):  # -0.0, negative subnormals, and the word 0x80000000 in 16 bits
            bits[..., 0::8], bits[..., 1::8], bits[..., 2::8] = 0, sign, sign + 1
            bits[:, :1] = sign
        if payload == "nan-row":  # all ones is fiar's own sentinel
            bits[-2, -1:] = -1
        return cls(values[:-1], values[-1], weight)

    def total(self):
        total = as_array(self.inputs[0])
        for addend in self.inputs[1:]:
            total = total + as_array(addend)
        return rounded(total, self.inputs.dtype)

    def new_residual(self):
        if self.residual is None:
            return self.total()
        return rounded(self.total() + as_array(self.residual), self.inputs.dtype)

    def assert_sum(self, actual, exact, with_residual=False):
        assert actual.dtype == self.inputs.dtype
        actual = as_array(actual).reshape(self.inputs.shape[1:])
        if exact:
            expected = self.new_residual() if with_residual else self.total()
            np.testing.assert_array_equal(actual, expected)
            return
        addends = as_array(self.inputs).astype(np.float64)
        if with_residual and self.residual is not None:
            addends = np.concatenate([addends, as_array(self.residual)[None]])
        limits = torch.finfo(self.inputs.dtype)
        bound = len(addends) * (limits.eps / 2 * np.abs(addends).sum(0) + limits.tiny)
        assert_within(actual, addends.sum(0), bound)

    def assert_fused(self, normed, residual, exact):
        """The sum by the recipe, and the norm against fp64 on the residual that came back."""
        self.assert_sum(residual, exact, with_residual=True)
        dtype = self.inputs.dtype
        assert normed.dtype == dtype
        values = as_array(residual).astype(np.float64).reshape(self.inputs.shape[1:])
        gain = (as_array(self.weight) + np.float32(self.weight_bias)).astype(np.float64)
        expected = values / np.sqrt((values**2).mean(-1, keepdims=True) + EPS) * gain
        limits = torch.finfo(dtype)
        magnitude = np.maximum(np.abs(expected), limits.tiny)
        if dtype == torch.float32:
            bound = 1e-5 * magnitude
        else:
            bound = 2 * limits.eps * 2.0 ** np.floor(np.log2(magnitude))  # 2 ULP
        if not exact:
            bound = bound + limits.tiny  # FlashInfer flushes subnormals
        assert_within(as_array(normed).reshape(expected.shape), expected, bound)


def assert_within(actual, expected, bound):
    with np.errstate(invalid="ignore"):
        right = (np.abs(actual - expected) <= bound) | (np.isnan(actual) & np.isnan(expected))
    first = np.argwhere(~right)[:1]
    assert right.all(), (
        f"{(~right).sum()} of {right.size} wrong, first at {first.tolist()}: "
        f"{actual[tuple(first[0])]} for {expected[tuple(first[0])]}"
    )


def check_call(ar, problem, exact):
    """A plain and a fused call on this rank's part. Returns the fused outputs."""
    x, weight = problem.inputs[ar.rank].to(ar.device, copy=True), problem.weight.to(ar.device)
    residual = None if problem.residual is None else problem.residual.to(ar.device, copy=True)
    problem.assert_sum(ar.all_reduce(x), exact)
    outputs = ar.all_reduce_rmsnorm(x, weight, residual, EPS, problem.weight_bias)
    problem.assert_fused(*outputs, exact)
    assert torch.equal(as_bits(x).cpu(), as_bits(problem.inputs[ar.rank])), "x was changed"
    if residual is not None:
        assert torch.equal(as_bits(residual).cpu(), as_bits(problem.residual))
    return outputs

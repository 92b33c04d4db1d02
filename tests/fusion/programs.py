"""Small random programs around an all-reduce, as source text, so that a failure can be read."""

import itertools
import random

import torch
import torch.distributed as dist

from tests.fusion.models import summed

HIDDEN = 64
SUMS = "h = summed(x)", "h = x * 1; dist.all_reduce(h)"
ADDS = (
    *("h = h + r", "h = r + h", "h = h.float() + r.float()", "h = r.add_(h)", "h = h + b"),
    *("h = h + r", "h = h + b + r", "h = h + r.float()", "h = h.float().add(r).to(x.dtype)", ""),
)
# No h.clone(): Inductor by itself lets that share memory with a sum that is also returned.
DETOURS = (
    *("h = h.view(-1, 64).view(x.shape)", "h = h[None].squeeze(0)", "h = h.float()"),
    *("h = h.to(x.dtype)", "h = h * 0.5", "r[0] = 2", "kept += [h]", "kept += [h.abs().amax()]"),
    *("kept += [h.to(x.dtype)]", "kept += [h.to(x.dtype), h.to(x.dtype)]", "kept += [h * 2]"),
)
MEANS = "v.pow(2).mean(-1, True)", "(v * v).mean(-1, True)", "v.square().sum(-1, True) / 64"
EPSILONS = " + 0.5", " + 1e-6", " + e", " + e.int()", " + e.float()"
DIVISIONS = "v * torch.rsqrt(m)", "v / m.sqrt()", "m ** -0.5 * v", "v * (1 / m.sqrt())"
GAINS = (
    *("n.to(x.dtype)", "n.to(x.dtype) * w", "(w * n).to(x.dtype)", "n.to(x.dtype) * w.float()"),
    *("(n * (1 + w.float())).to(x.dtype)", "n.to(x.dtype) * (1 + w)", "n * w"),
)
# The weights p and q have one 1 in each row, so every product is exact.
PRODUCERS = (
    *("x = linear(x, p)", "x = linear(x, p, w)", "x = x @ p", "x = linear(x, p); kept += [x]"),
    *("x = linear(x, p.flip(0))", "x = linear(x, p); p.neg_()", "x = linear(x.flip(-1), p)"),
)
CONSUMERS = (
    *("n = linear(n, q)", "n = linear(n, q)", "n = linear(n, q, q[:, 0])", "n = linear(n, p, w)"),
    *("kept += [n]; n = linear(n, q)", "q.neg_(); n = linear(n, q)", "n = linear(n, q); q.neg_()"),
    *("n = linear(n[None], q)[0]", "n = n @ p", "n = linear(n.reshape(-1, 32), p.view(-1, 32))"),
)


class Program:
    def __init__(self, seed, has_linears=False):
        self.seed, draw = seed, random.Random(seed)
        self.dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32])
        self.shape = draw.choice([(1, HIDDEN), (4, HIDDEN), (2, 3, HIDDEN)])
        self.scale = draw.choice([1, 1, 8192])  # the last brings float16 to the end of its range

        def detours():
            return draw.sample(DETOURS, draw.choice([0, 0, 0, 1, 2]))

        lines = ["kept = []", draw.choice(SUMS), *detours(), draw.choice(ADDS), *detours()]
        if draw.random() < 0.25:
            gain = draw.choice(["None", "w.to(h.dtype)"])
            lines.append(f"n = torch.rms_norm(h, [64], {gain}, 0.5)")
        else:
            is_wide = self.scale > 1 or draw.random() < 0.8
            lines.append("v = h.float()" if is_wide else "v = h")
            lines.append(f"m = {draw.choice(MEANS)}{draw.choice(EPSILONS)}")
            lines.append(f"n = {draw.choice(DIVISIONS)}")
        lines.append(f"n = {draw.choice(GAINS)}")
        if has_linears:
            lines.insert(1, draw.choice(["", *PRODUCERS]))
            lines += ["n = n.to(x.dtype)", draw.choice(CONSUMERS)]
        lines.append("return [n, h.to(x.dtype), *kept]")
        self.source = "\n    ".join(["def program(x, r, b, w, e, p, q):", *filter(None, lines)])
        names = {"torch": torch, "dist": dist, "summed": summed, "__name__": __name__}
        names["linear"] = torch.nn.functional.linear
        exec(self.source, names)
        self.function = names["program"]

    def inputs(self, rank):
        """Eighths, which add up exactly in any dtype."""
        generator = torch.Generator().manual_seed(2 * self.seed + rank)

        def eighths(shape, most, scale):
            values = torch.randint(-most, most + 1, shape, generator=generator)
            return (values * scale / 8).to(self.dtype)

        sizes = (self.shape, 12), (self.shape, 40), ([HIDDEN], 40)
        addends = [eighths(shape, most, self.scale) for shape, most in sizes]
        gain, eps = eighths([HIDDEN], 16, 1), torch.tensor(1.75, dtype=torch.float64)
        shuffle = torch.eye(HIDDEN, dtype=self.dtype)[torch.randperm(HIDDEN, generator=generator)]
        return [*addends, gain, eps, shuffle, shuffle[:24].clone()]

    def check(self, actual, expected):
        """Each is the outputs, then the inputs as the program left them."""
        note = f"seed {self.seed}, {self.dtype}, scale {self.scale}:\n{self.source}\n"
        tolerance = 8 * torch.finfo(self.dtype).eps
        for got, right in zip(actual, expected, strict=True):
            assert (got.dtype, got.shape) == (right.dtype, right.shape), note
            # Where eager torch overflows, Inductor itself may not, since it computes in fp32.
            rows = right.isfinite().all(-1)
            torch.testing.assert_close(
                got[rows], right[rows], rtol=tolerance, atol=tolerance, msg=lambda text: note + text
            )
        assert shared_memory(actual) <= shared_memory(expected), note


def shared_memory(tensors):
    addresses = enumerate(tensor.untyped_storage().data_ptr() for tensor in tensors)
    return {(i, j) for (i, a), (j, b) in itertools.combinations(addresses, 2) if a == b}

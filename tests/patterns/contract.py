"""Every pattern through the public calls. Each function is one rank's part, on any device."""

import torch

import fiar
from fiar import quant
from fiar.patterns.pattern import pattern_names
from tests.allreduce.contract import digest
from tests.patterns.inputs import assert_right, assert_same_bits, hard_pattern, quantisers


def call(ar, pattern, **options):
    """The outputs, in the pattern's order."""
    prologue, epilogue, quantiser, keep_norm, _ = pattern
    x = getattr(prologue, "x", prologue)
    if epilogue.name == "sum":
        return [ar.all_reduce(x)]
    if epilogue.name != "norm":
        return ar.all_reduce_fused(x, epilogue, **options)
    options |= {"residual": epilogue.residual, "eps": epilogue.eps}
    if quantiser is None:
        return ar.all_reduce_rmsnorm(x, epilogue.weight, **options)
    q = ar.all_reduce_rmsnorm_quant(x, epilogue.weight, quantiser, keep_norm=keep_norm, **options)
    return [q.norm, q.residual, q.values, q.scales][: 3 if quantiser.name == "fp8" else 4]


def every_pattern(group, device, backend, sizes):
    """Returns a digest of all results, and the routes taken."""
    plans = [(name, None) for name in pattern_names()]
    plans += [(quantiser.name, quantiser) for quantiser in quantisers(device)]
    demand, results = fiar.Demand(640, 50), []
    options = {"device": device, "backend": backend, "batch_invariant": backend == "collective"}
    with fiar.AllReduce(group, demand, timeout_s=200, **options) as ar:
        for size in sizes:
            for name, quantiser in plans:
                patterns = [
                    hard_pattern(name, size, torch.bfloat16, device, rank, quantiser)
                    for rank in range(ar.world_size)
                ]
                outputs = call(ar, patterns[ar.rank], prefetch=torch.ones(9999, device=device))
                assert_right(patterns, outputs, size)
                results += [output.float().nan_to_num() for output in outputs]
                if patterns[0].quantiser:
                    into_given_outputs(ar, patterns[ar.rank], outputs)
        ar.check()
        return digest(*results), ar.stats()


def into_given_outputs(ar, pattern, expected):
    """Without the norm, with the residual in place, and with the values strided."""
    residual = pattern.epilogue.residual
    values = torch.stack([expected[2].view(torch.uint8)] * 2, -1).zero_()[..., 0]
    out = quant.Quantised(values.view(expected[2].dtype), None, residual)
    normed, *outputs = call(ar, pattern._replace(keeps_norm=False), out=out)
    assert normed is None and outputs[0] is residual and outputs[1] is out.values
    for actual, wanted in zip(outputs, expected[1:], strict=True):
        assert_same_bits(actual, wanted)

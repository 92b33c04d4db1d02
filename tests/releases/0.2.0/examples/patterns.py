import torch

import fiar
from fiar import quant

with fiar.AllReduce(fiar.init(device="cpu"), [fiar.Demand(512, 64)], device="cpu") as ar:
    x, residual = torch.randn(2, 7, 512, dtype=torch.bfloat16)
    weight, by_group = torch.ones_like(x[0]), quant.FP8Group(128)

    q = ar.all_reduce_rmsnorm_quant(x, weight, by_group, residual=residual, keep_norm=True)
    assert torch.allclose(
        by_group.dequantise(q.values, q.scales), q.norm.float(), rtol=0.07, atol=0.01
    )

    rows = torch.randint(14, (7, 2), dtype=torch.int32)  # two experts a token
    experts = fiar.MoEFinalize(torch.randn(14, 512).bfloat16(), rows, torch.rand(7, 2), shared=x)
    normed, residual = ar.all_reduce_rmsnorm(experts, weight, q.residual)

    mix = fiar.HyperConnection(
        torch.randn(7, 4, 512).bfloat16(), torch.rand(7, 4), torch.rand(7, 4, 4)
    )
    (streams,) = ar.all_reduce_fused(x, mix)

import torch

import fiar

group = fiar.init(device="cpu")  # under torchrun, mpirun or srun, or alone
demands = [
    fiar.Demand(hidden=7168, max_tokens=256, dtype="bfloat16"),  # the target
    fiar.Demand(hidden=512, max_tokens=64, dtype=torch.bfloat16),  # a drafter
]
x, residual = torch.randn(2, 56, 7168, dtype=torch.bfloat16)
weight = torch.ones(7168, dtype=torch.bfloat16)

with fiar.AllReduce(group, demands, device="cpu") as ar:
    total = ar.all_reduce(x)
    normed, residual = ar.all_reduce_rmsnorm(x, weight, residual=residual, eps=1e-6)
    print(ar.backend, ar.route(56, 7168, x.dtype).strategy, ar.stats())

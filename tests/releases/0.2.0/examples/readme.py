import torch

import fiar

group = fiar.init()  # under torchrun, mpirun or srun, or alone
with fiar.AllReduce(group, [fiar.Demand(hidden=7168, max_tokens=256, dtype="bfloat16")]) as ar:
    x, residual = torch.randn(2, 56, 7168, dtype=torch.bfloat16, device=ar.device)
    weight = torch.ones_like(x[0])
    normed, residual = ar.all_reduce_rmsnorm(x, weight, residual=residual)

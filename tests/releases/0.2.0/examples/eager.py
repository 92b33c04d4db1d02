import torch
import torch.distributed as dist

import fiar

group = fiar.init(device="cpu")  # or your own, such as mesh.get_group("tp")

ar = fiar.AllReduce(group, [fiar.Demand(4096, 256, "bfloat16")], device="cpu")
redirection = fiar.eager.enable(ar)

x = torch.ones(8, 4096, dtype=torch.bfloat16)
dist.all_reduce(x)
dist.all_reduce(x, dist.ReduceOp.MAX)
print(ar.stats()["oneshot"], dict(redirection.left))  # 1 {'not a sum': 1}

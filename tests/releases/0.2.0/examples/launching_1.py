import torch

import fiar

group = fiar.init()
with fiar.AllReduce(group, [fiar.Demand(hidden=7168, max_tokens=256)]) as ar:
    total = ar.all_reduce(torch.ones(1, 7168, dtype=torch.bfloat16, device=ar.device))
    print(f"rank {ar.rank}: {ar.backend} gives {total[0, 0]:g}")

import torch
import torch.distributed as dist

import fiar.fusion


def block(x, residual, weight):
    x = x @ torch.eye(64)  # this rank's part of a row-parallel layer
    dist.all_reduce(x)
    residual = residual + x
    return torch.nn.functional.rms_norm(residual, [64], weight), residual


group = fiar.init(device="cpu")
with fiar.AllReduce(group, [fiar.Demand(64, 256, "float32")], device="cpu") as ar, torch.no_grad():
    fusion = fiar.fusion.enable(ar)
    torch.compile(block, fullgraph=True)(*torch.randn(2, 5, 64), torch.ones(64))
    assert ar.stats()["oneshot"] == 1
    print(*fusion.reports)  # 1 all-reduces fused with RMSNorm, 0 alone

"""The quantisers that `AllReduce.all_reduce_rmsnorm_quant` takes, and quantised tensors."""

from fiar.epilogues.fp8_group import FP8Group
from fiar.epilogues.fp8_per_token import FP8PerToken
from fiar.epilogues.fp8_static import FP8Static
from fiar.epilogues.mxfp8 import MXFP8
from fiar.epilogues.nvfp4 import NVFP4
from fiar.epilogues.scaling import Quantised
from fiar.epilogues.step import Quantiser
from fiar.gemm.operands import FP8Weight

__all__ = [
    "MXFP8",
    "NVFP4",
    "FP8Group",
    "FP8PerToken",
    "FP8Static",
    "FP8Weight",
    "Quantised",
    "Quantiser",
]

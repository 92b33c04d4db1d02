"""The quantisers that `AllReduce.all_reduce_rmsnorm_quant` takes, and quantised tensors."""

from fiar.gemm.operands import FP8Weight
from fiar.patterns.fp8_group import FP8Group
from fiar.patterns.fp8_per_token import FP8PerToken
from fiar.patterns.fp8_static import FP8Static
from fiar.patterns.mxfp8 import MXFP8
from fiar.patterns.nvfp4 import NVFP4
from fiar.patterns.scaling import Quantised
from fiar.patterns.step import Quantiser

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

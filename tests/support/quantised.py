"""What the kernels that quantise write, for the stand-ins of flashinfer_on_cpu.py."""

import torch

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
EVEN_CODES_FIRST = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # a tie goes to the even code


def write_quantised(quant_format, normed, quant_out, scale_out, scale):
    values = normed.float()
    if quant_format == "nvfp4":
        write_nvfp4(values, quant_out, scale_out, float(scale))
        return
    if quant_format == "dynamic fp8":
        scale = scale_out.copy_(values.abs().amax(-1, keepdim=True) / FP8_MAX)
    quant_out.view(values.shape).copy_((values * (1 / scale)).clamp(-FP8_MAX, FP8_MAX))


def write_nvfp4(values, quant_out, scale_out, global_scale):
    blocks = values.unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) * (1 / 6) * global_scale).clamp(max=FP8_MAX).to(FP8)
    gains = (global_scale / scales.float()).nan_to_num(posinf=0)
    scaled = (blocks * gains[..., None]).flatten(1)
    nearest = (scaled.abs()[..., None] - FP4_VALUES[EVEN_CODES_FIRST]).abs().argmin(-1)
    codes = EVEN_CODES_FIRST[nearest] + 8 * scaled.signbit()
    quant_out.view(len(values), -1).copy_(codes[:, 0::2] + 16 * codes[:, 1::2])
    scale_out.view(torch.uint8).view(-1)[swizzled_offsets(*scales.shape)] = scales.view(torch.uint8)


def swizzled_offsets(rows, columns):
    """Where each block's scale lies: in tiles of 128 rows by 4 blocks."""
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    tile = row // 128 * -(-columns // 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4

"""bitsandbytes' NF4 format, in blocks of 64 along a weight's inputs and with no double quantization."""

from functools import cache

import torch
from torch import Tensor

BLOCK = 64
VALUE_BYTES = 0.5 + 4 / BLOCK  # Each value takes half a byte, and each block an fp32 scale.


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, two in each byte, and each block's largest magnitude. Both tensors are flat.

    bitsandbytes' CPU and GPU kernels round a few values differently. These torch operations give the same on
    any device, so that an export made on a CPU holds the weights that a GPU trained with.
    """
    blocks = weight.contiguous().view(-1, BLOCK).float()
    scales = blocks.abs().amax(1)
    unit = blocks * (1 / scales.clamp(min=1e-38))[:, None]
    codes = torch.bucketize(unit, _midpoints(weight.device), out_int32=True).to(torch.uint8).view(-1, 2)
    return codes[:, 0] << 4 | codes[:, 1], scales


def dequantize(codes: Tensor, scales: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    import bitsandbytes  # noqa: F401  # The import registers its operators.

    rows = codes.numel() * 2 // shape[-1], shape[-1]
    values = torch.ops.bitsandbytes.dequantize_4bit.default(
        codes.view(-1, 1), scales, BLOCK, "nf4", rows, dtype
    )
    return values.view(shape)


def round_trip(weight: Tensor, is_transposed: bool = False) -> Tensor:
    """The fp32 values that a quantized weight stands for. A transposed one is [inputs, outputs]."""
    if is_transposed:
        return round_trip(weight.mT).mT.contiguous()
    return dequantize(*quantize(weight), tuple(weight.shape), torch.float32)


@cache
def _midpoints(device: torch.device) -> Tensor:
    from bitsandbytes.functional import get_4bit_type

    levels = get_4bit_type("nf4", device="cpu")
    return ((levels[:-1] + levels[1:]) / 2).to(device)

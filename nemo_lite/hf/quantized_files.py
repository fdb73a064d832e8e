"""Weights that are published in MXFP4 or in FP8 blocks, and dequantized a slice at a time as they are read.

Finding them needs only the files' headers, so torch is imported only to dequantize.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from nemo_lite.hf.stored_tensors import mapped_tensor
from nemo_lite.support.errors import NemoLiteError

if TYPE_CHECKING:
    from torch import Tensor

_MXFP4_BLOCK = 32  # This many values share one exponent.
_MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The fourth bit is the sign.


class Stored(NamedTuple):
    """A tensor as a file's header describes it."""

    name: str
    path: Path
    shape: tuple[int, ...]
    dtype: str

    def read(self, box: tuple[slice, ...]) -> "Tensor":
        return mapped_tensor(self.path, self.name)[box]


def read_header(path: Path) -> list[Stored]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [Stored(name, path, tuple(it.get_shape()), it.get_dtype()) for name, it in slices.items()]
    except SafetensorError as error:
        raise NemoLiteError(f"{path} is damaged or cut short ({error}).") from None


@dataclass(frozen=True)
class QuantizedTensor:
    """A quantized tensor, which is sliced like the plain one that it stands for."""

    values: Stored
    scales: Stored
    shape: tuple[int, ...]
    block: tuple[int, ...]  # Along each dimension, how many values share a scale.

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "Tensor":
        slices = index if isinstance(index, tuple) else (index,)
        slices += (slice(None),) * (len(self.shape) - len(slices))
        wanted = [range(size)[part] for size, part in zip(self.shape, slices, strict=True)]
        # The whole blocks around the slice are dequantized, and the slice is then cut out of them.
        blocks, cut = [], []
        for part, size in zip(wanted, self.block, strict=True):
            blocks.append(slice(part.start // size, math.ceil(part.stop / size)))
            offset = part.start // size * size
            cut.append(slice(part.start - offset, part.stop - offset, part.step))
        return self._dequantize(tuple(blocks))[tuple(cut)].contiguous()

    def _dequantize(self, blocks: tuple[slice, ...]) -> "Tensor":
        raise NotImplementedError


class _Mxfp4(QuantizedTensor):
    """gpt-oss's experts, [experts, inputs, outputs], are stored as [experts, outputs, blocks, 16 bytes]."""

    def _dequantize(self, blocks: tuple[slice, ...]) -> "Tensor":
        import torch

        experts, inputs, outputs = blocks
        # Each byte holds two values, the low four bits first. bfloat16 holds every result exactly.
        numbers = torch.tensor(
            [sign * size for sign in (1, -1) for size in _MXFP4_MAGNITUDES], dtype=torch.bfloat16
        )
        byte = torch.arange(256)
        of_byte = torch.stack([numbers[byte & 15], numbers[byte >> 4]], -1)
        shape = [part.stop - part.start for part in blocks]
        result = torch.empty(shape[0], shape[1] * _MXFP4_BLOCK, shape[2], dtype=torch.bfloat16)
        # One expert at a time, as looking all bytes up at once would more than double the memory.
        for place, expert in enumerate(range(experts.start, experts.stop)):
            box = slice(expert, expert + 1), outputs, inputs
            values = of_byte[self.values.read(box)[0].int()].flatten(-2)
            values *= torch.exp2(self.scales.read(box)[0].float() - 127).bfloat16().unsqueeze(-1)
            result[place] = values.flatten(-2).T
        return result


class _Fp8Blocks(QuantizedTensor):
    """The last block along a dimension may be partial."""

    def _dequantize(self, blocks: tuple[slice, ...]) -> "Tensor":
        sizes = zip(blocks, self.block, self.shape, strict=True)
        values = self.values.read(
            tuple(slice(part.start * size, min(part.stop * size, end)) for part, size, end in sizes)
        )
        scales = self.scales.read(blocks)
        scales = (scales.float() - 127).exp2() if self.scales.dtype == "U8" else scales.float()
        for dimension, size in enumerate(self.block):
            scales = scales.repeat_interleave(size, dimension).narrow(dimension, 0, values.shape[dimension])
        return values.float().mul_(scales)


def check_quantization(quantization: dict[str, Any], model: str) -> None:
    method = quantization.get("quant_method", "bitsandbytes")  # The first configs of bitsandbytes name none.
    is_static = quantization.get("activation_scheme") == "static"
    if method != "mxfp4" and (method != "fp8" or not quantization.get("weight_block_size") or is_static):
        raise NemoLiteError(
            f"model.path: {model} is quantized with {method}, in a form that we cannot dequantize. "
            "Take the original model that it was made from. Only MXFP4 and FP8 in blocks are dequantized."
        )


def find_quantized(stored: dict[str, Stored], quantization: dict[str, Any]) -> dict[str, QuantizedTensor]:
    """The quantized tensors, by the names that they have when they are not quantized."""
    method = quantization.get("quant_method")
    found: dict[str, QuantizedTensor] = {}
    for name, values in stored.items():
        if method == "mxfp4" and name.endswith("_blocks") and len(values.shape) == 4:
            plain_name, (experts, outputs, blocks, _) = name.removesuffix("_blocks"), values.shape
            scales = _scales(stored, values, f"{plain_name}_scales", values.shape[:-1])
            shape = (experts, blocks * _MXFP4_BLOCK, outputs)
            found[plain_name] = _Mxfp4(values, scales, shape, (1, _MXFP4_BLOCK, 1))
        elif values.dtype.startswith(("F8_E4M3", "F8_E5M2")) and method == "fp8":
            block = (*[1] * (len(values.shape) - 2), *quantization["weight_block_size"])
            grid = tuple(math.ceil(size / each) for size, each in zip(values.shape, block, strict=False))
            scales = _scales(stored, values, f"{name}_scale_inv", grid)
            found[name] = _Fp8Blocks(values, scales, values.shape, block)
    return found


def _scales(stored: dict[str, Stored], values: Stored, name: str, shape: tuple[int, ...]) -> Stored:
    if name not in stored or stored[name].shape != shape:
        raise NemoLiteError(
            f"{values.path}: {values.name} is quantized, but the model has no {name} of shape {shape} "
            "to dequantize it with. Take the original model that it was made from."
        )
    return stored[name]

"""Add LoRA's update to a weight, a block at a time, so that a stack of experts needs little device memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from nemo_lite.families.table import Shape
from nemo_lite.hf import nf4

Box = tuple[slice, ...]
_BLOCK_VALUES = 2**24


@dataclass(frozen=True)
class Update:
    """The update scale · left · right. The factors of stacked experts have the experts first."""

    left: Tensor
    right: Tensor
    scale: float

    @classmethod
    def of(cls, a: Tensor, b: Tensor, scale: float, is_transposed: bool) -> "Update":
        return cls(a.mT, b.mT, scale) if is_transposed else cls(b, a, scale)

    def added_to(self, block: Tensor, box: Box) -> Tensor:
        """`box` names the block's experts, if there are any, and its rows."""
        return block.add(self.left[box].to(block) @ self.right[box[:-1]].to(block), alpha=self.scale)


def merged(
    weight: Tensor,
    update: Update | None,
    rounds_to_nf4: bool = False,
    is_transposed: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
) -> Tensor:
    """The weight, first rounded to NF4 if asked, plus the update. The result is on the host."""
    result = torch.empty(weight.shape, dtype=dtype)
    for box in _boxes(tuple(weight.shape)):
        block = weight[box].to(device).float()
        if rounds_to_nf4:
            block = nf4.round_trip(block, is_transposed)
        result[box] = (update.added_to(block, box) if update else block).to(dtype)
    return result


def _boxes(shape: Shape) -> Iterator[Box]:
    *experts, rows, columns = shape
    # NF4's blocks run down the rows of a transposed weight, and must stay whole.
    step = max(_BLOCK_VALUES // columns // nf4.BLOCK, 1) * nf4.BLOCK
    one_by_one = [[slice(expert, expert + 1) for expert in range(count)] for count in experts]
    return product(*one_by_one, [slice(start, start + step) for start in range(0, rows, step)])

"""An fp32 master weight that shares half of its bits with the bf16 weight that the model uses."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Master:
    """The master's bits are the weight's, moved up by 16, plus the signed remainder.

    So the weight is the nearest bf16, with ties away from zero, and an edit of the weight moves the master.
    A weight of zero is taken as exact, as the bits below it are those of NaN.

    It stands in for an fp32 tensor in checkpoints, which hold views until each is read or written.
    """

    weight: Tensor
    remainder: Tensor  # int16, on the weight's device or on the host.

    def to(self, device: Any, dtype: torch.dtype = torch.float32, **_: Any) -> Tensor:
        """The values, always as a new tensor."""
        values = self.weight.float()
        values.view(torch.int32).add_(self.remainder.to(values.device))
        return torch.where(self.weight == 0, self.weight, values, out=values).to(device, dtype)

    def copy_(self, values: Tensor) -> None:
        # Rounding a NaN whose bits are all set would carry into the sign, and leave a zero.
        bits = values.to(self.weight.device).nan_to_num(math.nan, math.inf, -math.inf).view(torch.int32)
        remainder = bits.short()
        self.weight.copy_(bits.sub_(remainder).view(torch.float32))
        self.remainder.copy_(remainder)

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    def numel(self) -> int:
        return self.weight.numel()

    def detach(self) -> "Master":
        return self

    def view(self, shape: Any) -> "Master":
        return Master(self.weight.view(shape), self.remainder.view(shape))

    def __getitem__(self, index: Any) -> "Master":
        return Master(self.weight[index], self.remainder[index])

"""The base of the packaged losses. A user's own needs only to be an `nn.Module`."""

from dataclasses import dataclass

from torch import nn


@dataclass(eq=False, kw_only=True)
class Loss(nn.Module):
    """A module whose options are its dataclass fields. It returns each row's or token's loss."""

    def __post_init__(self) -> None:
        nn.Module.__init__(self)

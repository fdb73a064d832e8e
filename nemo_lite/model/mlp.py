"""The dense MLP."""

from torch import Tensor, nn

from nemo_lite.families.layers import Mlp
from nemo_lite.model.parts import BatchContext, Parts


class GatedMlp(nn.Module):
    def __init__(self, mlp: Mlp, parts: Parts) -> None:
        super().__init__()
        self.gate_up, self.down = parts.first_linear(2 * mlp.width), parts.last_linear(mlp.width)
        self.swiglu = parts.backend.swiglu

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        return self.down(self.swiglu(self.gate_up(hidden)[0]))[0]

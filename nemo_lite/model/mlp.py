"""The dense MLP."""

from torch import Tensor, nn

from nemo_lite.families.layers import Mlp
from nemo_lite.model.parts import BatchContext, Parts


class GatedMlp(nn.Module):
    def __init__(self, mlp: Mlp, parts: Parts) -> None:
        super().__init__()
        self.gate_up, self.down = parts.first_linear(2 * mlp.width), parts.last_linear(mlp.width)
        self.glu, self.activation = parts.backend.glu, mlp.activation

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        return self.down(self.glu(self.gate_up(hidden)[0], self.activation))[0]

"""The dense MLP."""

from torch import Tensor, nn

from nemo_lite.families.layers import Mlp
from nemo_lite.model.factory import BatchContext, LayerFactory


class GatedMlp(nn.Module):
    def __init__(self, mlp: Mlp, factory: LayerFactory) -> None:
        super().__init__()
        self.gate_up, self.down = factory.first_linear(2 * mlp.width), factory.last_linear(mlp.width)
        self.glu, self.activation = factory.backend.glu, mlp.activation

    def forward(self, hidden: Tensor, context: BatchContext) -> Tensor:
        return self.down(self.glu(self.gate_up(hidden)[0], self.activation))[0]

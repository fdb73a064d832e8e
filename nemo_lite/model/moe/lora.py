"""LoRA for experts and routers."""

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region
from torch import Tensor, nn

from nemo_lite.families.table import Shape, TensorRow
from nemo_lite.model.factory import LayerFactory


class RouterAdapter(nn.Module):
    def __init__(self, weight: TensorRow, rank: int, scale: float, factory: LayerFactory) -> None:
        super().__init__()
        self.scale = scale
        self.a = factory.parameter(rank, weight.shape[1], sequence_parallel=True)
        self.b = factory.parameter(weight.shape[0], rank, sequence_parallel=True)

    def forward(self, hidden: Tensor) -> Tensor:
        return (hidden @ self.a.T).float() @ self.b.float().T * self.scale


class ExpertAdapter(nn.Module):
    """Each expert has factors of its own. `is_adapted` has an entry for each projection of one expert."""

    def __init__(
        self,
        shape: Shape,
        is_adapted: list[bool],
        splits_outputs: bool,
        rank: int,
        scale: float,
        factory: LayerFactory,
    ) -> None:
        super().__init__()
        count, outputs, inputs = shape
        self.splits_outputs, self.expert_tp = splits_outputs, factory.groups.expt_tp
        # Each projection reads only its own A's outputs. This is the scale where the two belong together.
        owners = torch.eye(len(is_adapted), dtype=factory.config.params_dtype)[:, is_adapted]
        self.owners = (scale * owners)[:, None, :, None].to(torch.cuda.current_device())
        self.a = factory.parameter(count, sum(is_adapted) * rank, inputs, allreduce=False)
        self.b = factory.parameter(count, sum(is_adapted) * outputs // len(is_adapted), rank, allreduce=False)

    def forward(self) -> tuple[Tensor, Tensor]:
        """A [experts, ranks, inputs] and B [experts, outputs, ranks], with all adapted projections' ranks."""
        a, b = self.a, self.b
        # Every slice of an expert uses the factor that is not split, so its gradient is summed over them.
        if self.splits_outputs:
            a = copy_to_tensor_model_parallel_region(a, group=self.expert_tp)
        else:
            b = copy_to_tensor_model_parallel_region(b, group=self.expert_tp)
        blocks = b.view(len(b), 1, self.owners.shape[2], -1, b.shape[2]).transpose(2, 3)
        return a, (blocks * self.owners).reshape(len(b), -1, a.shape[1]).contiguous()

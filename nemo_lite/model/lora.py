"""LoRA (Hu et al. 2021, arXiv 2106.09685), with PEFT's factors: an A and a B for each projection."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_lite.families.table import OUTPUTS, ROUTER, RankPlace, TensorRow
from nemo_lite.families.trained import TrainedModel
from nemo_lite.model.across_tp import after_split_inputs, before_split_outputs
from nemo_lite.model.factory import LayerFactory
from nemo_lite.model.low_rank import AddProduct, Narrow
from nemo_lite.model.moe.lora import ExpertAdapter, RouterAdapter

_FEW_TOKENS = 32  # With more, the layer's own product fills the GPU, and one beside it only gets in its way.


@cache
def _second_stream(device: torch.device) -> Any:
    """There is only one, as cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class Adapter(nn.Module):
    """The update of one linear layer, which may hold several projections and adapt only some of them."""

    def __init__(
        self, projections: list[TensorRow], adapted: set[str], rank: int, scale: float, factory: LayerFactory
    ) -> None:
        super().__init__()
        self.tp, self.scale, self.sequence_parallel = (
            factory.groups.tp,
            scale,
            factory.config.sequence_parallel,
        )
        self.splits_outputs, self.reads_latent = projections[0].split == OUTPUTS, projections[0].reads_latent
        # For each of the linear layer's outputs, the number of its projection among the adapted ones, or -1.
        owners: list[int] = []
        count = 0
        for row in projections:
            boxes = row.boxes(factory.ranks.layout, RankPlace(self.tp.rank()))
            owners += [count if row.name in adapted else -1] * sum(outputs for _, (outputs, _) in boxes)
            count += row.name in adapted
        _, (_, inputs) = boxes[0]
        owner = torch.tensor(owners, device=torch.cuda.current_device())
        self.places = (owner >= 0).nonzero()[:, 0], owner[owner >= 0]
        self.spread_shape = len(owners), count, rank
        # Under SP a factor that is not split sees only this rank's tokens, so its gradient is summed over TP.
        # So is that of an A which reads a latent, as it serves only this rank's heads.
        marks: dict[str, Any] = {
            "sequence_parallel": self.splits_outputs,
            "sum_gradients_across_tp_domain": self.reads_latent,
        }
        self.a = factory.parameter(count * rank, inputs, **marks)
        self.b = factory.parameter(len(self.places[0]), rank, sequence_parallel=not self.splits_outputs)
        self.held: Tensor | None = None  # While the model generates, this is `spread_b`, which cannot change.
        self.beside = _second_stream(self.a.device) if self.a.is_cuda else None

    def forward(self, linear: Callable[[Tensor], Any], inputs: Tensor) -> tuple[Tensor, None]:
        """It stands in for `linear`, which is the adapted layer's own `forward`."""
        if (
            self.beside is not None
            and len(inputs) <= _FEW_TOKENS
            and torch.cuda.is_current_stream_capturing()
        ):
            # With few tokens the narrow product is all latency, so a graph runs it beside the layer's own.
            self.beside.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.beside):
                narrow = inputs.squeeze(1) @ self.a.T
            outputs, _ = linear(inputs)
            torch.cuda.current_stream().wait_stream(self.beside)
        else:
            narrow, inputs = Narrow.apply(inputs, self.a)
            outputs, _ = linear(inputs)
        # The linear layer's exchange between TP ranks is repeated here, on values as narrow as the rank.
        if self.tp.size() > 1 and not self.reads_latent:
            across_tp = before_split_outputs if self.splits_outputs else after_split_inputs
            narrow = across_tp(narrow, self.tp, self.sequence_parallel)
        if self.held is not None:
            return outputs.flatten(0, -2).addmm_(narrow, self.held.T, alpha=self.scale).view_as(outputs), None
        return AddProduct.apply(outputs, narrow * self.scale, self.spread_b()), None

    def spread_b(self) -> Tensor:
        """Each projection reads only its own A's outputs."""
        if self.spread_shape == (len(self.b), 1, self.b.shape[1]):
            return self.b
        return self.b.new_zeros(self.spread_shape).index_put(self.places, self.b).flatten(1)


def add_adapters(gpt: Any, model: TrainedModel, factory: LayerFactory) -> None:
    adapted = {row.name for row in model.adapted}
    rank, scale = model.peft.rank, model.peft.alpha / model.peft.rank
    for path, rows in model.on_stage(factory.ranks.layout, factory.groups.pp.rank()).items():
        if not any(row.name in adapted for row in rows):
            continue
        linear = gpt.get_submodule(path.removesuffix(".weight"))
        if rows[0].target == ROUTER:
            linear.adapter = RouterAdapter(rows[0], rank, scale, factory)
        elif rows[0].expert is not None:
            is_adapted = [row.name in adapted for row in rows if row.expert == rows[0].expert]
            linear.adapter = ExpertAdapter(
                linear.shape, is_adapted, linear.splits_outputs, rank, scale, factory
            )
        else:
            linear.adapter = Adapter(rows, adapted, rank, scale, factory)
            linear.forward = partial(linear.adapter, linear.forward)

"""LoRA (Hu et al. 2021, arXiv 2106.09685), with PEFT's factors: an A and a B for each projection."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from nemo_lite.config.schema import PeftSettings
from nemo_lite.families.architecture import EMBEDDING, LM_HEAD, Architecture
from nemo_lite.families.trained import adapted_projections, saved_tensors
from nemo_lite.model.fusion import FusedLinear, fused_linears


class Adapter(nn.Module):
    """The update of one fused linear. TP splits B where it splits the outputs, and A where the inputs."""

    def __init__(
        self, fused: FusedLinear, adapted: list[str], weight: Tensor, peft: PeftSettings, config: Any, tp: Any
    ) -> None:
        super().__init__()
        self.fused, self.adapted, self.tp = fused, adapted, tp
        self.scale, self.sequence_parallel = peft.alpha / peft.rank, config.sequence_parallel
        starts, rows = {}, 0
        for index, projection in enumerate(adapted):
            outputs = sum(band.rows for band in fused.bands if band.projection == projection)
            starts[projection], rows = rows, rows + outputs
            self._add_factor(f"a{index}", weight.new_empty(peft.rank, weight.shape[1]), not fused.splits_rows)
            self._add_factor(f"b{index}", weight.new_empty(outputs, peft.rank), fused.splits_rows)
        # Where each of the linear's rows lies in the stacked B; the row after the last is zero.
        order = [
            starts[band.projection] + band.first_row + torch.arange(band.rows)
            if band.projection in starts
            else torch.full((band.rows,), rows)
            for band in fused.bands
        ]
        self.order = torch.cat(order).to(weight.device)

    def _add_factor(self, name: str, values: Tensor, is_split: bool) -> None:
        factor: Any = nn.Parameter(values)
        factor.tensor_model_parallel = is_split
        # Under SP the whole factor sees only this rank's tokens.
        factor.sum_gradients_across_tp_domain = self.sequence_parallel and not is_split
        self.register_parameter(name, factor)

    def factors(self, kind: str) -> list[Tensor]:
        return [getattr(self, f"{kind}{index}") for index in range(len(self.adapted))]

    def forward(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        narrow = self._across_tp(inputs.squeeze(1) @ torch.cat(self.factors("a")).T)
        b = nn.functional.pad(torch.block_diag(*self.factors("b")), (0, 0, 0, 1)).index_select(0, self.order)
        return _AddProduct.apply(outputs, narrow * self.scale, b)

    def _across_tp(self, narrow: Tensor) -> Tensor:
        """What the linear itself does to its inputs or outputs, done on rank-sized values."""
        if self.fused.splits_rows and self.sequence_parallel:
            return tensor_parallel.gather_from_sequence_parallel_region(narrow, group=self.tp)
        if self.fused.splits_rows:
            return tensor_parallel.copy_to_tensor_model_parallel_region(narrow, group=self.tp)
        if self.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow, group=self.tp)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(narrow, group=self.tp)


class _AddProduct(torch.autograd.Function):
    """outputs + narrow · bᵀ, written over `outputs`: no backward pass reads a linear layer's own result."""

    @staticmethod
    def forward(ctx: Any, outputs: Tensor, narrow: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(narrow, b)
        return outputs.data.squeeze(1).addmm_(narrow, b.T).unsqueeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        narrow, b = ctx.saved_tensors
        return grad, grad.squeeze(1) @ b, grad.squeeze(1).T @ narrow


def add_adapters(gpt: Any, model: Architecture, peft: PeftSettings, tp: Any) -> None:
    """Freeze the model, but for `peft.modules_to_save`, and adapt `peft.targets`."""
    gpt.requires_grad_(False)
    saved = saved_tensors(model, peft)
    if gpt.pre_process:
        gpt.embedding.requires_grad_(EMBEDDING in saved)
    if gpt.post_process:
        gpt.output_layer.requires_grad_((EMBEDDING if model.tied else LM_HEAD) in saved)
    if gpt.pre_process:  # a recomputed layer gets a backward pass only if its input needs one
        gpt.embedding.register_forward_hook(lambda _module, _inputs, output: output.requires_grad_())

    for layer in gpt.decoder.layers:
        for path, fused in fused_linears(model, tp.size()).items():
            present = {band.projection for band in fused.bands}
            if adapted := [name for name in adapted_projections(model, peft) if name in present]:
                linear = layer.get_submodule(path)
                linear.adapter = Adapter(fused, adapted, linear.weight, peft, gpt.config, tp)
                linear.register_forward_hook(_add_update)


def _add_update(linear: Any, inputs: tuple[Tensor], result: tuple[Tensor, None]) -> tuple[Tensor, None]:
    return linear.adapter(inputs[0], result[0]), None

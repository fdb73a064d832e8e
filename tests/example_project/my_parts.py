"""A loss and a callback of a user's own. `conf/` names them by `_target_`."""

from pathlib import Path

import lightning
import torch

from nemo_lite.losses import PairLogProbs


class ExponentialLoss(torch.nn.Module):
    needs_reference = True

    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = beta

    def forward(self, pairs: PairLogProbs) -> torch.Tensor:
        return torch.exp(-self.beta * (pairs.chosen_log_ratio - pairs.rejected_log_ratio))


class LossHistory(lightning.Callback):
    def __init__(self, path: str | None = None) -> None:
        self.path = path
        self.losses: list[float] = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx) -> None:
        self.losses.append(outputs["loss"].item())

    def on_train_end(self, trainer, module) -> None:
        if self.path and trainer.is_global_zero:
            Path(self.path).write_text("".join(f"{loss}\n" for loss in self.losses))

    def state_dict(self) -> dict:
        return {"losses": self.losses}

    def load_state_dict(self, state: dict) -> None:
        self.losses = state["losses"]

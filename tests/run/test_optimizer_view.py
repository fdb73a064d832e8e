"""What a callback finds on the optimizer."""

from unittest.mock import Mock

import lightning
import pytest
import torch

from tests.run.runs import preempt, train


class DropGradients(lightning.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        pieces = [each for group in optimizer.param_groups for each in group["params"]]
        self.groups, self.before = len(optimizer.param_groups), [each.clone() for each in module.parameters()]
        self.norm = torch.cat([each.grad for each in pieces]).double().norm().item()
        assert all(optimizer.state[each].keys() == {"exp_avg", "exp_avg_sq"} for each in pieces)
        for each in pieces:
            each.grad.zero_()

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.has_moved = not all(map(torch.equal, self.before, module.parameters()))
        self.logged_norm = outputs["metrics"]["grad_norm"]


@pytest.mark.parametrize(
    ("overrides", "groups"), [("precision=fp32", 2), ("precision=bf16", 2), ("peft=lora", 1)]
)
def test_a_callback_reads_and_edits_the_gradients_through_the_optimizer(tmp_path, overrides, groups):
    callback = DropGradients()
    train(tmp_path, overrides, "trainer.max_steps=2", "optim.weight_decay=0", callbacks=[callback])
    assert callback.norm == pytest.approx(callback.logged_norm, rel=1e-5) and callback.norm > 0
    assert (callback.groups, callback.has_moved) == (groups, False)


def test_lightning_never_moves_the_state_which_may_be_offloaded(tmp_path, monkeypatch):
    monkeypatch.setattr("lightning.fabric.utilities.optimizer.move_data_to_device", move := Mock())
    preempt(tmp_path, 1)
    train(tmp_path, "resume=auto")
    assert not move.called

"""DP's traffic is hidden by default. With buckets as small as a layer, that changes no step of a run."""

import lightning
import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf

from nemo_lite.config.parse import parse
from nemo_lite.engine import replicas
from nemo_lite.training import module as gpt_module
from tests.models import FAMILIES, make_model
from tests.run.runs import assert_same_run, train, validated

TWO, OFF = ("trainer.devices=2", "trainer.max_steps=4"), "parallel.overlap_grad_reduce=false"


def is_up_to_date(module):
    weights = torch.cat([each.data.flatten() for each in module.parameters() if each.requires_grad])
    dist.broadcast(first := weights.clone(), 0)
    dist.all_reduce(agree := torch.tensor(torch.equal(weights, first)).int(), dist.ReduceOp.MIN)
    return bool(agree)


class Watch(lightning.Callback):
    """It counts the sums that start within a backward pass, and the steps that put their gather off."""

    def __init__(self, is_noticed=False):
        self.is_noticed, self.early, self.stale = is_noticed, 0, 0

    def state_dict(self):
        return {"early": self.early, "stale": self.stale}

    def load_state_dict(self, state):
        vars(self).update(state)

    def setup(self, trainer, module, stage):
        replicas.BUCKET_VALUES = 1000
        if not self.is_noticed:
            gpt_module._may_read_weights = lambda _: False

    def on_train_start(self, trainer, module):
        def counted(start):
            def run(**options):
                self.early += torch._C._current_graph_task_id() != -1
                start(**options)

            return run

        for bucket in module.engine.optimizer.replicas.wrapped.bucket_groups:
            bucket.start_grad_sync = counted(bucket.start_grad_sync)

    def on_train_batch_end(self, trainer, module, *_):
        self.stale += not is_up_to_date(module)

    def on_fit_end(self, trainer, module):
        assert is_up_to_date(module)


class IdleOnOneRank(lightning.Callback):
    """In the second step, the last layer's experts get no gradient on the second rank."""

    def on_train_start(self, trainer, module):
        def cut_off(_module, _inputs, output):
            return output.detach() if trainer.global_step == trainer.global_rank == 1 else output

        module.model.model.model.layers[-1].mlp.experts.register_forward_hook(cut_off)


class FreezeForAWhile(lightning.Callback):
    def on_fit_start(self, trainer, module):
        module.model.decoder.layers[0].mlp.requires_grad_(False)

    def on_train_batch_start(self, trainer, module, *_):
        for layer, step in zip(module.model.decoder.layers, (0, 2), strict=True):
            layer.mlp.requires_grad_(trainer.global_step != step)


CASES = {
    "lora": (None, ["peft=lora", "precision=bf16", "data.micro_batch_tokens=16"], []),
    "frozen": (None, ["model.freeze=[*.k_proj.*,model.layers.0.mlp.*]", "model.recompute=full"], []),
    "experts": ("qwen2_moe", ["data.global_batch_size=1"], []),
    "idle": ("qwen3_moe", ["model.backend=transformers"], [IdleOnOneRank()]),
    "generation": (None, ["task=distill", "generate.max_new_tokens=4"], []),
}


@pytest.mark.parametrize("case", CASES)
def test_the_overlaps_change_nothing(case, tmp_path):
    family, overrides, callbacks = CASES[case]
    model = [f"model.path={make_model(tmp_path / 'model', **FAMILIES[family])}"] if family else []
    recipe = [*TWO, *model, *overrides, validated(), "trainer.val_check_interval=2"]
    train(tmp_path / "on", *recipe, callbacks=[watch := Watch(), *callbacks])
    train(tmp_path / "off", *recipe, OFF, callbacks=callbacks)
    assert watch.early > 8 and watch.stale >= 3
    assert_same_run(tmp_path / "on", tmp_path / "off", 1e-6)


def test_a_users_callback_finds_the_new_weights_and_may_freeze_them(tmp_path):
    train(tmp_path / "on", *TWO, callbacks=[watch := Watch(is_noticed=True), FreezeForAWhile()])
    train(tmp_path / "off", *TWO, OFF, callbacks=[FreezeForAWhile()])
    assert watch.early > 8 and watch.stale == 0
    assert_same_run(tmp_path / "on", tmp_path / "off", 1e-6)


class OnlyOnTheFirstRank(lightning.Callback):
    def setup(self, trainer, module, stage):
        gpt_module._may_read_weights = lambda _: trainer.is_global_zero


def test_a_callback_that_only_one_rank_has_leaves_none_waiting(tmp_path):
    train(tmp_path / "on", *TWO, "parallel.timeout_minutes=0.5", callbacks=[OnlyOnTheFirstRank()])
    train(tmp_path / "off", *TWO, OFF)
    assert_same_run(tmp_path / "on", tmp_path / "off", 1e-6)


def test_one_key_turns_both_overlaps_off_in_a_stored_config(tmp_path):
    train(tmp_path, "trainer.max_steps=1")
    stored = OmegaConf.load(tmp_path / "config.yaml")
    assert parse(stored).parallel.overlaps_gather
    assert not parse(OmegaConf.merge(stored, OmegaConf.from_dotlist([OFF]))).parallel.overlaps_gather

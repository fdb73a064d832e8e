"""`optim.moments=bf16`, across resumes and layouts."""

import lightning
import pytest
import torch

from tests.models import metric_lines
from tests.run.runs import assert_same_run, preempt, train, unbroken

BF16 = "optim.moments=bf16"


class Types(lightning.Callback):
    def on_train_end(self, trainer, module):
        self.seen = {
            each.dtype for shard in module.engine.optimizer.shards() for each in shard.moments.values()
        }


def test_a_run_resumes_to_the_bit(tmp_path):
    preempt(tmp_path, 3, BF16)
    train(tmp_path, BF16, "resume=auto", callbacks=[types := Types()])
    assert types.seen == {torch.bfloat16}
    assert_same_run(tmp_path, unbroken(BF16))


@pytest.mark.parametrize("order", [(BF16, "optim.moments=fp32"), ("optim.moments=fp32", BF16)])
def test_a_resume_may_change_it_and_the_layout(tmp_path, order):
    preempt(tmp_path, 3, order[0])
    train(tmp_path, order[1], "resume=auto", "trainer.devices=2", "parallel.gtp=2")
    ours, theirs = ([line["loss"] for line in metric_lines(each)] for each in (tmp_path, unbroken()))
    assert ours != theirs and ours == pytest.approx(theirs, rel=1e-3)


def test_a_resume_may_offload_and_a_bf16_run_keeps_every_bit_of_its_masters(tmp_path):
    preempt(tmp_path, 2, "precision=bf16")
    train(tmp_path, "precision=bf16", "resume=auto", "optim.offload=true")
    assert_same_run(tmp_path, unbroken("precision=bf16"))

"""A task's loss is a share: any split of a step's rows adds up to the same loss and gradient."""

from itertools import pairwise
from operator import itemgetter

import cloudpickle
import pytest
import torch

from nemo_lite.config.labels import LabelSpace
from tests.losses.test_options import PAIR_LOSSES
from tests.tasks.helpers import MULTI, SINGLE, map_tensors, scored, task_for, totals_of, whole_loss

CASES = [
    ("sft", {}),
    *[("dpo", {"loss": loss}) for loss in PAIR_LOSSES],
    ("dpo", {"loss": "mix", "weights": {"ipo": 0.5, "orpo": 2.0}, "ld_alpha": 0.5, "rpo_alpha": 0.7}),
    ("kto", {"desirable_weight": 2.0}),
    ("kto", {"loss": "apo_zero_unpaired"}),
    ("reward", {"center_rewards_coefficient": 0.1}),
    *[
        ("seq_cls", {"label_space": space})
        for space in (SINGLE, MULTI, LabelSpace("regression", tuple("xyz")))
    ],
]


def random_rows(name, task):
    torch.manual_seed(0)
    shape = (7, 2 if name in ("dpo", "reward") else 1, {"reward": 1, "seq_cls": 3, "sft": 3}.get(name, 2))
    label_width = 3 if name == "seq_cls" and task.problem_type != SINGLE.problem_type else 1
    return scored(
        (-5 * torch.rand(shape)).requires_grad_(),
        reference=-5 * torch.rand(shape) if task.needs_reference else None,
        counts=torch.randint(1, 9, shape[:2]),
        labels=torch.randint(0, 2, (7, label_width)),
        kl=torch.full((7,), 0.3) if task.needs_kl else None,
    )


@pytest.mark.parametrize(("name", "options"), CASES)
def test_shares_add_up(name, options):
    task = cloudpickle.loads(cloudpickle.dumps(task_for(name, **options)))
    rows = random_rows(name, task)
    whole = whole_loss(task, rows)
    for cuts in ([0, 0, 1, 4, 4, 7], range(8)):
        parts = [map_tensors(rows, itemgetter(slice(*cut))) for cut in pairwise(cuts)]
        shares = [task.loss(part, totals_of(rows)) for part in parts]
        assert all(share.requires_grad and share.shape == () for share in shares)
        torch.testing.assert_close(sum(shares), whole)
        torch.testing.assert_close(
            torch.autograd.grad(sum(shares), rows.outputs),
            torch.autograd.grad(whole, rows.outputs, retain_graph=True),
        )
    assert task.metrics(map_tensors(rows, itemgetter(slice(0)))) == {}


@pytest.mark.parametrize(("name", "options"), CASES)
def test_the_loss_never_reads_a_value_on_the_host(name, options):
    task = task_for(name, **options)
    rows = random_rows(name, task)
    # A meta tensor has no values, so whatever would wait for a GPU fails here.
    assert task.loss(map_tensors(rows, lambda tensor: tensor.to("meta")), totals_of(rows)).is_meta

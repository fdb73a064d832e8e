from math import e, exp, log

import pytest
import torch

from nemo_lite import losses
from nemo_lite.batching.targets import Targets
from nemo_lite.support.errors import NemoLiteError
from tests.tasks.helpers import MULTI, REGRESSION, SINGLE, scored, task_for, whole_loss


def sigmoid(x):
    return 1 / (1 + exp(-x))


def nll(x):
    return -log(sigmoid(x))


# One-token answers with log-ratios of 2 and -1: at beta 0.1, rewards of 0.2 and -0.1.
PAIR = scored([[[-1, 0], [-3, 0]]], reference=[[[-3, 0], [-2, 0]]])
# Answers of 4 and 2 tokens. The chosen log-ratio is 2 on its first two tokens and 4 on the rest.
LONG_PAIR = scored([[[-1, -1], [-3, 0]]], reference=[[[-3, -5], [-2, 0]]], counts=[[4, 2]])
WIN = sigmoid(0.3)


@pytest.mark.parametrize(
    ("loss", "options", "expected"),
    [
        ("sigmoid", {}, 0.5543552),
        ("hinge", {}, 0.7),
        ("ipo", {}, 4.0),
        ("sigmoid", {"beta": 0.5}, nll(1.5)),
        ("hinge", {"beta": 0.5}, 0.0),
        ("ipo", {"beta": 0.5}, (3 - 1) ** 2),
        ("exo_pair", {}, WIN * log(WIN / 0.999) + (1 - WIN) * log((1 - WIN) / 0.001)),
        ("nca_pair", {}, nll(0.2) + nll(-0.2) / 2 + nll(0.1) / 2),
        ("robust", {}, (0.9 * nll(0.3) - 0.1 * nll(-0.3)) / 0.8),
        ("bco_pair", {}, nll(0.2) + nll(0.1)),
        ("sppo_hard", {}, (2 - 5) ** 2 + (-1 + 5) ** 2),
        ("apo_zero", {}, 1 - sigmoid(0.2) + sigmoid(-0.1)),
        ("apo_down", {}, sigmoid(0.2) + 1 - sigmoid(0.3)),
        ("discopop", {"discopop_tau": 0.3}, (1 - sigmoid(1)) * nll(0.3) + sigmoid(1) * exp(-0.3)),
        ("udpo", {"label_smoothing": 0.2}, -3 * log((exp(0.3) + 0.25) / (exp(0.3) + 1))),
        ("udpo", {"label_smoothing": 0}, nll(0.3)),
        ("udpo", {}, -(1 + 0.8**0.5) / (1 - 0.8**0.5) * log((exp(0.3) + 0.8) / (exp(0.3) + 1))),
        ("sigmoid", {"f_divergence_type": "forward_kl"}, nll(0.1 * (e - exp(-2)))),
        ("sigmoid", {"f_divergence_type": "js_divergence"}, nll(0.1 * log(sigmoid(2) / sigmoid(-1)))),
        ("sigmoid", {"f_divergence_type": "alpha_divergence"}, nll(0.2 * (exp(0.5) - exp(-1)))),
        ("mix", {"weights": {"sigmoid": 1.0, "hinge": 0.5}, "beta": 0.2}, nll(0.6) + 0.5 * 0.4),
    ],
)
def test_pair_loss(loss, options, expected):
    assert whole_loss(task_for("dpo", loss, **options), PAIR).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("loss", "options", "expected"),
    [
        ("sigmoid", {}, nll(0.7)),
        ("sigmoid", {"ld_alpha": 0.25}, nll(0.4)),
        ("sigmoid", {"ld_alpha": 0}, nll(0.3)),
        ("sigmoid", {"ld_alpha": 0, "rpo_alpha": 2.0}, nll(0.3) + 2 * 2 / 4),
        ("sigmoid_norm", {}, nll(0.1 * (6 / 4 + 1 / 2))),
        ("ipo", {}, (6 / 4 + 1 / 2 - 5) ** 2),
        ("simpo", {}, nll(2 * (-0.5 + 1.5) - 0.5)),
        (
            "simpo",
            {"beta": 0.1, "simpo_gamma": 1.0, "label_smoothing": 0.1},
            0.9 * nll(-0.9) + 0.1 * nll(0.9),
        ),
        ("orpo", {}, 0.5 + 0.1 * nll(log(exp(-0.5) / (1 - exp(-0.5)) * (1 - exp(-1.5)) / exp(-1.5)))),
    ],
)
def test_pair_loss_with_answers_of_different_lengths(loss, options, expected):
    assert whole_loss(task_for("dpo", loss, **options), LONG_PAIR).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("loss", "kl"), [("kto", 0.5), ("apo_zero_unpaired", 0.0)])
def test_unpaired_loss(loss, kl):
    rows = scored([[[-1, 0]], [[-3, 0]]], reference=[[[-3, 0]], [[-2, 0]]], labels=[[1], [0]], kl=[0.5, 0.5])
    task = task_for("kto", loss, desirable_weight=2.0, undesirable_weight=3.0)
    expected = (2 * (1 - sigmoid(0.1 * (2 - kl))) + 3 * (1 - sigmoid(0.1 * (kl + 1)))) / 2
    assert whole_loss(task, rows).item() == pytest.approx(expected, rel=1e-6)
    assert task.needs_kl == (loss == "kto")


@pytest.mark.parametrize(
    ("margin", "centring", "expected"),
    [(None, None, nll(1.5)), ([[1.0]], None, nll(0.5)), (None, 0.1, nll(1.5) + 0.1 * 2.5**2)],
)
def test_bradley_terry(margin, centring, expected):
    task = task_for("reward", center_rewards_coefficient=centring)
    assert whole_loss(task, scored([[[2.0], [0.5]]], labels=margin)).item() == pytest.approx(
        expected, rel=1e-6
    )


@pytest.mark.parametrize(
    ("label_space", "outputs", "labels", "expected"),
    [
        (SINGLE, [0, log(2), log(5)], [1], -log(2 / 8)),
        (MULTI, [1, 2, -1], [1, 0, 0], (nll(1) + nll(-2) + nll(1)) / 3),
        (MULTI, [1, 2, -1], [0, 0, 0], (nll(-1) + nll(-2) + nll(1)) / 3),
        (REGRESSION, [1.5], [-0.5], 4.0),
    ],
)
def test_classification(label_space, outputs, labels, expected):
    task = task_for("seq_cls", label_space=label_space)
    assert whole_loss(task, scored([[outputs]], labels=[labels])).item() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("loss", "term", "slope"),
    [("nll", lambda x: -x, lambda x: -1), ("dft", lambda x: -x * exp(x), lambda x: -exp(x))],
)
def test_sft_takes_the_weighted_mean_over_tokens_not_rows(loss, term, slope):
    task, values, weights = task_for("sft", loss), [-4.0, -1.0, -0.5], [1.0, 2.0, 0.5]
    zeros, log_probs = torch.zeros(3, dtype=torch.long), torch.tensor(values)
    targets = Targets(zeros, zeros, zeros, zeros, torch.tensor(weights), zeros, zeros)
    terms = task.terms.of(log_probs, zeros, targets)
    rows = scored(torch.stack([terms[:1].sum(0), terms[1:].sum(0)])[:, None], counts=[[1], [2]])
    rows.weights = torch.tensor([1.0, 2.5])
    assert whole_loss(task, rows).item() == pytest.approx((term(-4) + 2 * term(-1) + 0.5 * term(-0.5)) / 3.5)
    expected = [weight * slope(value) / 3.5 for value, weight in zip(values, weights, strict=True)]
    assert task.token_gradient(rows.totals)(log_probs, targets).tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        ("orpo", {}),
        ("discopop", {}),
        ("exo_pair", {}),
        ("udpo", {"label_smoothing": 0.4}),
        ("sigmoid", {"f_divergence_type": "forward_kl"}),
    ],
)
def test_a_memorized_or_hopeless_answer_gives_a_finite_gradient(loss, options):
    rows = scored([[[0, 0], [-2000, 0]], [[-2000, 0], [0, 0]]], reference=torch.full((2, 2, 2), -1.0))
    rows.outputs.requires_grad_()
    value = whole_loss(task_for("dpo", loss, **options), rows)
    value.backward()
    assert value.isfinite() and rows.outputs.grad.isfinite().all()


def test_a_loss_works_on_its_own():
    one = torch.ones(1)
    pairs = losses.PairLogProbs(
        policy_chosen=-one, policy_rejected=-3 * one, chosen_counts=one, rejected_counts=one
    )
    assert losses.SimPOLoss(beta=1.0)(pairs).tolist() == pytest.approx([nll(1.5)])
    with pytest.raises(NemoLiteError, match="needs_reference = True"):
        losses.SigmoidLoss()(pairs)

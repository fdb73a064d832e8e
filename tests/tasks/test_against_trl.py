"""Each task on a transformers model, against TRL's and transformers' trainers: values and gradients."""

import copy
import itertools

import pytest
import torch
import transformers
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.reference_trainers import build_trainer, load_model, quiet, run_reference
from tests.tasks.helpers import MULTI, REGRESSION, SINGLE, scored, task_for, whole_loss

PAIRS = [
    {"prompt": "abc", "chosen": "defga", "rejected": "h"},
    {"prompt": "hg", "chosen": "a", "rejected": "bcde"},
    {"prompt": "ddcb", "chosen": "fe", "rejected": "ga"},
    {"prompt": "e", "chosen": "hhab", "rejected": "cf"},
    {"prompt": "fa", "chosen": "cd", "rejected": "bbbge"},
]
VOCABULARY = {token: index for index, token in enumerate(["<pad>", "<eos>", *"abcdefgh"])}


def save_model(folder, label_space=None):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
        num_labels=len(label_space.names) if label_space else 1,
    )
    model = transformers.LlamaForSequenceClassification if label_space else transformers.LlamaForCausalLM
    letters = Tokenizer(models.WordLevel(VOCABULARY, unk_token="<pad>"))
    letters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="<pad>", eos_token="<eos>"
    )
    with quiet():
        model(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    return folder


def tokens(text, end=True):
    return torch.tensor([[VOCABULARY[letter] for letter in text] + [1] * end])


def target_log_probs(model, prompt, answer):
    ids = tokens(prompt + answer)
    log_probs = model(ids).logits[0, :-1].log_softmax(-1)
    return log_probs.gather(1, ids[0, 1:, None])[len(prompt) - 1 :, 0]


def two_sums(model, rows, columns):
    sums = []
    for row in rows:
        shortest = min(len(row[column]) + 1 for column in columns)
        for column in columns:
            log_probs = target_log_probs(model, row["prompt"], row[column])
            sums += [log_probs[:shortest].sum(), log_probs[shortest:].sum()]
    return torch.stack(sums).view(len(rows), len(columns), 2)


def score(name, model, reference, rows, label_space=None):
    """The trainer's part, one sequence at a time."""
    if name == "reward":
        sides = [
            [model(tokens(r["prompt"] + r[side])).logits for side in ("chosen", "rejected")] for r in rows
        ]
        return scored(torch.stack([torch.cat(pair) for pair in sides]), labels=[[r["margin"]] for r in rows])
    if name == "seq_cls":
        labels = [[i in r["label"] for i in range(3)] if label_space is MULTI else [r["label"]] for r in rows]
        return scored(torch.stack([model(tokens(r["text"], end=False)).logits for r in rows]), labels=labels)
    columns = ("chosen", "rejected") if name == "dpo" else ("completion",)
    counts = [[len(row[column]) + 1 for column in columns] for row in rows]
    if name == "sft":  # Its terms are the loss, the log-probability and the hits.
        sums = two_sums(model, rows, columns).sum(2)
        return scored(torch.stack([-sums, sums, torch.zeros_like(sums)], 2), counts=counts)
    labels = kl = None
    with torch.no_grad():
        reference_sums = two_sums(reference, rows, columns)
        if name == "kto":
            labels = [[row["label"]] for row in rows]
            joined = [row | {"completion": rows[i - 1]["completion"]} for i, row in enumerate(rows)]
            log_ratios = two_sums(model, joined, columns) - two_sums(reference, joined, columns)
            kl = log_ratios.sum(-1).mean().clamp(min=0).expand(len(rows))
    return scored(two_sums(model, rows, columns), reference_sums, counts, labels, kl)


def assert_same_loss_and_gradients(ours, theirs, model):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)
    gradients = [
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for loss in (ours, theirs)
    ]
    ours, theirs = (torch.nn.utils.parameters_to_vector(gradient) for gradient in gradients)
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.fixture(scope="module")
def dpo(tmp_path_factory):
    """TRL's trainer with a policy that has moved off its reference, TRL's batch, and our numbers for it."""
    folder = save_model(tmp_path_factory.mktemp("dpo"))
    with quiet():
        trainer = build_trainer(
            "dpo", folder, PAIRS, output_dir=folder, per_device_train_batch_size=len(PAIRS)
        )
    with torch.no_grad():
        for parameter in trainer.model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return (
        trainer,
        next(iter(trainer.get_train_dataloader())),
        score("dpo", trainer.model, trainer.ref_model, PAIRS),
    )


SMOOTHED = {"label_smoothing": 0.2}
MARGIN_LOSSES = {"sigmoid": {}, "sigmoid_norm": {}, "hinge": {}, "ipo": {}, "discopop": {"discopop_tau": 0.2}}
MARGIN_LOSSES |= {"exo_pair": SMOOTHED, "robust": SMOOTHED, "udpo": SMOOTHED}
DIVERGENCES = [
    *(
        {"f_divergence_type": name}
        for name in ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
    ),
    *({"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": alpha} for alpha in (0.2, 1.0)),
]


@pytest.mark.parametrize("ld_alpha", [None, 0.3])
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        *((loss, options | f) for loss, options in MARGIN_LOSSES.items() for f in DIVERGENCES),
        *((loss, {}) for loss in ("nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")),
        ("udpo", {"label_smoothing": 0.0}),
        ("mix", {"weights": {"robust": 1.0, "hinge": 0.5, "bco_pair": 0.2}, **SMOOTHED}),
        ("sigmoid", {"rpo_alpha": 0.7}),
    ],
)
def test_pair_loss(dpo, loss, options, ld_alpha, monkeypatch):
    trainer, batch, rows = dpo
    options = options | {"beta": 0.3, "ld_alpha": ld_alpha}
    task = task_for("dpo", loss, **options)
    weights = dict(options.pop("weights", {loss: 1.0}))
    if "rpo_alpha" in options:
        weights["sft"] = options.pop("rpo_alpha")
    for key, value in (
        options | {"loss_types": list(weights), "loss_weights": list(weights.values())}
    ).items():
        monkeypatch.setattr(trainer.args if key == "discopop_tau" else trainer, key, value)
    assert_same_loss_and_gradients(
        whole_loss(task, rows), trainer.compute_loss(trainer.model, batch), trainer.model
    )

    metrics, logged = task.metrics(rows), trainer._metrics["train" if trainer.model.training else "eval"]
    for ours, theirs in {
        "reward_chosen": "chosen",
        "reward_margin": "margins",
        "accuracy": "accuracies",
    }.items():
        assert metrics[ours] == pytest.approx(logged[f"rewards/{theirs}"][-1], abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_reference_free_loss(loss, tmp_path):
    from trl.experimental import cpo, orpo

    save_model(tmp_path)
    arguments = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "activation_checkpointing": False}
    arguments |= {"remove_unused_columns": False, "report_to": "none"}
    if loss == "simpo":
        options = {"beta": 2.0, "simpo_gamma": 0.8, **SMOOTHED}
        task = task_for("dpo", loss, rpo_alpha=0.6, **options)
        build, config = cpo.CPOTrainer, cpo.CPOConfig(loss_type=loss, cpo_alpha=0.6, **options, **arguments)
    else:
        task = task_for("dpo", loss, beta=0.4)
        build, config = orpo.ORPOTrainer, orpo.ORPOConfig(beta=0.4, **arguments)
    with quiet():
        model, tokenizer = load_model("dpo", tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
        trainer = build(model, config, train_dataset=Dataset.from_list(PAIRS), processing_class=tokenizer)
    theirs, _ = trainer.get_batch_loss_metrics(model, trainer.data_collator(list(trainer.train_dataset)))
    ours = score("dpo", model, model, PAIRS)
    if task.needs_prompt:
        prompts = torch.stack(
            [target_log_probs(model, row["prompt"][0], row["prompt"][1:])[:-1].sum() for row in PAIRS]
        )
        third = torch.stack([prompts, torch.zeros_like(prompts)], 1)[..., None]
        ours.outputs = torch.cat([ours.outputs, third], 2)
        ours.prompt_counts = torch.tensor([len(row["prompt"]) - 1.0 for row in PAIRS])
    assert_same_loss_and_gradients(task.loss(ours, ours.totals), theirs, model)


def labelled(labels):
    return [
        {"text": row["prompt"] + row["chosen"], "label": label}
        for row, label in zip(PAIRS, labels, strict=True)
    ]


ANSWERS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
UNPAIRED = [row | {"label": index != 1} for index, row in enumerate(ANSWERS)]
KTO_OPTIONS = {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.5}
MARGINS = [row | {"margin": index / 4} for index, row in enumerate(PAIRS)]


@pytest.mark.parametrize(
    ("name", "loss", "options", "rows", "label_space", "clip_grad"),
    [
        ("sft", None, {}, ANSWERS, None, None),
        ("dpo", "ipo", {"beta": 0.3, "ld_alpha": 0.5}, PAIRS, None, 1.0),
        ("kto", "kto", KTO_OPTIONS, UNPAIRED, None, 1.0),
        ("kto", "apo_zero_unpaired", KTO_OPTIONS, UNPAIRED, None, 1.0),
        ("reward", None, {"center_rewards_coefficient": 0.1}, MARGINS, REGRESSION, 1.0),
        ("seq_cls", None, {}, labelled([0, 2, 1, 1, 0]), SINGLE, 1.0),
        ("seq_cls", None, {}, labelled([[], [0, 2], [1], [2], [0, 1]]), MULTI, 1.0),
        ("seq_cls", None, {}, labelled([0.5, -1.0, 2.0, 0.0, 1.5]), REGRESSION, 1.0),
    ],
)
def test_four_steps_over_two_epochs(name, loss, options, rows, label_space, clip_grad, tmp_path):
    save_model(tmp_path, label_space)
    optim = {"lr": 1e-2, "weight_decay": 0.1, "eps": 1e-3}
    trl_options = options | ({"loss_type": loss} if loss else {})
    losses, norms, weights = run_reference(
        name, tmp_path, rows, global_batch_size=3, steps=4, clip_grad=clip_grad, **optim, **trl_options
    )

    task = task_for(name, loss, label_space, **options)
    with quiet():
        model = load_model(name, tmp_path)
    reference = copy.deepcopy(model)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **optim)
    assert len(losses) == 4
    kl = []
    for batch, their_loss, their_norm in zip(itertools.cycle([rows[:3], rows[3:]]), losses, norms):
        numbers = score(name, model, reference, batch, label_space)
        kl.append(task.metrics(numbers).get("kl"))
        value = whole_loss(task, numbers)
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip_grad or torch.inf)
        assert (value.item(), norm.item()) == pytest.approx((their_loss, their_norm), rel=2e-5)
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), weights)
    assert loss != "kto" or max(kl) > 0.01, "the clamp hid the KL term"

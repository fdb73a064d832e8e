"""A distillation's second step has the loss and gradients of TRL's trainer and of float64, on every rank."""

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

from nemo_lite.hf import nf4
from tests.models import FAMILIES, make_model, train, write_rows
from tests.online.checks import ROWS, recipe, records_fixture
from tests.reference_trainers import quiet
from tests.test_layouts import MODELS, OPTIONS

TEMPERATURE = 1.3
OWN = {"0": "loss.beta=0", "0.3": "loss.beta=0.3", "1": "", "transformers": "model.backend=transformers"}
OWN |= {"given": "task.on_policy=0", "half": "task.on_policy=0.5", "small": "model.teacher_quantize=nf4"}
TEACHERS = FAMILIES | {
    "wide": {"hidden_size": 128, "num_hidden_layers": 5},
    "longer": {"vocab_size": 330},
    "phi": {"model_type": "phi"},  # It runs on transformers' layers, and its output layer has a bias.
    "adapter": {},
}
MODELS = MODELS | {"padding": {"vocab_size": 300}}
# The student's words, and then the teacher's.
CASES = {
    1: [
        *("0 given / wide", "0.3 half lora / gemma4_text", "1 / granitemoe", "1 half transformers / longer"),
        *("0.3 given gemma4_text / phi", "1 padding / wide", "0 given small / wide", "1 given / adapter"),
    ],
    2: [
        *(
            "0.3 half sp / longer",
            "1 given tp padding / wide",
            "0 half cp tied / wide",
            "1 gtp lora / longer",
        ),
        *("0.3 given pp / wide", "1 half ep / qwen3_moe", "0 given qwen3_moe ep / wide"),
    ],
    4: ["0.3 half sp gtp / longer", "1 given vpp five dp / wide"],
}


def config_of(case, ranks, folder):
    words, (kind,) = (part.split() for part in case.split("/"))
    teacher = make_model(folder / "teacher", seed=1, **TEACHERS[kind])
    if kind == "adapter":
        given = [f"model.path={teacher}", f"data.train={write_rows(folder / 'own.jsonl', ROWS)}", "peft=lora"]
        train(folder / "tuned", *given, "trainer.max_steps=2", "optim.lr=1e-2")
        teacher = folder / "tuned" / "adapter"
    overrides = " ".join((OPTIONS | OWN).get(word, "") for word in words).split()
    overrides += [f"trainer.devices={ranks}", f"model.teacher={teacher}", f"loss.temperature={TEMPERATURE}"]
    overrides += ["generate.max_new_tokens=9"] * ("given" not in words)
    model = {key: value for word in words for key, value in MODELS.get(word, {}).items()}
    return recipe(folder, ["task=distill", *overrides], **model)


records = records_fixture(config_of)


def load_teacher(record, case, dtype):
    folder = record.folder / ("tuned/hf" if "adapter" in case else "teacher")
    teacher = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    )
    for name, weight in teacher.named_parameters():
        if "small" in case and name.endswith("_proj.weight"):
            weight.data = nf4.round_trip(weight.data.float(), False).to(dtype)
    return teacher.requires_grad_(False)


def in_float64(record, case, beta):
    student, teacher = record.model(2, torch.float64), load_teacher(record, case, torch.float64)
    size, losses, agreements = min(student.config.vocab_size, teacher.config.vocab_size), [], []
    for (sequence,) in (example.sequences for example in record.examples):
        tokens, sources = torch.tensor(sequence.tokens).long()[None], np.flatnonzero(sequence.is_target) - 1
        p, q = (
            (model(given).logits[0, sources, :size].double() / TEMPERATURE).softmax(1)
            for model, given in (
                (student, tokens),
                (teacher, tokens.clamp(max=teacher.config.vocab_size - 1)),
            )
        )
        m = {0: p, 1: q}.get(beta, beta * q + (1 - beta) * p)
        own, theirs = ((each * (each / m).log()).sum(1) for each in (p, q))
        losses.append(own + theirs if beta in (0, 1) else (1 - beta) * own + beta * theirs)
        agreements.append(p.argmax(1) == q.argmax(1))
    (loss := torch.cat(losses).mean()).backward()
    return student, loss.item(), torch.cat(agreements).double().mean().item()


def by_trl(record, case, beta):
    student, sequences = record.model(2), [example.sequences[0] for example in record.examples]
    options = {"use_cpu": True, "bf16": False, "report_to": "none", "activation_checkpointing": False}
    trainer = trl.DistillationTrainer(
        student,
        teacher_model=load_teacher(record, case, torch.float32),
        args=trl.DistillationConfig(record.folder / "trl", beta=beta, temperature=TEMPERATURE, **options),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=transformers.AutoTokenizer.from_pretrained(record.folder / "model"),
    )
    tokens, is_target, mask = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(column(each)).long() for each in sequences], True)
        for column in (lambda each: each.tokens, lambda each: each.is_target, lambda each: each.tokens >= 0)
    )
    inputs = {"prompt_ids": tokens[:, :1], "prompt_mask": mask[:, :1], "completion_ids": tokens[:, 1:]}
    inputs |= {"completion_mask": mask[:, 1:], "tool_mask": is_target[:, 1:]}
    loss = trainer._compute_loss(student, inputs, is_target.sum())[0]
    loss.backward()
    return student, loss.item()


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks in CASES for case in CASES[ranks]])
def test_the_step_is_trls_and_that_of_float64(records, ranks, case):
    record, beta = records(ranks, case), float(case.split()[0])
    assert len(record.examples) == 4
    assert len(record.lines) == (0 if "given" in case else 2 if "half" in case else 4)
    for line in record.lines:
        assert line["prompt_ids"] + line["completion_ids"] in [
            each.sequences[0].tokens.tolist() for each in record.examples
        ]
    student, loss, agreement = in_float64(record, case, beta)
    record.assert_gradients(student)
    assert (record.metrics["loss"], record.metrics["agreement"]) == pytest.approx((loss, agreement), rel=1e-5)
    if "longer" not in case and "padding" not in case:  # TRL needs vocabularies of one size.
        with quiet():
            student, loss = by_trl(record, case, beta)
        record.assert_gradients(student)
        assert record.metrics["loss"] == pytest.approx(loss, rel=1e-5)

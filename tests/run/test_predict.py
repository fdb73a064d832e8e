import csv
import json

import pytest
import torch
import transformers

from nemo_lite import NemoLiteError, load_config
from nemo_lite.cli import main
from nemo_lite.commands.supervisor import predict
from tests.models import make_model, train, write_rows

TEXTS = [
    "Is it open?",
    "Go!",
    "The box is red, and the lid,\nwhich is blue, lies beside it.",
    "Why?",
    "Sit down now!",
]
LABELS = ["question", "command", "command", "question", "command"]


def trained(folder, task, *overrides):
    base = make_model(folder / "base")
    steps = ["trainer.max_steps=2", "data.global_batch_size=4", "optim.lr=1e-3"]
    return train(folder / "run", f"task={task}", f"model.path={base}", *steps, *overrides).hf_dir


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("classifier"), "seq_cls")


@pytest.fixture(scope="module")
def reward_model(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("reward"), "reward")


def predicted(folder, model, rows, *overrides):
    file = write_rows(folder / "rows.jsonl", rows) if isinstance(rows, list) else rows
    given = [f"model.path={model}", f"data.test={file}", f"output_dir={folder / 'out'}"]
    predict(load_config(["trainer.accelerator=cpu", *given, *overrides]))
    return [json.loads(line) for line in (folder / "out/predictions.jsonl").read_text().splitlines()]


def transformers_logits(folder, texts, ends_in_eos=False):
    """Of one padded batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    batch = tokenizer(
        [text + tokenizer.eos_token * ends_in_eos for text in texts], padding=True, return_tensors="pt"
    )
    with torch.no_grad():
        return model(**batch).logits, model.config


def scores_of(lines):
    return torch.tensor([list(line["scores"].values()) for line in lines])


@pytest.mark.parametrize(
    "layout",
    [
        "data.global_batch_size=2",
        "data.padding_free=false task=seq_cls",
        "trainer.devices=4 parallel.tp=2 parallel.cp=2",
        "trainer.devices=4 parallel.pp=2 data.global_batch_size=4 data.micro_batch_size=1",
        "trainer.devices=2 parallel.gtp=2",
    ],
)
def test_a_classifier_scores_as_in_transformers(tmp_path, classifier, layout):
    rows = [{"id": i, "text": TEXTS[i], "label": LABELS[i]} for i in range(len(TEXTS))]
    lines = predicted(tmp_path, classifier, rows, *layout.split())
    logits, config = transformers_logits(classifier, TEXTS)
    assert [{key: line[key] for key in rows[0]} for line in lines] == rows
    assert [line["prediction"] for line in lines] == [config.id2label[i] for i in logits.argmax(-1).tolist()]
    torch.testing.assert_close(scores_of(lines), logits.softmax(-1))

    metrics = json.loads((tmp_path / "out/metrics.jsonl").read_text())
    labels = torch.tensor([config.label2id[label] for label in LABELS])
    assert metrics["test_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-5
    )
    assert metrics["test_accuracy"] == pytest.approx((logits.argmax(-1) == labels).float().mean().item())


@pytest.mark.parametrize(
    ("labels", "activation"), [([0.5, -1.5], lambda x: x), ([["a"], ["a", "b"]], torch.sigmoid)]
)
def test_regression_and_several_labels(tmp_path, labels, activation):
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=False)]
    model = trained(tmp_path, "seq_cls", f"data.train={write_rows(tmp_path / 'train.jsonl', rows)}")
    lines = predicted(tmp_path, model, [{"text": text} for text in TEXTS])
    torch.testing.assert_close(scores_of(lines), activation(transformers_logits(model, TEXTS)[0]))
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_a_reward_model_scores_pairs_and_single_answers(tmp_path, reward_model):
    expected = transformers_logits(reward_model, [f"Say: {text}" for text in TEXTS], ends_in_eos=True)[0]
    singles = predicted(tmp_path, reward_model, [{"prompt": "Say: ", "completion": text} for text in TEXTS])
    torch.testing.assert_close(torch.tensor([line["prediction"] for line in singles]), expected[:, 0])

    (tmp_path / "pairs").mkdir()
    pairs = [{"prompt": "Say: ", "chosen": TEXTS[i], "rejected": TEXTS[i + 1]} for i in (0, 2)]
    lines = predicted(tmp_path / "pairs", reward_model, pairs)
    torch.testing.assert_close(scores_of(lines), expected[:4].view(2, 2))
    accuracy = json.loads((tmp_path / "pairs/out/metrics.jsonl").read_text())["test_accuracy"]
    assert accuracy == [line["prediction"] for line in lines].count("chosen") / 2


def test_no_row_and_no_column_is_lost(tmp_path, classifier):
    with open(tmp_path / "rows.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [["text", "prediction", "input_prediction"], *([t, "a", "b"] for t in TEXTS)]
        )
    lines = predicted(tmp_path, classifier, tmp_path / "rows.csv", "data.max_length=20")
    assert [line["text"] for line in lines] == TEXTS
    assert all((line["input_input_prediction"], line["input_prediction"]) == ("a", "b") for line in lines)
    long = lines.pop(2)
    assert long["prediction"] is long["scores"] is None and "more than 20 tokens" in long["left_out"]
    logits, _ = transformers_logits(classifier, [line["text"] for line in lines])
    torch.testing.assert_close(scores_of(lines), logits.softmax(-1))


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("optim.lr=1e-4", "no use for optim.lr"),
        ("peft=lora", "peft.name"),
        ("data.train=rows.jsonl", "no use for data.train"),
        ("trainer.max_steps=3", "no use for trainer.max_steps"),
        ("checkpoint.keep_last=1", "no use for checkpoint.keep_last"),
        ("callbacks=early_stopping", "no use for callbacks.early_stopping"),
        ("logger=csv", "no use for logger"),
        ("resume=auto", "no use for resume"),
        ("model.random_init=true", "no use for model.random_init"),
        ("task=reward", "is a model of task=seq_cls"),
        ("data.test=null", "Set data.test"),
    ],
)
def test_what_it_would_ignore_is_refused(tmp_path, classifier, override, said):
    with pytest.raises(NemoLiteError, match=said):
        predicted(tmp_path, classifier, [{"text": "Go!"}], override)
    assert not (tmp_path / "out").exists()


def test_a_model_without_a_head_is_refused(tmp_path):
    with pytest.raises(NemoLiteError, match="has no head"):
        predicted(tmp_path, make_model(tmp_path / "model"), [{"text": "Go!"}], "task=seq_cls")


def test_the_command_never_writes_into_another_runs_folder(tmp_path, classifier, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "Go!"}])
    command = ["predict", "trainer.accelerator=cpu", f"model.path={classifier}", f"data.test={rows}"]
    assert main(command) == 0
    (folder,) = tmp_path.glob("runs/predict-*")
    assert main(["predict", "--config-path", str(folder), "output_dir=again"]) == 0
    assert (folder / "predictions.jsonl").read_text() == (tmp_path / "again/predictions.jsonl").read_text()
    for taken in (folder, classifier.parent):
        assert main([*command, f"output_dir={taken}"]) == 1
        assert "holds another run" in capfd.readouterr().err
    assert not (classifier.parent / "predictions.jsonl").exists()

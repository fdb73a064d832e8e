"""Small inputs on which trainers are known to go wrong, through the real training path."""

import json
import math

import lightning
import pytest
import torch
import transformers
from safetensors.torch import load_file

from nemo_lite import NemoLiteError
from tests.models import make_model, metric_lines, train, write_rows
from tests.parity import GradientRecorder

ONE_STEP = ("trainer.max_steps=1", "checkpoint.keep_last=0", "data.shuffle=false")
FORMS = ["data.padding_free=true", "data.padding_free=false"]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Seen(lightning.Callback):
    """The first step as the model got it, and what the model made of it before training."""

    def on_train_batch_start(self, trainer, module, step, index):
        if trainer.global_step == 0:
            self.step, self.outputs = step, module.engine.score(step)

    @property
    def targets(self):
        return [token for batch in self.step.micro_batches for token in batch.targets.tokens.tolist()]

    @property
    def tokens(self):
        (batch,) = self.step.micro_batches
        return batch.tokens.tolist()[: self.step.tokens]


def run(folder, model, rows, *overrides, callbacks=()):
    folder.mkdir(exist_ok=True)
    data, seen = write_rows(folder / "rows.jsonl", rows), Seen()
    recipe = [f"model.path={model}", f"data.train={data}", *ONE_STEP, *overrides]
    return train(folder / "run", *recipe, callbacks=[seen, *callbacks]), seen


def token_losses(model, ids):
    ids = torch.tensor([ids])
    return torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny") / "model")


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    """SmolLM2's tokenizer on a tiny model."""
    folder = make_model(
        tmp_path_factory.mktemp("smol") / "model", vocab_size=49152, eos_token_id=2, hidden_size=16
    )
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("rows_at_once", [1, 2])
def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches(tiny, rows_at_once, tmp_path):
    rows = [{"prompt": [5], "completion": [6]}, {"prompt": [7], "completion": [8, 9, 10]}]
    recorder = GradientRecorder()
    result, _ = run(tmp_path, tiny, rows, f"data.micro_batch_size={rows_at_once}", callbacks=[recorder])
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    one, three = token_losses(model, [5, 6]), token_losses(model, [7, 8, 9, 10])
    (expected := (one.sum() + three.sum()) / 4).backward()
    assert abs(expected - (one.mean() + three.mean()) / 2) > 1e-2
    assert result.metrics["loss"] == pytest.approx(expected.item(), rel=1e-6)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(recorder.gradients[name], parameter.grad)


def test_packed_sequences_do_not_see_each_other(tiny, tmp_path):
    second = {"prompt": [8], "completion": [9]}
    (_, before), (_, after) = (
        run(tmp_path / str(token), tiny, [{"prompt": [5], "completion": [token, 7]}, second])
        for token in (6, 60)
    )
    (batch,) = before.step.micro_batches
    assert batch.tokens[:5].tolist() == [5, 6, 7, 8, 9]
    assert batch.positions[:5].tolist() == [0, 1, 2, 0, 1]
    assert list(zip(batch.targets.sources.tolist(), before.targets, strict=True)) == [(0, 6), (1, 7), (3, 9)]
    assert torch.equal(before.outputs[1], after.outputs[1])
    assert not torch.equal(before.outputs[0], after.outputs[0])


def test_a_space_that_merges_into_the_answer_is_trained_with_it(smol, tmp_path):
    _, seen = run(tmp_path, smol, [{"prompt": "Colour: ", "completion": "blue"}])
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    assert seen.targets == [*tokenizer.encode(" blue"), tokenizer.eos_token_id]


@pytest.mark.parametrize(
    "row", [{"text": "hi"}, {"messages": [{"role": r, "content": "hi"} for r in ("user", "assistant")]}]
)
def test_one_bos(tiny, row, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    _, seen = run(tmp_path, tiny, [row], f"data.chat_template={template}")
    assert seen.tokens[0] == 257 and seen.tokens.count(257) == 1


def test_an_eos_that_is_also_the_pad_id_is_a_target_once(tmp_path):
    model = make_model(tmp_path / "model", pad_token_id=2, eos_token_id=2)
    rows = [{"prompt": [10], "completion": [11, 2]}]
    result, seen = run(tmp_path, model, rows, "data.padding_free=false", "data.pad_seq_length_to_mult=5")
    assert len(seen.step.micro_batches[0].tokens) == 5 and seen.targets == [11, 2]
    expected = token_losses(transformers.AutoModelForCausalLM.from_pretrained(model), [10, 11, 2]).mean()
    assert result.metrics["loss"] == pytest.approx(expected.item(), rel=1e-6)


def test_a_row_whose_answer_is_cut_off_is_left_out(tiny, tmp_path, capsys):
    long, short = {"prompt": [5] * 40, "completion": [6] * 3}, {"prompt": [5], "completion": [6]}
    limit = "data.max_length=32", "data.overlong=truncate"
    result, seen = run(tmp_path / "a", tiny, [long, short], *limit)
    assert seen.targets == [6] and 0 < result.metrics["loss"] < math.inf
    assert "1 of 2 rows left out" in capsys.readouterr().err
    with pytest.raises(NemoLiteError, match="no usable row"):
        run(tmp_path / "b", tiny, [long], *limit)


def test_every_turn_of_a_row_is_trained_in_one_step_though_the_template_rewrites_it(smol, tmp_path):
    import trl

    turns = [
        ("user", "QUESTION"),
        ("assistant", "<think>\nhmm\n</think>\n\nfirst"),
        ("user", "AGAIN"),
        ("assistant", "second"),
    ]
    row = {"messages": [{"role": role, "content": content} for role, content in turns]}
    template = f"data.chat_template={trl.__path__[0]}/chat_templates/qwen3.jinja"
    result, _ = run(tmp_path, smol, [row], template, "data.global_batch_size=1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/hf")
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(smol), []
    for index, reply in (1, turns[1][1]), (3, "<think>\n\n</think>\n\nsecond"):
        prompt = tokenizer.apply_chat_template(row["messages"][:index], add_generation_prompt=True)[
            "input_ids"
        ]
        losses.append(token_losses(model, prompt + tokenizer.encode(reply + "<|im_end|>"))[len(prompt) - 1 :])
    assert result.metrics["loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


@pytest.mark.parametrize("layout", [*FORMS, "trainer.devices=2 parallel.cp=2"])
def test_a_classifier_pools_the_last_token_even_if_it_is_the_pad_id(layout, tmp_path):
    model = make_model(tmp_path / "model", head=2, pad_token_id=258)
    config = json.loads((model / "tokenizer_config.json").read_text())
    eos = config["pad_token"] = config["eos_token"]
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    rows = [{"text": f"a{eos}b{eos}", "label": 0}, {"text": "a longer row than that", "label": 1}]
    result, _ = run(tmp_path, model, rows, "task=seq_cls", "optim.lr=0", *layout.split())

    tokenizer = transformers.AutoTokenizer.from_pretrained(result.hf_dir)
    exported = transformers.AutoModelForSequenceClassification.from_pretrained(result.hf_dir)
    texts = [row["text"] for row in rows]
    last = [exported.model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, -1] for text in texts]
    logits = exported.score(torch.stack(last))
    assert result.metrics["loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, torch.arange(2)).item(), rel=1e-5
    )
    torch.testing.assert_close(exported(**tokenizer(texts, padding=True, return_tensors="pt")).logits, logits)
    torch.testing.assert_close(exported(**tokenizer(texts[0], return_tensors="pt")).logits, logits[:1])


def test_kto_joins_no_row_to_its_own_answer_and_its_kl_ignores_the_split(tiny, tmp_path):
    rows = [{"prompt": [10 + i], "completion": [20 + i, 30], "label": True} for i in range(3)]
    kls = []
    for size in (1, 3):
        overrides = "task=kto", f"data.micro_batch_size={size}", "trainer.max_steps=3", "optim.lr=1e-3"
        result, seen = run(tmp_path / str(size), tiny, rows, *overrides)
        kls.append([line["kl"] for line in metric_lines(result.output_dir)])
        if size == 1:
            joined = sorted(batch.tokens[:2].tolist() for batch in seen.step.extra.micro_batches)
            assert joined == [[10, 22], [11, 20], [12, 21]]
    assert kls[0] == pytest.approx(kls[1], rel=1e-4, abs=1e-5) and kls[0][-1] > 0.1


def test_a_vocabulary_that_tp_does_not_divide(tmp_path):
    model = make_model(tmp_path / "model", vocab_size=101, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    result, _ = run(
        tmp_path, model, [{"prompt": [5], "completion": [100, 50, 64]}], "trainer.devices=2", "parallel.tp=2"
    )
    expected = token_losses(transformers.AutoModelForCausalLM.from_pretrained(model), [5, 100, 50, 64]).mean()
    assert result.metrics["loss"] == pytest.approx(expected.item(), rel=1e-6)
    exported = load_file(result.hf_dir / "model.safetensors")
    assert len(exported["lm_head.weight"]) == len(exported["model.embed_tokens.weight"]) == 101


def test_the_export_stops_at_the_end_of_turn_token_that_it_was_trained_on(tmp_path):
    model = make_model(tmp_path / "model")
    template = (model / "chat_template.jinja").rename(tmp_path / "template.jinja")  # now it is a base model
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    overrides = f"data.chat_template={template}", "trainer.max_steps=25", "optim.lr=5e-3"
    result, _ = run(tmp_path, model, [{"messages": messages}], *overrides)
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.hf_dir)
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")
    output = transformers.AutoModelForCausalLM.from_pretrained(result.hf_dir).generate(
        **prompt, max_new_tokens=9
    )
    assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == "yo<|im_end|>"
    assert transformers.AutoTokenizer.from_pretrained(model).eos_token != tokenizer.eos_token == "<|im_end|>"


def test_empty_answers_and_empty_label_lists_train(tiny, tmp_path):
    _, seen = run(tmp_path / "dpo", tiny, [{"prompt": "q", "chosen": "", "rejected": "x"}], "task=dpo")
    assert seen.targets == [258, ord("x"), 258]
    rows = [{"text": "a", "labels": []}, {"text": "b", "labels": ["x", "y"]}]
    result, seen = run(tmp_path / "cls", tiny, rows, "task=seq_cls")
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        seen.outputs[:, 0], torch.tensor([[0.0, 0], [1, 1]])
    )
    assert result.metrics["loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize("task", ["dpo", "kto", "reward", "seq_cls"])
def test_validation_does_not_depend_on_the_layout_and_the_sample_is_learnt(task, tmp_path):
    recipe = f"task={task}", "trainer.max_steps=3", "data.global_batch_size=14", "checkpoint.keep_last=0"
    one = train(tmp_path / "one", *recipe)
    two = train(
        tmp_path / "two", *recipe, "trainer.devices=2", "data.padding_free=false", "data.micro_batch_size=5"
    )
    first, last = metric_lines(one.output_dir, "val_loss")
    assert last["val_loss"] < 0.95 * first["val_loss"]
    assert metric_lines(two.output_dir, "val_loss")[-1] == pytest.approx(last, rel=1e-3, abs=1e-4)

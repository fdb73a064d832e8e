"""`predict` and `chat` with a language model, against transformers' generation of each row alone."""

import functools
import io
import json
import math
import re
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from nemo_lite import NemoLiteError, load_config, predict
from nemo_lite.cli import main
from nemo_lite.commands.inference import replier
from nemo_lite.commands.inference.chat import _Printer
from nemo_lite.commands.inference.reply_log import ReplyLog
from nemo_lite.config.schema import ModelSettings
from nemo_lite.data.prompts import Question
from nemo_lite.generation import on_transformers
from nemo_lite.generation.requests import Reply
from nemo_lite.hf import language_model, nf4
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.console import printable
from tests.any_model.families import make_family
from tests.data.tokens.helpers import Project, edit_json, trl_template
from tests.models import make_model, train, write_rows

QUESTIONS = ["Hi", "What lies beside the red box?", "Why?", "Say two words, please.", "Go on"]
CHATS = [{"id": i, "messages": [{"role": "user", "content": text}]} for i, text in enumerate(QUESTIONS)]
SAMPLED = ("generate.temperature=1.5", "generate.top_p=0.9", "generate.samples=3")
LIMIT = 12
THEIRS = "model.backend=transformers"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its own settings ask for sampling, and a tenth of the tokens end a reply, so the lengths vary."""
    folder = make_model(tmp_path_factory.mktemp("language") / "model", initializer_range=0.3)
    config = json.loads((folder / "generation_config.json").read_text())
    config |= {"do_sample": True, "repetition_penalty": 5.0, "eos_token_id": stop_ids(folder)}
    (folder / "generation_config.json").write_text(json.dumps(config))
    return folder


@functools.cache
def tokenizer_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def stop_ids(folder):
    tokenizer = tokenizer_of(folder)
    return [*range(0, 256, 10), tokenizer.eos_token_id]


def alone(folder, prompt, **options):
    tokenizer = tokenizer_of(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if isinstance(prompt, str):
        batch = tokenizer(prompt, return_tensors="pt")
    else:
        batch = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt", **options
        )
    output = model.generate(**batch, max_new_tokens=LIMIT, do_sample=False, repetition_penalty=1.0)
    reply = output[0, batch["input_ids"].shape[1] :].tolist()
    ends = [*stop_ids(folder)]
    return tokenizer.decode(reply[:-1] if reply[-1] in ends else reply)


def predicted(out, model, rows, *overrides):
    file = write_rows(out.with_suffix(".jsonl"), rows)
    given = [f"model.path={model}", f"data.test={file}", f"output_dir={out}"]
    predict(load_config(["trainer.accelerator=cpu", f"generate.max_new_tokens={LIMIT}", *given, *overrides]))
    return [json.loads(line) for line in (out / "predictions.jsonl").read_text().split("\n")[:-1]]


def metrics(out):
    return json.loads((out / "metrics.jsonl").read_text())


def test_greedy_replies_are_those_of_transformers_for_each_row_alone(tmp_path, model):
    rows = [*CHATS, {"prompt": "Once upon"}, {"text": "A box"}]
    expected = [alone(model, row.get("messages") or row.get("prompt") or row["text"]) for row in rows]
    assert len(set(map(len, expected))) > 2
    lines = predicted(tmp_path / "out", model, rows)
    assert {line.pop("finish_reason") for line in lines} == {"stop"}
    assert [line.pop("message")["content"].strip() for line in lines] == [text.strip() for text in expected]
    assert lines == [row | {"prediction": text} for row, text in zip(rows, expected, strict=True)]
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_a_template_for_plain_prompts_is_refused(tmp_path, model):
    with pytest.raises(NemoLiteError, match="no prompt is a conversation"):
        predicted(tmp_path / "out", model, [{"prompt": "A"}], f"data.chat_template={model}")


def test_the_last_answer_is_held_out_in_every_form_of_row(tmp_path, model):
    asked = [{"role": "user", "content": "Why?"}]
    right = alone(model, asked)
    answer = [{"role": "assistant", "content": right}]
    rows = [
        {"messages": asked + answer},
        {"prompt": asked, "completion": answer},
        {"prompt": asked, "chosen": right, "rejected": "no"},
        {"query": "Why?", "response": "Because."},
        {"query": "Why?", "response": ""},
    ]
    assert [line["prediction"] for line in predicted(tmp_path / "out", model, rows)] == [right] * 5
    assert metrics(tmp_path / "out") == {"test_exact_match": 0.75}


def test_a_row_of_ids_holds_out_its_last_targets():
    question = Question.of({"input_ids": [5, 6, 7, 8, 9], "label": [-100, 6, -100, 8, -100]})
    assert (question.prompt, question.answer) == ([5, 6, 7], [8])
    assert Question.of({"input_ids": [5, 6], "label": [5, 6]}).answer is None


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """A model with gpt-oss's template that writes the given replies in turn, and the prompts that it got."""
    marks = [f"<|{name}|>" for name in ("start", "end", "message", "channel", "return", "call")]
    folder = Project(tmp_path).model(trl_template("gptoss"), marks)
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    tokenizer, replies, prompts = transformers.AutoTokenizer.from_pretrained(folder), [], []

    def write(_model, requests, decoding):
        (request,) = requests
        prompts.append(tokenizer.decode(request.prompt + request.begun))
        tokens = tokenizer.encode(replies.pop(0), add_special_tokens=False)
        if decoding.watch:
            decoding.watch(tokens)
        return [Reply(tokens, is_cut=False)]

    monkeypatch.setattr(on_transformers, "_generate_batch", write)
    return folder, replies, prompts


THOUGHT = "<|channel|>analysis<|message|>blue<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def test_exact_match_compares_answers_and_calls_without_their_markup(tmp_path, scripted):
    folder, replies, _ = scripted
    call = {"function": {"name": "look", "arguments": {"at": "sky", "for": 2}}}
    calling = THOUGHT + ' to=functions.look<|channel|>commentary json<|message|>{"for":2,"at":"%s"}'
    written = [THOUGHT + FINAL + "blue", FINAL + "blue", THOUGHT + FINAL + "red", THOUGHT]
    replies += (written := [*written, calling % "sky", calling % "sea"])
    answers = 4 * [{"content": "blue"}] + 2 * [{"tool_calls": [call]}]
    rows = [{"messages": [*CHATS[0]["messages"], {"role": "assistant", **each}]} for each in answers]
    lines = predicted(tmp_path / "out", folder, rows, "data.global_batch_size=1", THEIRS)
    assert lines[4]["message"]["tool_calls"][0]["function"] == call["function"]
    assert [line["prediction"] for line in lines] == written
    assert metrics(tmp_path / "out") == {"test_exact_match": 3 / 6}

    # The same prompts without their answers have no score.
    predicted(tmp_path / "out", folder, 6 * CHATS[:1], "data.global_batch_size=1", "resume=auto", THEIRS)
    assert not (tmp_path / "out/metrics.jsonl").exists()


def test_chat_feeds_back_the_answer_without_its_markup(scripted, monkeypatch):
    folder, replies, prompts = scripted
    replies += [THOUGHT + FINAL + "green", THOUGHT + "<|channel|>fin", FINAL]
    monkeypatch.setattr("sys.stdin", io.StringIO("A\nB\nC\n"))
    assert main(["chat", str(folder), "trainer.accelerator=cpu", THEIRS]) == 0
    texts = ["A", "green", "B", "", "C"]
    history = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert prompts[2] == tokenizer.apply_chat_template(history, add_generation_prompt=True, tokenize=False)


# With these, the replies start below the RoPE's limit of 28 tokens, cross it, and start above it.
@pytest.mark.parametrize("family", ["longrope", "dynamic", "minimax", "olmoe", "gemma2"])
def test_a_reply_depends_neither_on_its_batch_nor_on_flags_for_training(tmp_path, family):
    folder = make_family(tmp_path / "model", family, initializer_range=0.3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows, expected = [{"input_ids": list(range(70, 70 + length))} for length in (3, 9, 22, 31, 60)], []
    for row in rows:  # A fresh model has no memory of a longer row.
        fresh = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        ids, ends = torch.tensor([row["input_ids"]]), [258, tokenizer.eos_token_id]
        reply = fresh.generate(ids, max_new_tokens=LIMIT, eos_token_id=ends)[0, ids.shape[1] :].tolist()
        expected.append([token for token in reply if token not in ends])
    flags = {
        "output_router_logits": True,
        "output_hidden_states": True,
        "return_dict": False,
        "use_cache": False,
    }
    edit_json(folder / "config.json", **flags, attention_dropout=0.5, attn_implementation="flash_attention_2")
    predicted(tmp_path / "out", folder, rows, "data.max_length=100")
    logged = ReplyLog(tmp_path / "out").replies()
    assert [logged[row, 0].tokens for row in range(len(rows))] == expected


@pytest.mark.parametrize(("value", "options"), [(math.nan, ()), (math.inf, SAMPLED)])
def test_a_model_that_is_not_finite_gives_no_reply(tmp_path, value, options, monkeypatch, capfd):
    folder = make_model(tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] = value
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(NemoLiteError, match="not finite"):
        predicted(tmp_path / "out", folder, CHATS, *options)
    assert not list(tmp_path.glob("out/[!.]*"))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    capfd.readouterr()
    assert main(["chat", str(folder), "trainer.accelerator=cpu", *options[:1]]) == 1
    assert capfd.readouterr().out == ""


def test_a_reply_shows_a_new_token(tmp_path, model, monkeypatch, capfd):
    rows = [{"messages": [*CHATS[0]["messages"], {"role": "assistant", "content": "<new>"}]}]
    options = [f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "model.new_tokens=['<new>']"]
    options += ["trainer.max_steps=12", "optim.lr=0.01", "checkpoint.keep_last=0"]
    trained = train(tmp_path / "run", f"model.path={model}", *options).hf_dir
    assert predicted(tmp_path / "out", trained, rows)[0]["prediction"] == "<new>"
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n"))
    capfd.readouterr()
    assert main(["chat", str(trained), "trainer.accelerator=cpu"]) == 0
    assert capfd.readouterr().out == "<new>\n"


def test_the_template_gets_the_rows_tools_and_the_runs_options(tmp_path, model):
    template = (model / "chat_template.jinja").read_text()
    (tmp_path / "own.jinja").write_text("{{ mood }}{{ tools | tojson if tools else '' }}" + template)
    options = [f"data.chat_template={tmp_path / 'own.jinja'}", "+data.chat_template_kwargs.mood=Cheerful!"]
    trained = train(tmp_path / "run", f"model.path={model}", "trainer.max_steps=1", *options).hf_dir
    tools = [{"type": "function", "function": {"name": "look"}}]
    (line,) = predicted(tmp_path / "out", trained, [CHATS[0] | {"tools": tools}])
    replies = [
        alone(trained, CHATS[0]["messages"], **given)
        for given in (
            {"tools": tools, "mood": "Cheerful!"},
            {"tools": tools, "mood": ""},
            {"mood": "Cheerful!"},
        )
    ]
    assert line["prediction"] == replies[0] not in replies[1:]


def test_samples_repeat_with_the_seed_in_any_batches_and_on_any_devices(tmp_path, model):
    first = predicted(tmp_path / "first", model, CHATS, *SAMPLED)
    split = ("trainer.devices=2", "data.global_batch_size=2")
    assert predicted(tmp_path / "split", model, CHATS, *SAMPLED, *split) == first
    assert predicted(tmp_path / "tp", model, CHATS, *SAMPLED, "trainer.devices=2", "parallel.tp=2") == first
    assert predicted(tmp_path / "theirs", model, CHATS, *SAMPLED, THEIRS) == first
    assert predicted(tmp_path / "other", model, CHATS, *SAMPLED, "seed=1") != first
    assert all(len(line["prediction"]) == 3 and len(set(line["prediction"])) > 1 for line in first)


def test_a_reply_ends_before_a_stop_string(tmp_path, monkeypatch, capfd):
    rows = [{"messages": [*CHATS[0]["messages"], {"role": "assistant", "content": "one, two"}]}]
    options = [f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "checkpoint.keep_last=0"]
    trained = train(
        tmp_path / "run", *options, "data.val_fraction=0", "trainer.max_steps=30", "optim.lr=0.01"
    ).hf_dir
    stop = "generate.stop=[next,', t']"  # The reply also begins the first of these.
    (line,) = predicted(tmp_path / "out", trained, rows, stop)
    assert (line["prediction"], line["finish_reason"]) == ("one", "stop")
    assert len(ReplyLog(tmp_path / "out").replies()[0, 0].tokens) == len("one, t")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi"))
    capfd.readouterr()
    assert main(["chat", str(trained), "trainer.accelerator=cpu", stop]) == 0
    assert capfd.readouterr().out == "one\n"


def test_a_killed_job_keeps_its_rows_and_goes_on(tmp_path, model, monkeypatch):
    options, logged, append = (*SAMPLED, "data.global_batch_size=4"), [], ReplyLog.append
    unbroken = predicted(tmp_path / "unbroken", model, CHATS, *options)

    def dies_after_the_third_append(log, replies):
        append(log, replies)
        logged.append(len(replies))
        if len(logged) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(ReplyLog, "append", dies_after_the_third_append)
    with pytest.raises(KeyboardInterrupt):
        predicted(tmp_path / "out", model, CHATS, *options)
    assert sum(logged) < 15
    log = tmp_path / "out/replies.jsonl"  # Version 0.1 wrote the first line without these three keys.
    log.write_text(re.sub(r'"generate.(top_k|min_p|stop)": null, ', "", log.read_text()))
    with (tmp_path / "out/replies.jsonl").open("a") as log:
        log.write('{"row": 0, "sam')
    with pytest.raises(NemoLiteError, match="set resume=auto"):
        predicted(tmp_path / "out", model, CHATS, *options)
    with pytest.raises(NemoLiteError, match=r"another seed and data\.test"):
        predicted(tmp_path / "out", model, CHATS[1:], *options, "resume=auto", "seed=1")
    for _ in range(2):
        assert predicted(tmp_path / "out", model, CHATS, *options, "resume=auto") == unbroken
    assert sum(logged) == 15
    path = tmp_path / "out/replies.jsonl"  # A damaged line that is still JSON is generated again too.
    path.write_text(path.read_text().replace('"tokens": [', '"tokens": [70, ', 1))
    assert predicted(tmp_path / "out", model, CHATS, *options, "resume=auto") == unbroken
    assert sum(logged) == 16


def test_long_prompts_and_cut_replies_are_reported(tmp_path, capfd):
    model = make_model(tmp_path / "model", max_position_embeddings=16)
    lines = predicted(tmp_path / "out", model, [{"prompt": "a" * count} for count in (2, 12, 20)])
    assert lines[2]["prediction"] is None and "more than 15 tokens" in lines[2]["left_out"]
    replies = [json.loads(line) for line in (tmp_path / "out/replies.jsonl").read_text().splitlines()[1:]]
    assert [line["finish_reason"] for line in lines] == ["length", "length", None]
    lengths = {reply["row"]: len(reply["tokens"]) for reply in replies}
    assert lengths[1] <= 4 < lengths[0]
    warnings = capfd.readouterr().err
    assert "1 of 3 rows left out" in warnings and "2 of 2 replies were cut off" in warnings


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("data.shuffle=false", "no use for data.shuffle"),
        ("generate.top_k=2", "need sampling"),
        ("generate.samples=2", "need sampling"),
        ("generate.min_reward=1", "predict has no rewards"),
        ("rewards=exact_match", "needs an answer, or a column named solution"),
        ("task=dpo", "leave task=dpo out"),
        ("data.overlong=truncate", "would change its question"),
        ("data.micro_batch_size=2 data.global_batch_size=3", "no use for data.global_batch_size"),
        ("data.max_length=22", "loses 4 of its 5 rows"),
        ("data.max_length=3 data.overlong=error", "line 1: the prompt has"),
        ("+data.columns.candidates=id", "needs a reward model"),
    ],
)
def test_what_generation_cannot_do_is_refused(tmp_path, model, override, said):
    with pytest.raises(NemoLiteError, match=said):
        predicted(tmp_path / "out", model, CHATS, *override.split(), "generate.max_new_tokens=256")
    assert not (tmp_path / "out").exists()


def test_a_reward_model_picks_the_best_of_the_samples(tmp_path, model):
    reward_model = make_model(tmp_path / "reward", head=1, pad_token_id=0)
    rows = [{"messages": [*row["messages"], {"role": "assistant", "content": "Own"}]} for row in CHATS]
    sampled = predicted(tmp_path / "sampled", model, rows, *SAMPLED)
    sampled[1]["prediction"], sampled[2]["prediction"] = None, "Own"
    sampled[0]["finish_reason"], sampled[3]["finish_reason"] = ["length", "length", "stop"], ["length"] * 3
    sampled[2]["finish_reason"], sampled[4]["finish_reason"] = "stop", ["stop"] * 3
    scoring = ("+data.columns.candidates=prediction", "generate.max_new_tokens=256")
    lines = predicted(tmp_path / "best", reward_model, sampled, *scoring)
    assert lines.pop(1)["left_out"] == "left out for having no candidate"
    assert metrics(tmp_path / "best") == {"test_exact_match": 1 / 3}

    tokenizer = transformers.AutoTokenizer.from_pretrained(reward_model)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(reward_model)
    for line in lines:
        texts = line["input_prediction"] if isinstance(line["input_prediction"], list) else ["Own"]
        chats = [[line["messages"][0], {"role": "assistant", "content": text}] for text in texts]
        rewards = [
            judge(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats
        ]
        assert line["scores"] == pytest.approx(rewards, abs=1e-5)
        reasons = line["finish_reason"] if len(texts) > 1 else ["stop"]
        finished = [
            (reward, text) for reward, text, why in zip(rewards, texts, reasons, strict=True) if why == "stop"
        ]
        assert line["best"] == line["prediction"] == (max(finished)[1] if finished else None)


def test_a_reward_model_scores_the_answers_of_candidates_without_their_markup(tmp_path):
    reward_model = make_model(tmp_path / "reward", head=1, pad_token_id=0)
    texts = ["blue", THOUGHT + FINAL + "blue", "Hm\n</think>\n\nblue", "<think>blue"]
    answered = [*CHATS[0]["messages"], {"role": "assistant", "content": "blue"}]
    rows = [{"messages": answered, "texts": each} for each in (texts, texts[1:])]
    scoring = ("+data.columns.candidates=texts", "generate.max_new_tokens=256")
    lines = predicted(tmp_path / "best", reward_model, rows, *scoring)
    tokenizer = transformers.AutoTokenizer.from_pretrained(reward_model)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(reward_model)
    reward = judge(**tokenizer.apply_chat_template(answered, return_tensors="pt")).logits.item()
    assert lines[0]["scores"] == [*3 * [pytest.approx(reward, abs=1e-5)], None]
    assert metrics(tmp_path / "best") == {"test_exact_match": 1}


@pytest.mark.parametrize("layout", ["", "trainer.devices=4 parallel.tp=2"])
def test_chat_keeps_the_conversation_until_it_is_cleared(model, monkeypatch, capfd, layout):
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    first = alone(model, opening)
    second = alone(
        model, [*opening, {"role": "assistant", "content": first}, {"role": "user", "content": "Why?"}]
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nWhy?\n/clear\n\nHi\n"))
    capfd.readouterr()
    options = ["--system", "Be brief.", f"generate.max_new_tokens={LIMIT}", "trainer.accelerator=cpu"]
    assert main(["chat", str(model), *options, *layout.split()]) == 0
    assert capfd.readouterr().out == printable(f"{first}\n{second}\n{first}\n")


def test_ctrl_c_ends_only_the_reply_of_a_split_model(tmp_path, monkeypatch, capfd):
    folder, watch, sizes = make_model(tmp_path / "model", max_position_embeddings=4096), _Printer.watch, []

    def interrupted_once(printer, tokens):
        sizes.append(len(tokens))
        if sizes == [1, 2]:
            raise KeyboardInterrupt
        watch(printer, tokens)

    monkeypatch.setattr(_Printer, "watch", interrupted_once)
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nHi\n"))
    layout = ["trainer.accelerator=cpu", "trainer.devices=2", "parallel.pp=2"]
    assert main(["chat", str(folder), "generate.max_new_tokens=40", *layout]) == 0
    assert sizes == [1, 2, *range(1, 41), 40]


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def test_chat_shows_each_call_and_runs_it(scripted, monkeypatch, capfd):
    folder, replies, prompts = scripted
    call = " to=functions.add<|channel|>commentary json<|message|>%s"
    replies += [call % '{"a":2}', call % '{"a":2,"b":3}', FINAL + "Five."]
    monkeypatch.setitem(sys.modules, "my_tools", SimpleNamespace(add=add))
    monkeypatch.setattr("sys.stdin", io.StringIO("Sum?\n"))
    assert main(["chat", str(folder), "--tools", "my_tools.add", "trainer.accelerator=cpu", THEIRS]) == 0
    shown = capfd.readouterr().out
    assert "[call] add(a=2, b=3)\n[result] 5\n" in shown and shown.endswith("Five.\n")
    assert "Add two numbers." in prompts[0] and "missing 1 required" in prompts[1] and '"5"' in prompts[2]


@pytest.mark.parametrize("backend", ["auto", "transformers"])
def test_nf4_stays_quantized_and_replies_as_the_rounded_model_does(tmp_path, model, monkeypatch, backend):
    rows = [{"messages": [*CHATS[0]["messages"], {"role": "assistant", "content": "<new>"}]}]
    options = [f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}", "model.new_tokens=['<new>']"]
    options += [
        "peft=lora",
        "model.quantize=nf4",
        "trainer.max_steps=2",
        "optim.lr=0.01",
        "checkpoint.keep_last=0",
    ]
    adapter = train(tmp_path / "run", f"model.path={model}", *options).hf_dir / "adapter"
    held, loaded = [], replier.Replier.loaded
    monkeypatch.setattr(
        replier.Replier, "loaded", lambda self: held.append(self.settings.model.quantize) or loaded(self)
    )
    merged = predicted(tmp_path / "merged", adapter, CHATS)
    assert (
        predicted(tmp_path / "nf4", adapter, CHATS, "model.quantize=nf4", f"model.backend={backend}")
        == merged
    )
    assert held == [None, "nf4"]
    base = predicted(tmp_path / "base", model, CHATS, "model.quantize=nf4", f"model.backend={backend}")
    rounded = transformers.AutoModelForCausalLM.from_pretrained(model)
    for name, weight in rounded.named_parameters():
        if name.endswith("proj.weight"):
            weight.data = nf4.dequantize(*nf4.quantize(weight.data), weight.shape, torch.float32)
    rounded.save_pretrained(folder := shutil.copytree(model, tmp_path / "rounded"))
    assert [line["prediction"] for line in base] == [alone(folder, row["messages"]) for row in CHATS]


def test_a_model_that_is_too_large_for_one_gpu_is_spread(model, monkeypatch):
    source = ModelSource.open(ModelSettings(**load_config([f"model.path={model}"]).model))
    size, gpus = (model / "model.safetensors").stat().st_size, [torch.device("cuda", i) for i in (0, 1)]

    def needed(room):
        monkeypatch.setattr(language_model, "_room_for_weights", lambda _: {0: room, 1: room})
        return language_model.gpus_needed(source, torch.float32, gpus)

    assert (needed(size), needed(size * 0.6)) == (gpus[:1], gpus)
    with pytest.raises(NemoLiteError, match="more GPUs"):
        needed(size * 0.4)


def test_predict_splits_such_a_model_into_stages(tmp_path, model, monkeypatch, capfd):
    expected = predicted(tmp_path / "whole", model, CHATS)
    monkeypatch.setattr(replier, "gpus_needed", lambda _source, _dtype, devices: devices)
    assert predicted(tmp_path / "split", model, CHATS, "trainer.devices=2") == expected
    assert "spread over 2" in capfd.readouterr().out


@pytest.mark.gpu
def test_a_gpu_generates_the_replies_of_the_cpu(tmp_path, model):
    for name, options in {"greedy": (), "sampled": SAMPLED}.items():
        on_gpu = (
            "trainer.accelerator=gpu",
            "precision=fp32",
            "trainer.devices=[0,0]",
            "data.global_batch_size=2",
        )
        expected = predicted(tmp_path / f"{name}-cpu", model, CHATS, *options)
        assert predicted(tmp_path / name, model, CHATS, *options, *on_gpu) == expected
    lines = predicted(tmp_path / "bf16", model, CHATS, "trainer.accelerator=gpu", "trainer.devices=1")
    assert all(isinstance(line["prediction"], str) for line in lines)

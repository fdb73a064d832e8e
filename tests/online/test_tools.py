"""Tools and environments, with a tiny model that has learned to call them."""

import asyncio
import datetime
import json
import random
import sqlite3
import threading
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from nemo_lite import NemoLiteError
from nemo_lite.data.prompts import Prompter
from nemo_lite.hf.source import ModelSource
from nemo_lite.rollouts.tools import calls_in, check_template, result_ids, run_calls, schemas_of
from nemo_lite.support import files
from tests.data.tokens.helpers import TRL_TEMPLATES, Project, trl_template
from tests.data.tokens.test_replies import NAMES, prompter_for
from tests.models import make_model, metric_lines, write_rows
from tests.online.runs import completions, lines_in, train
from tests.settings import settings_for

# It is short, as each character is a token.
TEMPLATE = """{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}:{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>.{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"""
ROWS = [{"prompt": [{"role": "user", "content": name}], "name": name} for name in "abcd"]


def look(key: str) -> str:
    """Look a key up.

    Args:
        key: What to look up.
    """
    if key == "b":
        raise KeyError("no b")
    return key.upper()


class Drawer:
    def reset(self, name, **_):
        self.secret, self.opened = random.choice("xy"), 0
        return self.secret

    async def look(self, key: str) -> str:
        """Look a key up.

        Args:
            key: What to look up.
        """
        await asyncio.sleep(0.01)
        self.opened += 1
        return self.secret

    def get_reward(self):
        return self.opened + (self.secret == "x")


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """The model calls `look` twice with the user's first letter, and then answers."""
    folder = tmp_path_factory.mktemp("caller")
    (model := make_model(folder / "model", initializer_range=0.02)).joinpath(
        "chat_template.jinja"
    ).write_text(TEMPLATE)
    rows = []
    for name in "abcd":
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"name": "look", "arguments": {"key": name}}],
        }
        for added, result in (
            ("", "{'error': \"'no b'\"}" if name == "b" else name.upper()),
            ("x", "x"),
            ("y", "y"),
        ):
            turns = [call, {"role": "tool", "content": result}, {"role": "assistant", "content": "done"}]
            rows.append(
                {
                    "messages": [{"role": "user", "content": name + added}, *turns],
                    "tools": schemas_of("", [look]),
                }
            )
    given = [f"model.path={model}", f"data.train={write_rows(folder / 'calls.jsonl', rows)}", "optim.lr=8e-3"]
    tuned = train(folder / "sft", *given, "trainer.max_steps=150", "checkpoint.keep_last=0").hf_dir
    given = ["task=grpo", f"model.path={tuned}", f"data.train={write_rows(folder / 'rows.jsonl', ROWS)}"]
    return [
        *given,
        "data.shuffle=false",
        "generate.samples=2",
        "generate.temperature=0.5",
        "trainer.max_steps=1",
    ]


def anything(completion_ids, **_):
    return [number % 2 for number, _ in enumerate(completion_ids)]


@pytest.mark.parametrize("failing", ["ab", "abcd"])
def test_tools_that_nearly_always_fail_draw_one_warning(tmp_path, recipe, capsys, failing):
    def flaky(key: str) -> str:
        assert key not in failing
        return look(key)

    flaky.__name__, flaky.__doc__ = "look", look.__doc__
    limits = "trainer.max_steps=2", "task.max_turns=2"
    result = train(tmp_path, *recipe, *limits, tools=[flaky], rewards=[anything])
    assert result.metrics["tools/failure_frequency"] == len(failing) / 4
    assert "".join(capsys.readouterr()).count("tool calls failed") == (failing == "abcd")


def test_results_are_context_and_a_slow_tool_holds_up_only_its_own_completion(tmp_path, recipe):
    others_are_scored, seen = threading.Event(), {}

    def slow(key: str) -> str:
        assert key != "a" or others_are_scored.wait(20)
        return look(key)

    def noting(name, completions, **columns):
        seen.update(zip(name, completions, strict=True))
        if seen.keys() == set("bcd"):
            others_are_scored.set()
        return anything(**columns)

    slow.__name__, slow.__doc__ = "look", look.__doc__
    result = train(tmp_path, *recipe, tools=[slow], rewards=[noting])
    assert {name: [each["content"] for each in turns] for name, turns in seen.items()} == {
        name: ["", "{'error': \"'no b'\"}" if name == "b" else name.upper(), "done"] for name in "abcd"
    }
    assert (result.metrics["tools/call_frequency"], result.metrics["tools/failure_frequency"]) == (1, 0.25)

    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe[1].removeprefix("model.path="))
    lines = lines_in(tmp_path / "rollouts/step-000001.jsonl")
    for line in lines:
        conversation = ROWS[line["row"]]["prompt"] + line["messages"]
        whole = tokenizer.apply_chat_template(conversation, tools=[look], tokenize=False)
        assert json.loads(line["completion"].split("<tool_call>")[1].split("</")[0])["name"] == "look"
        assert whole.count("<|im_start|>") == 4
        assert whole.split("</tool_call>")[1] == line["completion"].split("</tool_call>")[1] + "."
        written = tokenizer.decode(list(compress(line["completion_ids"], line["tool_mask"])))
        assert written.endswith("</tool_call><|im_end|>done<|im_end|>")
    assert result.metrics["sampling/sampling_logp_difference/max"] < 1e-4
    assert result.metrics["completions/mean_length"] == sum(sum(line["tool_mask"]) for line in lines) / 8


def test_only_what_the_model_wrote_has_a_gradient(tmp_path, recipe):
    result = train(tmp_path, *recipe, "generate.temperature=1", environment=Drawer)
    model = transformers.AutoModelForCausalLM.from_pretrained(recipe[1].removeprefix("model.path="))
    total, lines = 0, lines_in(tmp_path / "rollouts/step-000001.jsonl")
    for line in lines:
        tokens, mask = (
            torch.tensor(line["prompt_ids"] + line["completion_ids"]),
            torch.tensor(line["tool_mask"]),
        )
        log_probs = model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
        total -= line["advantage"] * (log_probs[-len(mask) :] * mask).sum()
    (total / sum(sum(line["tool_mask"]) for line in lines)).backward()
    norm = torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item()
    assert norm > 1e-4 and result.metrics["grad_norm"] == pytest.approx(norm, rel=1e-3)


def test_environments_draw_and_score_alike_in_any_layout_and_on_any_layers(tmp_path, recipe):
    layouts = {
        "one": [],
        "split": ["trainer.devices=2", "parallel.gtp=2"],
        "theirs": ["model.backend=transformers"],
    }
    for name, layout in layouts.items():
        train(tmp_path / name, *recipe, f"task.environment={__name__}.Drawer", *layout)
        assert completions(tmp_path / name) == completions(tmp_path / "one")
        lines = lines_in(tmp_path / name / "rollouts/step-000001.jsonl")
        secrets = [line["messages"][1]["content"] for line in lines]
        assert set(secrets) == {"x", "y"}
        for line, secret in zip(lines, secrets, strict=True):
            assert f"user:{ROWS[line['row']]['name']}{secret}<|im_end|>" in line["prompt"]
            assert line["rewards"] == {"Drawer": 1 + (secret == "x")}


@pytest.mark.parametrize(
    ("limit", "ending"), [("task.max_turns=1", "stop"), ("generate.max_new_tokens=75", "length")]
)
def test_the_limits_bound_all_turns(tmp_path, recipe, limit, ending):
    train(tmp_path, *recipe, limit, f"task.tools=[{__name__}.look]", rewards=[anything])
    for line in lines_in(tmp_path / "rollouts/step-000001.jsonl"):
        assert (line["finish_reason"], len(line["messages"])) == (ending, 1)


def test_a_tool_that_hangs_stops_the_run(tmp_path, recipe):
    def hanging(key: str) -> str:
        released.wait(20)

    released, hanging.__name__, hanging.__doc__ = threading.Event(), "look", look.__doc__
    with pytest.raises(NemoLiteError, match=r"The tool look took more than task.reward_timeout=0.3"):
        train(tmp_path, *recipe, "task.reward_timeout=0.3", tools=[hanging], rewards=[anything])
    released.set()


class Database:
    made = 0

    def __init__(self):
        self.connection, Database.made = sqlite3.connect(":memory:"), Database.made + 1

    def reset(self, **_):
        self.connection.executescript("drop table if exists seen; create table seen (key)")

    def look(self, key: str) -> str:
        """Look a key up.

        Args:
            key: What to look up.
        """
        self.connection.execute("insert into seen values (?)", [key])
        return key.upper()

    def get_reward(self):
        return self.connection.execute("select count(*) from seen").fetchone()[0]


def test_environments_keep_their_threads_and_a_validation_starts_no_more_than_a_step(tmp_path, recipe):
    rows = recipe[2].replace("data.train", "data.val")
    result = train(tmp_path, *recipe, rows, "data.global_batch_size=1", environment=Database)
    assert result.metrics["tools/failure_frequency"] == 0 and Database.made == 2
    assert result.metrics["val_rewards/Database"] == pytest.approx(
        np.mean([len(line["messages"]) // 2 for line in lines_in(tmp_path / "replies/val-step-000001.jsonl")])
    )
    assert result.metrics["val_reward"] >= 0.75


def test_a_reset_that_hangs_stops_the_run(tmp_path, recipe):
    class Stuck(Drawer):
        def reset(self, **_):
            released.wait(20)

    released = threading.Event()
    with pytest.raises(NemoLiteError, match=r"starting it took more than task.reward_timeout=0.3"):
        train(tmp_path, *recipe, "task.reward_timeout=0.3", environment=Stuck)
    released.set()


def test_a_step_whose_prompts_leave_no_room_beside_the_tools_is_empty(tmp_path, recipe):
    context = json.loads((Path(recipe[1].partition("=")[2]) / "config.json").read_text())[
        "max_position_embeddings"
    ]
    long = {"prompt": [{"role": "user", "content": "a" * (context - 21)}]}
    given = [
        f"data.train={write_rows(tmp_path / 'rows.jsonl', [long, ROWS[0]])}",
        f"data.max_length={context}",
    ]
    given += ["data.global_batch_size=1", "trainer.max_steps=2"]
    train(tmp_path / "run", *recipe, *given, tools=[look], rewards=[anything])
    assert ["reward" in line for line in metric_lines(tmp_path / "run")] == [False, True]


def prompter_of(*overrides):
    settings = settings_for(*overrides)
    return Prompter(ModelSource.open(settings.model), settings.data, datetime.date.today())


def test_a_bad_call_comes_back_as_text():
    prompter = prompter_of("data.chat_template=with_tools")
    calls = [
        '{"name": "lock", "arguments": {}}',
        '{"name": "look", "arguments": {"door": 1}}',
        '{"name": "look"',
    ]
    reply = "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    results = run_calls(calls_in(prompter.message(reply, []), reply, prompter), [look])
    assert results.failures == 3
    for result, cause in zip(
        results.messages, ["lock not found", "argument 'door'", "malformed"], strict=True
    ):
        assert cause in result["content"]
    text = prompter.decode(result_ids(results.messages, prompter, {}, has_end=True))
    assert (
        text.startswith("\n<|im_start|>") and text.endswith("<|im_start|>assistant\n") and "malformed" in text
    )


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("llama3_1", '{"name": "look", "parameters": {"key": '),
        ("gptoss", ' to=functions.look<|channel|>commentary json<|message|>{"key": '),
        (
            "qwen3_6",
            f"</think><tool_call><function=look><parameter=k>{'-' * 7000}</parameter></function></tool_call>",
        ),
        ("qwen3", '<tool_call>{"name": "\\ud83d", "arguments": {}}</tool_call>'),
    ],
    ids=lambda value: value[:12],
)
def test_no_call_ends_a_run_or_goes_unanswered(tmp_path, template, reply):
    prompter = prompter_of(f"data.chat_template={TRL_TEMPLATES}/{template}.jinja")
    results = run_calls(calls_in(message := prompter.message(reply, []), reply, prompter), [look])
    assert results.failures == 1 and results.messages[0]["name"].encode()
    assert not calls_in(prompter.message("It is 3.", []), "It is 3.", prompter)
    files.write_text(tmp_path / "line", json.dumps(message, ensure_ascii=False))
    assert lines_in(tmp_path / "line") == [message]


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"cohere2"}))  # That one has no tool calls.
def test_results_are_appended_as_each_template_writes_them(tmp_path, name):
    prompter, options = prompter_for(Project(tmp_path), trl_template(name)), {"tools": schemas_of("", [look])}
    call = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {"key": "a"}}}
    result = {"role": "tool", "name": "look", "content": "The result"}
    turns = [*ROWS[0]["prompt"], {"role": "assistant", "content": "", "tool_calls": [call]}]
    whole = prompter.template.render([*turns, result | {"tool_call_id": call["id"]}], options, True)
    added = prompter.decode(result_ids([result], prompter, options, has_end=False))
    assert (
        "The result" in added and whole.endswith(added) and added.startswith(prompter.template.markers.ends)
    )


def test_a_template_whose_calls_cannot_be_read_is_refused():
    with pytest.raises(NemoLiteError, match=r"Set data.chat_template=with_tools"):
        check_template(prompter_of(), schemas_of("", [look]))

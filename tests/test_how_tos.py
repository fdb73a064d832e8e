"""The how-tos, with their own files and commands, on a tiny model that learns their one row by heart."""

import io
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers.utils import get_json_schema

from nemo_lite.cli import main
from tests.data.tokens.helpers import Project, trl_template
from tests.models import make_model, metric_lines, train, write_rows
from tests.test_docs import BLOCK, ROOT, commands, empty_folder  # noqa: F401 (a fixture)

BY_HEART = ["trainer.max_steps=90", "optim.lr=0.01", "data.global_batch_size=1", "peft=none", "logger=none"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """They stand in for the hub's models, and have their kinds of template."""
    folder = tmp_path_factory.mktemp("how_tos")
    plain, thinking = (
        make_model(folder / name, max_position_embeddings=1024) for name in ("plain", "thinking")
    )
    (plain / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    (thinking / "chat_template.jinja").write_text(trl_template("qwen3"))
    return {"HuggingFaceTB/SmolLM2-135M-Instruct": plain, "Qwen/Qwen3-0.6B": thinking}


def follow(name, models, training=BY_HEART, edit=lambda: None):
    """Write each block to the files that the sentence before it names, and run our commands."""
    page = ROOT / f"docs/{name}.md"
    for block in BLOCK.finditer(text := page.read_text()):
        sentence = re.split(r"\.\s|\n\n", text[: block.start()].rstrip())[-1]
        for file in re.findall(r"`([\w/]+\.(?:jsonl|py|yaml))`", sentence) if block[1] != "bash" else []:
            Path(file).parent.mkdir(exist_ok=True)
            Path(file).write_text(block[2])
            sys.modules.pop(Path(file).stem, None)  # Another page may have a module of this name.
    edit()
    for program, command, *words in commands(page):
        if program == "nemo-lite":
            words = [re.sub("|".join(models), lambda hub: str(models[hub[0]]), word) for word in words]
            if command == "train":
                words = [word for word in words if not word.startswith(("peft=", "trainer."))] + training
            assert main([command, *words, *["trainer.accelerator=cpu"] * (command != "compare")]) == 0


def only_line(path):
    return json.loads(Path(path).read_text())


def test_rewards(models):
    follow("rewards", models)
    line = only_line("runs/tried/predictions.jsonl")
    assert (line["rewards"], line["scores"]) == ({"exact_match": [0], "short": [1]}, [0.5])


def test_grpo(models):
    follow("grpo", models, ["trainer.max_steps=1", "generate.max_new_tokens=8", "logger=none"])
    short, shop = (metric_lines(Path("runs") / name)[0] for name in ("short", "shop"))
    assert -1 <= short["rewards/short/mean"] < 0 < short["grad_norm"]
    assert shop["rewards/Shop/mean"] == shop["tools/call_frequency"] == 0
    assert "came. Ask the shop." in Path("runs/shop/rollouts/step-000001.jsonl").read_text()


def test_distillation(models):
    def with_a_teacher():
        student = models["HuggingFaceTB/SmolLM2-135M-Instruct"]
        train(Path("runs/sft"), f"model.path={student}", "data.train=sft.jsonl", *BY_HEART)

    follow("distillation", models, [*BY_HEART, "trainer.val_check_interval=90"], with_a_teacher)
    before, after = metric_lines(Path("runs/student"), "val_divergence")
    assert after["val_divergence"] < before["val_divergence"] / 2


def test_tool_calling(models, monkeypatch, capfd):
    monkeypatch.setattr(sys, "stdin", io.StringIO("What is 17 plus 25?\n"))

    def with_the_chats_schema():
        """The tiny model knows only the prompts that it was trained on."""
        tools = [get_json_schema(runpy.run_path("my_tools.py")["add"])]
        for name in "calls.jsonl", "held_out.jsonl":
            write_rows(Path(name), [only_line(name) | {"tools": tools}])

    follow("tool-calling", models, [*BY_HEART, "trainer.val_check_interval=90"], with_the_chats_schema)
    assert [line["val_reward"] for line in metric_lines(Path("runs/tools"), "val_reward")] == [0, 1]
    (call,) = only_line("runs/calls/predictions.jsonl")["message"]["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": {"a": 17, "b": 25}}
    assert "[call] add(a=17, b=25)\n[result] 42\n" in capfd.readouterr().out


def test_reasoning_and_rejection_sampling(models, tmp_path):
    follow("reasoning", models, [*BY_HEART, "trainer.val_check_interval=90"])
    last = metric_lines(Path("runs/think"), "val_reward")[-1]
    assert last["val_rewards/math"] == last["val_rewards/think_format"] == 1
    assert only_line("runs/answers/metrics.jsonl")["test_pass_at_k"] == 1

    follow("rejection-sampling", {"Qwen/Qwen3-0.6B": "runs/think"}, ["logger=none"])
    best, project = only_line("runs/samples/predictions.jsonl")["best"], Project(tmp_path)
    assert best == "<think>\n6 * 7 = 42\n</think>\n\nIt is 42."
    project.model_path = "runs/think"
    data = project.prepare(
        "runs/samples/predictions.jsonl", columns={"query": "question", "response": "best"}
    )
    assert project.row_targets(data.train) == [[best + "<|im_end|>"]]


def test_the_harness_gives_the_score_of_predict(models):
    """The harness is too large a dependency for every test run. Without it, only our side is checked."""
    follow("harness", models, ["trainer.max_steps=20", *BY_HEART[1:]])
    assert main(["predict", "model.path=runs/quiz", "data.test=quiz.jsonl", "output_dir=ours"]) == 0
    assert only_line("ours/metrics.jsonl") == {"test_exact_match": 1}
    if shutil.which("lm_eval") is None:
        pytest.skip("lm_eval is not on the PATH")
    subprocess.run(list(commands(ROOT / "docs/harness.md"))[-1], check=True)
    (results,) = Path("runs/harness").glob("*/results*.json")
    assert only_line(results)["results"]["quiz"]["exact_match,none"] == 1

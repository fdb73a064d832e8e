"""What a user sees of finished runs: the step lines, the plots, `compare` and the model card."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.results.plot import draw
from nemo_lite.hf.adapter import adapter_in
from nemo_lite.hf.model_card import _signed, write_card_of_merged, write_model_card
from nemo_lite.support import console
from tests.models import make_model, metric_lines, train, write_rows
from tests.run.test_saving import Peak


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """`worst` exports step 2, which a callback's metric prefers to its last."""
    folder = tmp_path_factory.mktemp("runs")
    common = [f"model.path={make_model(folder / 'base')}", "task=dpo", "peft=lora", "trainer.max_steps=3"]
    common += ["data.global_batch_size=4", "trainer.val_check_interval=1", "optim.lr=0.003"]
    train(folder / "last", *common)
    train(folder / "worst", *common, "checkpoint.monitor=val_peak", "loss.beta=0.2", callbacks=[Peak()])
    return folder


def exported_line(run):
    step = json.loads((run / "run.json").read_text())["ending"]["exported_step"]
    return next(line for line in metric_lines(run, "val_loss") if line["step"] == step)


def test_a_step_line_has_the_rate_the_norm_and_the_main_metric(cli):
    out = cli("train", "task=reward", "trainer.accelerator=cpu", "trainer.max_steps=1", "output_dir=run")[1]
    (logged,) = metric_lines(Path("run"))
    expected = ", ".join(f"{name} {logged[name]:.4g}" for name in ("accuracy", "lr", "grad_norm"))
    assert f"Step 1/1: loss {logged['loss']:.4f}, {expected}" in out


def test_compare_shows_what_differs_and_the_exported_models_metrics(cli, runs):
    status, out, _ = cli("compare", runs / "last", runs / "worst")
    table = {words[0]: words[1:] for line in out.splitlines() if (words := line.split())}
    assert status == 0 and table["loss.beta"] == ["0.1", "0.2"] and not {"seed", "output_dir"} & table.keys()
    assert table["val_loss"] == [
        f"{exported_line(runs / name)['val_loss']:.4g}" for name in ("last", "worst")
    ]
    assert exported_line(runs / "worst")["step"] < 3 and Path("compare.png").read_bytes().startswith(
        b"\x89PNG"
    )
    assert "name " in cli("compare", runs)[2]


def test_the_plot_has_the_main_metric_and_marks_the_exported_step(runs):
    panels = draw({"": RunFolder(runs / "worst")}).axes
    assert [each.get_title() for each in panels] == [
        "Training loss",
        "Validation loss",
        "Validation accuracy",
    ]
    curve, mark = panels[2].lines
    assert list(curve.get_ydata()) == [
        line["val_accuracy"] for line in metric_lines(runs / "worst", "val_loss")
    ]
    assert mark.get_xdata()[0] == exported_line(runs / "worst")["step"]


def test_the_card_describes_the_exported_model_and_names_no_path(runs):
    for folder, library in (("hf", "transformers"), ("adapter", "peft")):
        card = ModelCard.load(runs / "worst" / folder / "README.md")
        assert (card.data.library_name, card.data.base_model) == (library, None)
        assert f"| `val_loss` | {exported_line(runs / 'worst')['val_loss']:.4g} |" in card.text
        assert "| `loss.beta` | `0.2` |" in card.text and "task=dpo" in card.text and "/" not in card.text


def test_the_export_command_writes_the_card_of_its_step(cli, runs):
    assert cli("export", runs / "last", "out", "--dtype", "bfloat16")[0] == 0
    assert Path("out/README.md").read_text() == (runs / "last/hf/README.md").read_text()
    assert "bfloat16" in Path("out/config.json").read_text()
    assert cli("export", shutil.copytree(runs / "worst", "moved"), "best", "--best")[0] == 0
    assert Path("best/README.md").read_text() == (runs / "worst/hf/README.md").read_text()


def test_a_damaged_record_costs_an_export_only_the_metrics_on_its_card(cli, runs):
    Path(shutil.copytree(runs / "last", "damaged"), "run.json").write_text("{")
    status, _, errors = cli("export", "damaged", "out")
    assert status == 0 and "run.json is damaged, so the model card has no metrics" in errors
    assert Path("out/model.safetensors").read_bytes() == (runs / "last/hf/model.safetensors").read_bytes()
    assert "task=dpo" in Path("out/README.md").read_text()


def test_no_name_leaves_its_code_span_in_a_card(tmp_path, runs):
    names = ["a`<img src=x>`", "a|<img src=x>", "a\n\n<img src=x>", "a\\|<img src=x>\udcff"]
    settings = {"task.name": "sft", "model.new_tokens": [*names[:2], "<|end|>"], f"loss.{names[0]}": names[2]}
    write_model_card(tmp_path, None, settings, 1, {f"val_loss/{name}": 1.0 for name in names})
    # The card of an adapter passes its tables on, and an earlier version wrote the names as they were.
    adapter = adapter_in(shutil.copytree(runs / "last/hf", tmp_path / "hf"))
    ours = (tmp_path / "README.md").read_text().rpartition("<!--")[0]
    (adapter.folder / "README.md").write_text(_signed(ours + f"| `{names[0]}` | 1 |\n"))
    write_card_of_merged(tmp_path / "hf", "org/model", adapter)
    for card in tmp_path / "README.md", tmp_path / "hf/README.md":
        html = MarkdownIt().enable("table").render(card.read_text())
        assert "<img" not in html and html.count("&lt;img src=x&gt;") == 8 and "&lt;|end|&gt;" in html


def test_compare_passes_over_damaged_lines_of_metrics(cli, runs):
    damaged = shutil.copytree(runs / "last", Path("damaged"))
    with (damaged / "metrics.jsonl").open("a") as file:
        file.write('{"loss": 1}\n{"step": "3", "loss": null}\n{"step": 3, "val_loss": [1]}\n{"st')
    status, out, _ = cli("compare", runs / "last", damaged)
    table = {words[0]: words[1:] for line in out.splitlines() if (words := line.split())}
    assert status == 0 and table["val_loss"] == 2 * [f"{exported_line(runs / 'last')['val_loss']:.4g}"]


def test_only_a_card_that_nobody_has_edited_is_replaced(tmp_path):
    card, settings = tmp_path / "README.md", {"task.name": "sft", "loss.table": "/home/me/table.pt"}
    for step in (1, 2):
        write_model_card(tmp_path, "org/model", settings, step, {})
    assert "for 2 steps" in card.read_text() and "/home" not in card.read_text()
    assert ModelCard.load(card).data.base_model == "org/model"
    for text in (card.read_text().replace("Model card", "Mine"), card.read_text() + "More.", "# Mine"):
        card.write_text(text)
        write_model_card(tmp_path, "org/model", settings, 3, {})
        assert card.read_text() == text


def test_compare_fits_the_terminal_and_puts_a_score_under_its_run(cli, runs, monkeypatch):
    rows = write_rows(Path("rows.jsonl"), [{"prompt": "Q", "completion": "A"}])
    options = [
        f"data.test={rows}",
        "trainer.accelerator=cpu",
        "generate.max_new_tokens=2",
        "rewards=overlong",
    ]
    for name, model in {"of_worst": runs / "worst", "of_base": runs / "base"}.items():
        assert cli("predict", f"model.path={model}", f"output_dir={name}", *options)[0] == 0
    out = cli("compare", runs / "last", "of_worst", runs / "worst")[1]
    table = {words[0]: words[1:] for line in out.splitlines() if (words := line.split())}
    assert table["Metric"] == ["last", "worst"] and table["test_rewards/overlong"] == ["-", "-1"]
    assert "predict on rows.jsonl:" in out

    monkeypatch.setattr(console.out, "_width", 48)
    out = cli("compare", runs / "last", "of_worst", runs / "worst", "of_base")[1]
    assert max(map(len, out.splitlines())) <= 48
    scores = [line.split()[1:] for line in out.splitlines() if line.startswith("test_reward ")]
    assert scores == [["-", "-1"], ["-1"]]


def test_a_runs_folder_stands_for_its_model(cli, runs):
    options = ["task=dpo", "peft=lora", "trainer.max_steps=1", "trainer.accelerator=cpu", "logger=none"]
    assert (
        cli(
            "train",
            f"model.path={runs / 'last'}",
            f"model.reference={runs / 'worst'}",
            "output_dir=next",
            *options,
        )[0]
        == 0
    )
    base = json.loads(Path("next/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == str(runs / "last/hf")
    rows = write_rows(Path("pairs.jsonl"), [{"prompt": "Q", "chosen": "A", "rejected": "B"}])
    assert cli("evaluate", "task=dpo", "model.path=next", f"data.test={rows}", options[3])[0] == 0
    shutil.rmtree("next/hf")
    assert "has no model yet" in cli("plan", "model.path=next")[2]

import json

import lightning
import pytest
import transformers

from nemo_lite.cli import main
from nemo_lite.commands.verify import check
from tests.models import FAMILIES, make_model, write_rows
from tests.parity import GradientRecorder, prepare, run_checks
from tests.test_plan import model_folder


def test_a_shrunken_model_needs_no_weights_and_matches(tmp_path, capsys):
    model = make_model(tmp_path / "model", model_type="qwen3")
    (model / "model.safetensors").unlink()
    config = json.loads((model / "config.json").read_text())
    large = {"hidden_size": 8192, "num_hidden_layers": 80, "layer_types": ["full_attention"] * 80}
    (model / "config.json").write_text(json.dumps(config | large))
    layout = ["trainer.accelerator=cpu", "trainer.devices=2", "parallel.pp=2", "data.global_batch_size=4"]
    assert main(["verify", "--shrink", "task=dpo", f"model.path={model}", *layout]) == 0
    printed = capsys.readouterr().out
    assert "(PP=2) matches transformers" in printed and "model.layers." in printed


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {}),
        ("qwen2_moe", {}),
        ("mixtral", {}),
        ("granitemoe", {}),
        ("glm4_moe", {"head_dim": 128}),
        ("qwen3_5", {}),
        ("qwen3_5_moe", {}),
        ("gemma3", {}),
        ("gemma4", {"hidden_size_per_layer_input": 0}),
        ("gpt_oss", {}),
    ],
)
def test_a_published_shape_is_planned_and_verified_from_its_config_alone(family, changes, tmp_path, capsys):
    model = model_folder(tmp_path / "model")
    config = transformers.AutoConfig.for_model(family)
    # A real vocabulary would make the test slow, and changes nothing else.
    config.get_text_config().update(changes | {"vocab_size": 320, "pad_token_id": 0})
    config.save_pretrained(tmp_path / "model")
    assert main(["plan", model, "peft=lora", "trainer.devices=8", "--gpu-memory=1000"]) == 0
    assert "Activations" in capsys.readouterr().out
    assert main(["verify", "--shrink", model, "trainer.accelerator=cpu", "data.global_batch_size=1"]) == 0
    assert "Back end: torch" in capsys.readouterr().out


def test_a_mismatch_gives_a_failing_status(monkeypatch, capsys):
    expected_step = check.expected_step

    def with_a_doubled_gradient(*arguments):
        expected = expected_step(*arguments)
        expected.gradients["model.norm.weight"] *= 2
        return expected

    monkeypatch.setattr(check, "expected_step", with_a_doubled_gradient)
    assert main(["verify", "trainer.accelerator=cpu", "data.global_batch_size=2"]) == 1
    printed = capsys.readouterr().out
    assert "5.0e-01  model.norm.weight" in printed and "DOES NOT match" in printed


def test_the_step_is_checked_away_from_the_start_where_half_of_an_adapter_has_no_gradient(tmp_path):
    recorder = GradientRecorder()
    assert run_checks({"": prepare(tmp_path, "sft", "peft=lora")}, recorder)[""].passed
    assert {gradient.any().item() for name, gradient in recorder.gradients.items() if "lora_A" in name} == {
        True
    }


def test_the_reference_pass_is_checked_and_not_read_from_the_cache(capsys):
    for _ in range(2):
        assert main(["verify", "task=dpo", "trainer.accelerator=cpu", "data.global_batch_size=2"]) == 0
    assert "came from the cache" not in capsys.readouterr().out


def test_rows_without_a_gradient_get_a_message(tmp_path, capsys):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "chosen": "same", "rejected": "same"}])
    assert main(["verify", "task=reward", "trainer.accelerator=cpu", f"data.train={rows}"]) != 0
    assert "nothing to compare" in capsys.readouterr().err


class ShiftLoss(lightning.Callback):
    """A divisor that is one target too large changes the loss by about this much."""

    def on_train_batch_end(self, trainer, module, outputs, *_):
        outputs["metrics"]["loss"] *= 0.99


def test_in_bf16_the_tolerances_follow_transformers_and_a_loss_that_is_1_percent_off_fails(tmp_path):
    check = prepare(tmp_path, "sft", "precision=bf16", FAMILIES["mixtral"])
    right, shifted = (run_checks({"": check}, *callbacks)[""] for callbacks in ([], [ShiftLoss()]))
    assert right.passed and max(right.tolerances.gradients.values()) < 0.1
    assert not shifted.passed and shifted.errors.gradients == right.errors.gradients


def test_in_bf16_idle_experts_and_close_calls_between_groups_are_no_failure(tmp_path):
    many = {"n_routed_experts": 256, "n_group": 8, "topk_group": 4, "moe_intermediate_size": 16}
    check = prepare(
        tmp_path, "sft", "precision=bf16 data.global_batch_size=2", FAMILIES["deepseek_v3"] | many
    )
    assert run_checks({"": check})[""].passed

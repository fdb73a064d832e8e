"""Whole runs of GRPO and distillation: what they skip, write, refuse and resume."""

import math
import signal
from unittest import mock

import lightning
import numpy as np
import pytest
import torch

import nemo_lite
from nemo_lite import NemoLiteError, Preempted
from nemo_lite.data.prompts import Prompter
from nemo_lite.rollouts.experience import advantages
from tests.models import FAMILIES, make_model, metric_lines, write_rows
from tests.online.checks import ROWS, reward
from tests.online.runs import REWARD, completions, inputs, lines_in, train
from tests.online.test_tools import anything, look
from tests.run.runs import Signal, assert_same_run, saved_steps, weights
from tests.settings import config_for

EVERY_STEP = "task.rollouts_every_n_steps=1", "resume=auto"


def test_the_bundled_recipe_learns(tmp_path):
    train(tmp_path, "task=grpo", "trainer.max_steps=8", "data.global_batch_size=8", "optim.lr=1e-2")
    first, *_, last = metric_lines(tmp_path, "val_reward")
    assert first["val_reward"] < 0.1 and last["val_reward"] > 0.8
    assert list(completions(tmp_path)) == ["step-000001.jsonl"]
    assert metric_lines(tmp_path)[0]["entropy"] == pytest.approx(math.log(261), abs=0.05)


def test_a_generation_that_is_broken_off_resumes_in_another_layout(tmp_path):
    recipe = [*inputs(tmp_path, **FAMILIES["qwen3_moe"]), REWARD, *EVERY_STEP, "trainer.max_steps=4"]
    recipe += ["task.steps_per_generation=3", "loss.beta=0.1", "peft=lora"]
    train(tmp_path / "whole", *recipe)
    with pytest.raises(Preempted):
        train(tmp_path / "broken", *recipe, callbacks=[Signal(signal.SIGUSR1, 1)])
    for change in (
        "generate.top_k=5",
        "rewards.own={function:tests.online.checks.reward,weight:2}",
        "loss.epsilon=0.3",
    ):
        with pytest.raises(NemoLiteError, match="a resume invariant has changed"):
            train(tmp_path / "broken", *recipe, change.replace("rewards.", "++rewards."))
    train(
        tmp_path / "broken",
        *recipe,
        "trainer.devices=2",
        "parallel.tp=2",
        "parallel.ep=2",
        "task.reward_timeout=99",
    )
    assert_same_run(tmp_path / "broken", tmp_path / "whole", 2e-4)
    assert completions(tmp_path / "broken") == completions(tmp_path / "whole")
    assert len(completions(tmp_path / "whole")) == 4


def test_a_distillation_resumes_to_the_bit_and_only_under_its_teacher(tmp_path):
    teachers = [make_model(tmp_path / f"teacher{seed}", seed=seed) for seed in (1, 2)]
    recipe = [*inputs(tmp_path, "distill"), *EVERY_STEP, "task.on_policy=0.3", "trainer.max_steps=3"]
    recipe += [f"model.teacher={teachers[0]}", f"data.val={tmp_path}/rows.jsonl", REWARD]
    result = train(tmp_path / "whole", *recipe)
    assert result.metrics.keys() >= {"val_divergence", "val_agreement", "val_reward"}
    with pytest.raises(Preempted):
        train(tmp_path / "broken", *recipe, callbacks=[Signal(signal.SIGUSR1, 1)])
    with pytest.raises(NemoLiteError, match=r"model.teacher \(another teacher\)"):
        train(tmp_path / "broken", *recipe, f"model.teacher={teachers[1]}")
    train(tmp_path / "broken", *recipe)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert completions(tmp_path / "broken") == completions(tmp_path / "whole")
    assert list(map(len, completions(tmp_path / "whole").values())) == [1, 1, 1]


def test_a_failed_reward_saves_the_run_and_a_mended_one_goes_on(tmp_path):
    def own(trainer_state, **columns):
        return reward(**columns) if trainer_state.global_step < 2 or is_mended else 1 / 0

    recipe, is_mended = [*inputs(tmp_path), *EVERY_STEP, "trainer.max_steps=3"], False
    with pytest.raises(NemoLiteError, match=r"reward own .* ZeroDivisionError.* Step 2 is saved"):
        train(tmp_path / "broken", *recipe, rewards=[own])
    assert saved_steps(tmp_path / "broken") == [2]
    is_mended = True
    for name in "broken", "whole":
        train(tmp_path / name, *recipe, rewards=[own])
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_validation_that_a_reward_broke_off_is_made_up_for(tmp_path):
    def own(trainer_state, completions, **_):
        assert trainer_state.global_step not in failures
        return [{2: 2, 4: 1}.get(trainer_state.global_step, 0)] * len(completions)

    recipe = [*inputs(tmp_path, "sft"), f"data.val={tmp_path}/rows.jsonl", "checkpoint.monitor=val_reward"]
    recipe += ["trainer.max_steps=4", "resume=auto"]
    for failures in (2,), (4,):
        with pytest.raises(NemoLiteError, match=f"Step {failures[0]} is saved"):
            train(tmp_path / "broken", *recipe, rewards=[own])
    failures = ()
    for name in "broken", "whole":
        assert train(tmp_path / name, *recipe, rewards=[own]).metrics["step"] == 2
        assert [line["step"] for line in metric_lines(tmp_path / name, "val_reward")] == [0, 2, 4]
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_validation_replies_come_from_the_average_that_is_exported(tmp_path):
    recipe = [*inputs(tmp_path), REWARD, "optim.lr=0.05", "trainer.max_steps=2"]
    average = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.9)
    data = [f"data.{split}={tmp_path}/rows.jsonl" for split in ("val", "test")]
    train(tmp_path / "run", *recipe, *data, callbacks=[average])
    val, test = (lines_in(tmp_path / f"run/replies/{split}-step-000002.jsonl") for split in ("val", "test"))
    assert val == test


def test_a_row_that_is_drawn_twice_gets_other_samples(tmp_path):
    recipe, few = [*inputs(tmp_path), REWARD, *EVERY_STEP], write_rows(tmp_path / "few.jsonl", ROWS[:1])
    recipe += [f"data.train=[{tmp_path}/rows.jsonl,{few}]", "data.weights=[1,1]", "trainer.max_steps=1"]
    train(tmp_path / "run", *recipe)
    (lines,) = completions(tmp_path / "run").values()
    assert len({row for row, *_ in lines}) == 3 and len({str(tokens) for *_, tokens in lines}) == 12


def test_each_prompt_is_tokenized_once_a_step(tmp_path):
    with mock.patch.object(Prompter, "encode", autospec=True, side_effect=Prompter.encode) as encode:
        train(tmp_path / "run", *inputs(tmp_path), REWARD, "trainer.max_steps=1")
    assert encode.call_count == 4


def test_a_second_trainer_samples_anew_from_the_weights_as_they_are(tmp_path):
    config = config_for("trainer.accelerator=cpu", *inputs(tmp_path), REWARD, "optim.lr=0.05")
    module, sampled = nemo_lite.GPTModule.from_config(config), []
    for _ in range(2):
        trainer = lightning.Trainer(
            strategy=nemo_lite.MegatronStrategy.from_config(config),
            accelerator="cpu",
            max_steps=1,
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(module, datamodule=nemo_lite.DataModule.from_config(config))
        sampled.append([line["completion_ids"] for line in module.rollouts])
    torch.distributed.destroy_process_group()
    assert len(sampled[1]) == 12 and sampled[1] != sampled[0]


def test_rows_that_leave_no_room_for_a_reply_cost_only_their_own_samples(tmp_path, capsys):
    """The rows were measured before the tool's description was added to them."""
    texts = "a" * 1000, "b" * 1000, "c", "d" * 1000
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in texts]
    recipe = [*inputs(tmp_path, rows=rows, max_position_embeddings=1100), "data.chat_template=with_tools"]
    recipe += [*EVERY_STEP, "data.global_batch_size=2", "data.shuffle=false"]
    train(tmp_path / "run", *recipe, "trainer.max_steps=2", tools=[look], rewards=[anything])
    assert [line["step"] for line in metric_lines(tmp_path / "run")] == [1, 2]
    assert [row for lines in completions(tmp_path / "run").values() for row, *_ in lines] == [2, 2, 2]
    assert "".join(capsys.readouterr()).count("gets no reply") == 3


def test_a_row_keeps_its_weight_when_the_student_answers_it(tmp_path):
    recipe = inputs(tmp_path, "distill", [row | {"heavy": 100} for row in ROWS])
    recipe += [f"model.teacher={make_model(tmp_path / 'teacher', hidden_size=64)}", "task.on_policy=0.5"]
    plain = train(tmp_path / "plain", *recipe, "trainer.max_steps=1")
    heavy = train(tmp_path / "heavy", *recipe, "trainer.max_steps=1", "+data.columns.weight=heavy")
    assert heavy.metrics["loss"] == pytest.approx(plain.metrics["loss"], rel=1e-5)


def judged(completions, key, log_metric, **_):
    log_metric("reward", 7)
    return [len(key)] * len(completions)


def test_a_reward_neither_leaks_its_key_nor_overwrites_our_metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-hidden")
    given = f"+rewards.judged={{function:{__name__}.judged,key:${{oc.env:JUDGE_KEY}}}}"
    result = train(tmp_path / "run", *inputs(tmp_path), given, "trainer.max_steps=1", "logger=tensorboard")
    assert (result.metrics["reward"], result.metrics["logged/reward"]) == (9, 7)
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert [path.name for path in files if b"sk-hidden" in path.read_bytes()] == []
    assert {path.name for path in files if b"JUDGE_KEY" in path.read_bytes()} >= {
        "config.yaml",
        "hparams.yaml",
    }


def test_the_model_opens_where_its_rewards_key_is_not_set(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "sk-hidden")
    given = f"+rewards.judged={{function:{__name__}.judged,key:${{oc.env:JUDGE_KEY}}}}"
    train(tmp_path / "run", *inputs(tmp_path), given, "trainer.max_steps=1")
    monkeypatch.delenv("JUDGE_KEY")
    paths = f"model.path={tmp_path}/run", f"data.test={tmp_path}/rows.jsonl", f"output_dir={tmp_path}/out"
    nemo_lite.predict(config_for("trainer.accelerator=cpu", "generate.max_new_tokens=2", *paths))
    assert len(lines_in(tmp_path / "out/predictions.jsonl")) == len(ROWS)


class Tokens(lightning.Callback):
    """The real tokens that each step's training passes compute."""

    def on_train_start(self, trainer, module):
        self.steps, run = [], module.engine.forward_backward

        def counted(step, *arguments):
            self.steps.append(sum(int((batch.uses > 0).sum()) for batch in step.micro_batches))
            return run(step, *arguments)

        module.engine.forward_backward = counted


def test_a_prompt_is_computed_once_and_a_group_that_ties_not_at_all(tmp_path, capsys):
    def first_step_only(trainer_state, completion_ids, is_tied, **_):
        pairs = zip(completion_ids, is_tied, strict=True)
        return [0.1 if tied or trainer_state.global_step else sum(ids) for ids, tied in pairs]

    recipe = [*inputs(tmp_path), *EVERY_STEP, "data.global_batch_size=8", "optim.schedule=constant"]
    once = train(
        tmp_path / "run",
        *recipe,
        "trainer.max_steps=1",
        rewards=[first_step_only],
        callbacks=[tokens := Tokens()],
    )
    lines = [
        line
        for line in lines_in(tmp_path / "run/rollouts/step-000001.jsonl")
        if not ROWS[line["row"]]["is_tied"]
    ]
    shared = sum(len(line["prompt_ids"]) - 1 for line in lines if line["sample"] == 0)
    assert tokens.steps == [shared + sum(1 + len(line["completion_ids"]) for line in lines)]
    before = {name: tensor.clone() for name, tensor in weights(once.hf_dir).items()}

    capsys.readouterr()
    twice = train(
        tmp_path / "run", *recipe, "trainer.max_steps=2", rewards=[first_step_only], callbacks=[tokens]
    )
    assert tokens.steps == [0] and "all completions got the same reward" in "".join(capsys.readouterr())
    assert [twice.metrics[name] for name in ("loss", "grad_norm", "frac_reward_zero_std")] == [0, 0, 1]
    assert not torch.equal(
        weights(twice.hf_dir)["lm_head.weight"], before["lm_head.weight"]
    )  # Adam's momentum


class Imitation(torch.nn.Module):
    """A loss of one's own that learns from a tie too."""

    def forward(self, tokens):
        return -(1 + tokens.advantages) * tokens.policy


def test_ties_are_trained_under_a_loss_that_learns_from_them(tmp_path):
    own = "loss=custom", f"loss._target_={__name__}.Imitation", "trainer.max_steps=1", "trainer.devices=1"
    result = train(
        tmp_path / "run", *inputs(tmp_path), *own, rewards=[lambda completions: [1] * len(completions)]
    )
    assert result.metrics["loss"] > 4 and result.metrics["grad_norm"] > 0


class ChooseOtherwise(lightning.Callback):
    """In training the routers would choose other experts than in generation, as rounding can make them."""

    def on_train_start(self, trainer, module):
        def shifted(choices):
            return (choices + 1) % 4 if torch.is_grad_enabled() else choices

        if routers := getattr(module.engine.network, "routers", None):
            routers.steering["other"] = lambda _number, _scores, choices: shifted(choices)
        for name, part in module.model.named_modules():
            if name.endswith("router.choose"):
                part.register_forward_hook(lambda _part, _inputs, choices: shifted(choices))


@pytest.mark.parametrize(
    "overrides",
    [
        "task.replay_routes=false",
        "model.backend=transformers model.recompute=full",
        "trainer.devices=4 parallel.tp=2 parallel.pp=2",
    ],
)
def test_training_takes_the_experts_that_the_sampler_chose(tmp_path, overrides):
    recipe = [*inputs(tmp_path, **FAMILIES["qwen2_moe"]), REWARD, "trainer.max_steps=1", *overrides.split()]
    gap = train(tmp_path / "run", *recipe, callbacks=[ChooseOtherwise()]).metrics[
        "sampling/sampling_logp_difference/max"
    ]
    assert gap > 1e-2 if "false" in overrides else gap < 1e-5


def test_validation_scores_replies_of_any_task_and_chooses_the_export(tmp_path):
    def by_step(trainer_state, completions, solution, **_):
        assert set(solution) <= {row["completion"] for row in ROWS} and isinstance(completions[0], str)
        return [float(trainer_state.global_step == 2 and answer == "tna") for answer in solution]

    other = write_rows(tmp_path / "other.jsonl", ROWS[1:3])
    recipe = [*inputs(tmp_path, "sft"), f"data.val=[{tmp_path}/rows.jsonl,{other}]", f"data.test={other}"]
    recipe += ["generate.val_samples=2", "generate.val_temperature=1", "checkpoint.monitor=val_reward"]
    result = train(tmp_path / "run", *recipe, "trainer.max_steps=4", "logger=tensorboard", rewards=[by_step])
    expected = {"step": 2, "val_reward": 0.1, "val_rewards/by_step": 0.1, "val_pass_at_k": 0.1}
    expected |= {"val_reward/rows": 1 / 8, "val_reward/other": 0, "test_reward": 0}
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
    first, second, *_ = lines_in(tmp_path / "run/replies/val-step-000002.jsonl")
    assert (first["prompt"][-4:], first["reward"]) == ("ant:", 1) and first["completion"] != second[
        "completion"
    ]
    assert any(b"val_replies" in path.read_bytes() for path in (tmp_path / "run").rglob("events.*"))


@pytest.mark.parametrize(("overrides", "samples"), [([], 1), (["generate.samples=8"], 8)])
def test_evaluate_scores_the_prompts_of_grpo(tmp_path, overrides, samples):
    def tied(is_tied, completions):
        seen.extend(completions)
        return is_tied

    (task, model, *_), seen = inputs(tmp_path), []
    given = [task, model, f"data.test={tmp_path}/rows.jsonl", "generate.max_new_tokens=4", *overrides]
    nemo_lite.evaluate(
        config_for("trainer.accelerator=cpu", f"output_dir={tmp_path}/out", *given), rewards=[tied]
    )
    assert metric_lines(tmp_path / "out", "test_reward")[0]["test_reward"] == 1 / 8
    assert len(seen) == 8 * samples
    assert f"  samples: {samples}\n" in (tmp_path / "out/config.yaml").read_text()


def test_advantages_by_hand():
    rewards = np.array([[1, 3, np.nan], [0.1, 0.1, 0.1], [np.nan, 5, np.nan]])
    centred = np.array([[-1, 1, 0], [0, 0, 0], [0, 0, 0]])
    for scale, divisor in {
        "none": 1,
        "group": 2**0.5 + 1e-4,
        "batch": np.nanstd(rewards, ddof=1) + 1e-4,
    }.items():
        np.testing.assert_allclose(advantages(rewards, scale), centred / divisor, rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("task=grpo data.train={rows}", "needs a reward"),
        ("task=grpo generate.samples=1", "generate.samples of 2 or more"),
        ("task=grpo model.reference={model}", "model.reference has no effect"),
        ("task=grpo data.overlong=truncate", "Cutting a prompt"),
        ("task=grpo task.max_turns=2", "task.max_turns has no effect"),
        ("task=grpo loss=cispo +loss.epsilon=0.1", "loss.epsilon is not an option of loss=cispo"),
        ("task=grpo generate.val_samples=4", "set generate.val_temperature"),
        ("task=grpo callbacks=early_stopping", "val_loss is not a metric of this run"),
        ("task=grpo task.tools=[json.dumps]", "'dumps' must be a function with type hints"),
        ("task=sft generate.max_new_tokens=5", "generates nothing without rewards"),
        ("task=sft rewards=[exact_match] generate.temperature=1", "validation takes generate.val_samples"),
        ("task=sft rewards=[exact_match] data.train={rows}", "score only the replies to validation"),
        ("task=sft model.teacher={model}", "are for task=distill"),
        ("task=distill model.path={model}", "needs model.teacher"),
        ("task=distill task.on_policy=0 generate.top_k=4", "generates nothing without rewards"),
        (
            "task=distill model.teacher={other}",
            r"model.teacher: .* 2 token\(s\) differ. Id 97 is 'a' to the student",
        ),
        (
            "task=distill model.teacher={model} trainer.devices=2 parallel.pp=2",
            "model.teacher: parallel.pp=2 is more",
        ),
        ("task=distill model.teacher={short}", "model.teacher: .* has a context of 40 tokens"),
        ("task=distill loss=custom loss._target_=torch.nn.Identity", "takes only loss=jsd"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_starts(tmp_path, overrides, message):
    paths = {"rows": write_rows(tmp_path / "rows.jsonl", ROWS)}
    for name, config in {
        "model": {"num_hidden_layers": 1},
        "other": {},
        "short": {"max_position_embeddings": 40},
    }.items():
        if f"{{{name}}}" in overrides:
            paths[name] = make_model(tmp_path / name, **config)
    if "other" in paths:
        tokenizer = paths["other"] / "tokenizer.json"
        tokenizer.write_text(
            tokenizer.read_text().replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97')
        )
    with pytest.raises(NemoLiteError, match=message):
        train(tmp_path / "run", *overrides.format(**paths).split())
    assert not (tmp_path / "run" / "metrics.jsonl").exists()

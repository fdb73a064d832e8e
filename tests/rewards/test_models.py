import lightning
import pytest
import torch
import torch.distributed as dist
import transformers

from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.rewards import RewardFailed
from tests.models import make_model, metric_lines, train
from tests.rewards.helpers import CPU, QUESTION, group, on_ranks, rewards_for, scored

GROUPS = [group(["Yes.", "No, not at all.", ""]), group([" ant", " bee"], prompt="An animal:")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reward")
    options = ["task=reward", "peft=lora", "trainer.max_steps=2", "data.global_batch_size=4", "optim.lr=1e-2"]
    return train(folder / "run", f"model.path={make_model(folder / 'base')}", *options).output_dir


def transformers_scores(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    rows = [tokenizer.apply_chat_template(QUESTION + each) for each in GROUPS[0].completions]
    rows += [tokenizer(GROUPS[1].prompts[0] + each + tokenizer.eos_token) for each in GROUPS[1].completions]
    with torch.no_grad():
        return [model(torch.tensor([row["input_ids"]])).logits.item() for row in rows]


@pytest.mark.parametrize(
    ("part", "layout"),
    [("", []), ("hf/adapter", ["trainer.devices=4", "parallel.tp=2", "parallel.gtp=2"])],
)
def test_a_reward_model_scores_as_transformers_does(run, part, layout):
    rewards = rewards_for(f"+rewards.judge={{model:{run / part}}}", *layout)

    def work():
        scores = rewards.score(enumerate(GROUPS), dist.group.WORLD, CPU)
        return gather_objects([each for index in (0, 1) for each in scores.totals(index)], dist.group.WORLD)

    expected = transformers_scores(run / "hf")
    for found in on_ranks(work, *layout):
        assert found == pytest.approx(expected, abs=1e-5)


def test_a_completion_beyond_its_context_is_not_passed_over(run):
    entry, long = f"+rewards.judge={{model:{run}}}", [group(["a b" * 3000, "a b" * 3001])]
    with pytest.raises(RewardFailed, match=r"The reward judge .* it reads at most"):
        scored(rewards_for(entry), long)
    first, second = scored(rewards_for(entry, "+rewards.judge.overlong=truncate"), long).totals(0)
    assert first == pytest.approx(second)


class AfterTheTrial(lightning.Callback):
    def on_train_start(self, trainer, module):
        assert [bool(each._loaded) for each in module.prepared.scoring.rewards.models] == [True]


def test_it_takes_its_memory_before_the_first_step_and_serves_any_layout(run, tmp_path):
    recipe = ["task=grpo", f"+rewards.judge.model={run}", "generate.max_new_tokens=4", "trainer.max_steps=2"]
    recipe += ["data.global_batch_size=2", "data.val_fraction=0"]
    train(tmp_path / "one", *recipe, callbacks=[AfterTheTrial()])
    train(tmp_path / "two", *recipe, "trainer.devices=2", "parallel.gtp=2", callbacks=[AfterTheTrial()])
    one, two = ([line["grad_norm"] for line in metric_lines(tmp_path / each)] for each in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4) and min(one) > 0

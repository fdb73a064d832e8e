"""For the completions that a run drew, its second step has TRL's loss, metrics and gradients, on every rank.

One generation feeds two steps, so in the second the ratios differ from one, and the clip is active.
"""

import datasets
import pytest
import torch
import transformers
import trl

from tests.models import FAMILIES
from tests.online.checks import END_TOKENS, ROWS, noise, recipe, records_fixture, reward
from tests.reference_trainers import quiet
from tests.test_layouts import MODELS, OPTIONS

SAMPLES, LONGEST, TEMPERATURE = 3, 9, 0.8
# Each word's overrides, and TRL's options for the same.
OWN = {
    "dapo": ("loss.epsilon_high=0.28", {"epsilon_high": 0.28}),
    "grpo": ("loss=grpo", {"loss_type": "grpo"}),
    "dr_grpo": ("loss=dr_grpo task.scale_rewards=none", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "gspo": (
        "loss=gspo loss.epsilon=0.03",
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.03},
    ),
    "cispo": ("loss=cispo loss.epsilon_high=1.1", {"loss_type": "cispo", "epsilon_high": 1.1}),
    "sapo": ("loss=sapo", {"loss_type": "sapo"}),
    "kl": ("loss.beta=0.3", {"beta": 0.3}),
    "masked": ("task.mask_truncated=true", {"mask_truncated_completions": True}),
    "uncorrected": ("task.sampler_correction=null", {"vllm_importance_sampling_correction": False}),
    "own_routes": ("task.replay_routes=false", {}),
    "transformers": ("model.backend=transformers", {}),
}
CASES = {
    1: [
        *("dapo", "grpo kl masked", "dr_grpo kl", "gspo kl masked", "cispo kl nf4", "sapo masked padded"),
        *("dapo kl lora uncorrected rows", "gspo kl transformers", "grpo qwen3_moe own_routes kl"),
    ],
    2: [
        *("gspo cp kl", "dapo sp kl masked gemma4_text", "cispo pp kl lora tied", "sapo gtp kl"),
        *("dapo qwen3_moe ep own_routes", "grpo dp transformers kl lora", "dr_grpo tp qwen3_5_text"),
    ],
    4: ["gspo sp cp kl masked", "dapo vpp five dp kl"],
}


def config_of(case, ranks, folder):
    words = case.split()
    overrides = " ".join(OWN[word][0] if word in OWN else OPTIONS.get(word, "") for word in words).split()
    overrides += [f"trainer.devices={ranks}", "task.steps_per_generation=2", f"generate.samples={SAMPLES}"]
    overrides += [f"generate.max_new_tokens={LONGEST}", f"generate.temperature={TEMPERATURE}"]
    model = {key: value for word in words for key, value in (MODELS | FAMILIES).get(word, {}).items()}
    return recipe(folder, ["task=grpo", *overrides], **model)


records = records_fixture(config_of)


def trl_step(record, options):
    """TRL scores the completions under the first weights, and then takes its loss under the second."""
    lines, model = record.lines, record.model(1)

    def rollouts(prompts, trainer):
        ids = {key: [line[key] for line in lines] for key in ("prompt_ids", "completion_ids")}
        return ids | {"logprobs": [noise(each) for each in ids["completion_ids"]]}

    arguments = trl.GRPOConfig(
        output_dir=record.folder / "trl",
        use_cpu=True,
        bf16=False,
        report_to="none",
        activation_checkpointing=False,
        per_device_train_batch_size=len(lines),
        num_generations=SAMPLES,
        max_completion_length=LONGEST,
        temperature=TEMPERATURE,
        router_aux_loss_coef=0.0,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=2.0,
        **options,
    )
    rows = [{key: ROWS[line["row"]][key] for key in ("prompt", "is_tied")} for line in lines]
    tokenizer = transformers.AutoTokenizer.from_pretrained(record.folder / "model")
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(
        model, reward, arguments, data, processing_class=tokenizer, rollout_func=rollouts
    )
    trainer.eos_token_ids, trainer.current_gradient_accumulation_steps = END_TOKENS, 1
    inputs = trainer._generate_and_score_completions(rows) if model.train() else None
    tokens = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
    mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1)
    with torch.no_grad():
        old, *_ = trainer._get_per_token_logps_and_entropies(
            model, tokens, mask, inputs["completion_ids"].shape[1]
        )
    inputs |= {
        "old_per_token_logps": old,
        "sampling_per_token_logps": old + inputs["sampling_per_token_logps"],
    }
    model.load_state_dict(record.model(2).state_dict())
    trainer.use_vllm = True
    loss = trainer._compute_loss(model, inputs)
    loss.backward()
    metrics = {name: values[-1] for name, values in trainer._metrics["train"].items()}
    return model, inputs["advantages"].tolist(), metrics | {"loss": loss.item()}


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks in CASES for case in CASES[ranks]])
def test_the_step_is_trls(records, ranks, case):
    record, words = records(ranks, case), case.split()
    with quiet():
        model, advantages, theirs = trl_step(
            record, {k: v for word in words if word in OWN for k, v in OWN[word][1].items()}
        )
    ours = record.metrics
    assert [line["advantage"] for line in record.lines] == pytest.approx(advantages, abs=1e-4)
    record.assert_gradients(model)
    names = ["loss", "reward", "reward_std", "rewards/reward/mean", "completions/mean_length"]
    names += ["completions/clipped_ratio"]
    kinds = ("clip", "cispo", *(("kl", "sampling") if "kl" in words else ()))  # With KL, all are trained.
    names += [name for name in ours if name in theirs and name.startswith(kinds)]
    assert {name: ours[name] for name in names} == pytest.approx(
        {name: theirs[name] for name in names}, abs=1e-5
    )
    assert 0 < ours["completions/clipped_ratio"] < 1 and ours["frac_reward_zero_std"] >= 0.25
    assert "sapo" in words or ours.get("clip_ratio/region_mean", ours.get("cispo_clip_ratio")) > 0

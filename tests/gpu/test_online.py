"""GRPO and distillation in bf16, on the kernels and in CUDA graphs."""

import signal

import pytest

from nemo_lite.support.errors import Preempted
from tests.gpu.test_layouts import MODEL, MOE, assert_all_match, on_gpu
from tests.models import make_model, metric_lines, train, write_rows
from tests.online.checks import END_TOKENS, ROWS
from tests.online.test_verify import checks_of
from tests.run.runs import Signal, assert_same_run

pytestmark = pytest.mark.gpu
TEACHER = MODEL | {"hidden_size": 2 * MODEL["hidden_size"], "vocab_size": 330}
GROUPS = {
    "grpo": (1, [("loss.beta=0.2 generate.temperature=0.7", None), ("loss=gspo model.backend=torch", None)]),
    "distill": (
        1,
        [("", TEACHER), ("loss.beta=0.3 model.teacher_quantize=nf4", TEACHER), ("precision=fp8", TEACHER)],
    ),
    "split": (
        2,
        [
            ("parallel.tp=2 loss.beta=0", TEACHER),
            ("parallel.gtp=2", TEACHER),
            ("parallel.cp=2 loss.beta=0.1", None),
        ],
    ),
}


@pytest.mark.parametrize("group", GROUPS)
def test_gradients_equal_transformers(group, tmp_path):
    ranks, cases = GROUPS[group]
    assert_all_match(checks_of(tmp_path, cases, f"{on_gpu(ranks)} data.micro_batch_tokens=256", MODEL))


def test_grpo_with_experts_resumes_to_the_bit(tmp_path):
    model = make_model(tmp_path / "model", eos_token_id=END_TOKENS, **MODEL | MOE["qwen3_moe"])
    recipe = ["task=grpo", f"model.path={model}", f"data.train={write_rows(tmp_path / 'rows.jsonl', ROWS)}"]
    recipe += ["+rewards.own=tests.online.checks.reward", "data.global_batch_size=4", "optim.lr=1e-3"]
    recipe += ["generate.max_new_tokens=40", "task.steps_per_generation=2", "loss.beta=0.1"]
    recipe += ["trainer.accelerator=gpu", "trainer.devices=1", "trainer.max_steps=4", "resume=auto"]
    train(tmp_path / "whole", *recipe)
    with pytest.raises(Preempted):
        train(tmp_path / "broken", *recipe, callbacks=[Signal(signal.SIGUSR1, 1)])
    train(tmp_path / "broken", *recipe)
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    gaps = [line["sampling/sampling_logp_difference/mean"] for line in metric_lines(tmp_path / "whole")]
    print(f"CHECKED the sampler's gaps: {gaps}")
    assert max(gaps) < 0.02

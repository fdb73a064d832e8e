"""`verify` and `plan` take the tasks that generate."""

import re

import pytest

from nemo_lite import cli
from tests.models import FAMILIES, make_model
from tests.online.checks import ROWS
from tests.parity import assert_matches, prepare, run_checks


def checks_of(folder, cases, common, model):
    """Each case is a task's overrides, and then maybe the teacher's config."""
    checks = {}
    for number, (overrides, teacher) in enumerate(cases):
        (own := folder / str(number)).mkdir()
        if teacher is not None:
            overrides += f" model.teacher={make_model(own / 'teacher', seed=1, **teacher)}"
        given = f"{common} {overrides} cache_dir={own}/cache"
        checks[overrides] = prepare(own, "grpo" if teacher is None else "distill", given, model, ROWS)
    return checks


def test_gradients_equal_transformers(tmp_path):
    cases = [
        ("loss.beta=0.2 generate.temperature=0.7 model.router_aux_loss_coef=0.5", None),
        ("loss=gspo peft=lora", None),
        ("loss.beta=0.3", FAMILIES["gemma4_text"]),
    ]
    for report in run_checks(
        checks_of(tmp_path, cases, "data.micro_batch_tokens=64", FAMILIES["mixtral"])
    ).values():
        assert_matches(report, 1e-5)


@pytest.mark.parametrize(
    ("overrides", "line"),
    [
        # 256 replies of 16 tokens and 32 prompts of 60, in 2 layers with keys and values of 2 x 16 floats.
        ("task=grpo", r"cache for a rank's 256 replies takes up to 2\.9 MiB"),
        ("task=grpo loss.beta=0.1", r"The reference model +0\.4 MiB"),
        ("task=distill", r"The teacher +0\.4 MiB"),
    ],
)
def test_plan_counts_what_lies_beside_the_model(overrides, line, capsys):
    assert cli.main(["plan", "trainer.accelerator=cpu", *overrides.split()]) == 0
    assert re.search(line, capsys.readouterr().out)

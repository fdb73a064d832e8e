"""transformers' layers in bf16 on the GPU, with our kernels around them, against transformers in fp32."""

import pytest

from tests.any_model.families import check_for
from tests.any_model.test_gradients import OPTIONS, Padding
from tests.parity import run_checks, summary

pytestmark = pytest.mark.gpu

WIDE = {"hidden_size": 256, "initializer_range": 0.03}  # With heads of 64, our Triton attention runs.
# (task, family and options): (changes to the config, whether its rows are packed)
CASES = {
    "sft llama": (WIDE, True),
    "dpo llama nf4 full": (WIDE, True),
    "sft llama padded": (WIDE, False),
    "dpo gpt2 lora": (WIDE, True),
    "sft phi3 lora": (WIDE, True),
    "sft olmoe": (WIDE, True),
    "sft phi": (WIDE, True),
    "reward gemma3": (WIDE | {"head_dim": 256}, True),
    "sft gemma4_text": (WIDE | {"head_dim": 64, "global_head_dim": 512}, True),
    "dpo deepseek_v3": (WIDE | {"topk_group": 2}, True),
    "sft olmoe nf4": (WIDE, True),
    "sft gpt_oss lora": (WIDE | {"head_dim": 64}, True),
    "sft lfm2": (WIDE, False),
}


@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_transformers(case, tmp_path):
    (task, family, *words), (changes, is_packed) = case.split(), CASES[case]
    overrides = " ".join(
        ["trainer.accelerator=gpu trainer.devices=1 precision=bf16", *map(OPTIONS.get, words)]
    )
    check = check_for(tmp_path, task, family, overrides, **changes)
    (report,) = run_checks({case: check}, padding := Padding()).values()
    assert not isinstance(report, str) and report.passed, summary(report)
    assert padding.is_packed == is_packed, padding.why

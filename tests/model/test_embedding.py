"""The embedding's gradient in bf16, against transformers in fp32."""

import pytest

from tests.parity import assert_matches, prepare, run_checks


@pytest.mark.parametrize("options", ["", "model.backend=transformers", "trainer.devices=2 parallel.gtp=2"])
def test_a_token_that_occurs_thousands_of_times_gets_its_whole_gradient(options, tmp_path):
    """A sum in bf16 stops growing once it is 256 times its terms."""
    rows = [{"text": "a" * (60 + row)} for row in range(32)]
    one_micro_batch = "data.global_batch_size=32 data.micro_batch_tokens=4096"
    check = prepare(tmp_path, "sft", f"precision=bf16 {one_micro_batch} {options}", rows=rows)
    assert_matches(run_checks({"": check})[""], 5e-2)

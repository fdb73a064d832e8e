"""Rows that share a pack cannot see one another, not even one that holds a NaN."""

import lightning
import pytest
import torch

from tests.models import FAMILIES, make_model, train, write_rows

POISON = 200


class Scored(Exception):
    pass


class ScoreWithANan(lightning.Callback):
    def on_train_batch_start(self, trainer, module, step, *_):
        clean = module.engine.score(step)
        module.model.embedding.word_embeddings.weight.data[POISON] = torch.nan
        self.clean, self.poisoned = clean.cpu(), module.engine.score(step).cpu()
        raise Scored


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["granite", "qwen3_5_text", "gpt_oss"])
def test_a_nan_stays_in_its_row(tmp_path, family, accelerator):
    model = make_model(tmp_path / "model", **FAMILIES[family] | {"head_dim": 64})
    rows = [{"input_ids": [5] * 9}, {"input_ids": [POISON, *[6] * 5, POISON]}, {"input_ids": [7] * 4}]
    recipe = [f"model.path={model}", f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    recipe += ["data.shuffle=false", f"trainer.accelerator={accelerator}", "trainer.devices=1"]
    with pytest.raises(Scored):
        train(tmp_path / "run", *recipe, callbacks=[scores := ScoreWithANan()])
    assert scores.poisoned[1].isnan().any()
    # With other neighbours at an expert, a product may add in another order.
    torch.testing.assert_close(scores.poisoned[::2], scores.clean[::2])

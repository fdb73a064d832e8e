import datetime

import numpy as np
import pytest

from nemo_lite.bench.measure import _model_flops
from nemo_lite.training.prepared_run import PreparedRun
from tests.models import FAMILIES, make_model
from tests.settings import settings_for


@pytest.mark.parametrize("family", ["glm4_moe", "gemma4_moe"])
def test_mfu_counts_only_the_chosen_experts_on_transformers_layers_too(tmp_path, family):
    def flops(backend):
        settings = settings_for(f"model.path={model}", f"model.backend={backend}")
        return _model_flops(PreparedRun.prepare(settings, datetime.date.today()), np.arange(4), False)

    # Wide experts make attention's scores, which only our layers count, a small share.
    model = make_model(tmp_path / "model", **FAMILIES[family] | {"moe_intermediate_size": 1024})
    assert flops("transformers") == pytest.approx(flops("torch"), rel=0.03)

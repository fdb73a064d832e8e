"""A mixture of experts in the files: its checkpoints, its export, and what a rank holds to move them."""

import json
import math
import weakref
from types import SimpleNamespace

import lightning
import pytest
import torch
from safetensors.torch import save_file

from nemo_lite.checkpoint import tensors
from nemo_lite.checkpoint.index import read_index
from nemo_lite.hf import export_folder
from nemo_lite.training import state
from tests.checkpoint.test_layouts import DP, PP, TP, hop
from tests.models import FAMILIES, make_model
from tests.run import runs

EP, EXPERT_TP = [*DP, "parallel.ep=2"], [*TP, "parallel.expert_tp=2"]


def test_experts_one_by_one_resume_elsewhere_and_untrained_tensors_are_carried(tmp_path):
    base = make_model(tmp_path / "base", num_nextn_predict_layers=1, **FAMILIES["glm4_moe"])
    source = runs.weights(base) | {"model.layers.3.eh_proj.weight": torch.randn(4, 8).bfloat16()}
    save_file(source, base / "model.safetensors")
    runs.assert_same_run(
        tmp_path / "run", hop(tmp_path / "run", [EP, EXPERT_TP, PP], f"model.path={base}"), 1e-5
    )
    exported = runs.weights(tmp_path / "run/hf")
    assert exported.keys() == source.keys()
    for name, tensor in source.items():
        if "eh_proj" in name or "correction_bias" in name:
            torch.testing.assert_close(exported[name], tensor, atol=0, rtol=0)


@pytest.mark.parametrize("peft", ["none", "lora"])
def test_stacked_experts_resume_elsewhere(tmp_path, peft):
    base = make_model(tmp_path / "base", **FAMILIES["granitemoe"])
    expected = hop(tmp_path / "run", [EXPERT_TP, EP], f"model.path={base}", f"peft={peft}")
    runs.assert_same_run(tmp_path / "run", expected, 1e-5)
    assert runs.weights(tmp_path / "run/hf").keys() == runs.weights(base).keys()


class Watch(lightning.Callback):
    """On each rank, counts the experts' values that it reads, and the most that it holds for the export."""

    def __init__(self, folder):
        self.folder, self.seen = folder, {"source": 0, "checkpoint": 0, "export": 0}

    def setup(self, trainer, module, stage):
        if stage != "fit":
            return
        seen, read_box, gather, alive = self.seen, tensors.read_box, state.gather_weights, weakref.WeakSet()

        class Counted:
            def __init__(self, name):
                self.name = name

            def __getitem__(self, box):
                values = module.prepared.weights.sliceable(self.name)[box]
                seen["source"] += values.numel() * (".experts." in self.name)
                return values

        def counted_box(stored, folder):
            seen["checkpoint"] += math.prod(stored.sizes) * is_expert_weight(stored)
            return read_box(stored, folder)

        def counted_gather(engine):
            for name, tensor in gather(engine):
                alive.add(tensor)
                seen["export"] = max(seen["export"], sum(each.numel() for each in alive))
                yield name, tensor

        module.engine.network.load(SimpleNamespace(sliceable=lambda name, _: Counted(name)))
        tensors.read_box, state.gather_weights, export_folder.SHARD_BYTES = counted_box, counted_gather, 2**16

    def on_test_end(self, trainer, _):
        """The test follows the export."""
        (self.folder / f"{trainer.global_rank}.json").write_text(json.dumps(self.seen))


def is_expert_weight(box):
    return box.key.startswith(tensors.WEIGHT) and ".experts." in box.key


def test_no_rank_holds_all_experts_to_load_save_or_export(tmp_path):
    base = make_model(tmp_path / "base", **FAMILIES["qwen3_moe"] | {"num_experts": 16})
    experts = sum(tensor.numel() for name, tensor in runs.weights(base).items() if ".experts." in name)
    overrides = f"model.path={base}", *EP, "trainer.max_steps=2", runs.validated().replace(".val=", ".test=")
    runs.preempt(tmp_path / "run", 1, *overrides)
    runs.train(tmp_path / "run", "resume=auto", *overrides, callbacks=[Watch(tmp_path)])
    boxes = [box for each in read_index(tmp_path / "run/checkpoints/step-000002").values() for box in each]
    for rank in range(2):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        saved = [box for box in boxes if is_expert_weight(box) and box.file.startswith(f"__{rank}_")]
        assert (
            seen["source"] == seen["checkpoint"] == sum(math.prod(box.sizes) for box in saved) == experts / 2
        )
        assert 0 < seen["export"] < experts / 4
    assert runs.weights(tmp_path / "run/hf").keys() == runs.weights(base).keys()

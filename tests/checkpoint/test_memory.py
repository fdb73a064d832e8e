"""A rank's host memory for a save or a load is a few boxes, and never its peers' state."""

import weakref

import lightning
import torch

from nemo_lite.checkpoint import tensors
from nemo_lite.checkpoint.index import read_index
from tests.run.runs import preempt, train, unbroken, weights


class Traffic(lightning.Callback):
    """Watches the tensors that pass into and out of the files on the first rank."""

    def __init__(self):
        self.seen = {"saved": 0, "loaded": 0, "most_at_once": 0}

    def setup(self, *_, **__):
        save, load, alive = torch.save, tensors.read_box, weakref.WeakSet()

        def note(kind, value):
            if isinstance(value, torch.Tensor):
                alive.add(value)
                self.seen[kind] += value.untyped_storage().nbytes()
                self.seen["most_at_once"] = max(self.seen["most_at_once"], len(alive))
            return value

        torch.save = lambda value, *rest, **named: save(note("saved", value), *rest, **named)
        tensors.read_box = lambda *given: note("loaded", load(*given))

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        if not torch.distributed.is_initialized():  # in the caller, not from the checkpoint
            self.seen = state


def test_a_rank_moves_only_its_share_and_one_box_at_a_time(tmp_path):
    whole_state = 12 * sum(value.numel() for value in weights(unbroken() / "hf").values())
    overrides, traffic = ["trainer.devices=4", "trainer.max_steps=2"], Traffic()
    preempt(tmp_path, 1, *overrides)
    train(tmp_path, "resume=auto", *overrides, callbacks=[traffic])
    assert traffic.seen["saved"] == traffic.seen["loaded"]
    assert 0.24 < traffic.seen["saved"] / whole_state < 0.26
    assert traffic.seen["most_at_once"] == 1
    index = read_index(tmp_path / "checkpoints/step-000002")
    assert len({box.file for boxes in index.values() for box in boxes}) == 4

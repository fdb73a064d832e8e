"""A running engine's state, by transformers' names: out to a checkpoint or an export, and back in."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_lite.checkpoint.io import Snapshot
from nemo_lite.checkpoint.manifest import Manifest, StoredCheckpoint
from nemo_lite.checkpoint.tensors import WEIGHT, Box, load_boxes
from nemo_lite.engine.engine import Engine
from nemo_lite.model.pieces import cut
from nemo_lite.optim.adamw import Shard


def boxes(engine: Engine, values_of: Callable[[Shard], dict[str, Tensor]], each_once: bool) -> list[Box]:
    """Views of this rank's share of the trained tensors. With `each_once`, no other rank names the same."""
    shapes = engine.prepared.trained
    return [
        Box(prefix + piece.name, shapes[piece.name], piece.offsets, piece.view(values))
        for shard in _shards(engine)
        if not each_once or _speaks_for(shard.parameter, engine)
        for piece in cut(engine.pieces[shard.parameter], shard.start, shard.stop)
        for prefix, values in values_of(shard).items()
    ]


def _shards(engine: Engine) -> Iterator[Shard]:
    if engine.optimizer is not None:
        return engine.optimizer.shards()
    return (Shard(p, 0, p.numel(), p.data, {}) for p in engine.pieces if p.requires_grad)


def _speaks_for(parameter: Any, engine: Engine) -> bool:
    groups = engine.groups.collection
    copied_over = {
        "tp": not getattr(parameter, "tensor_model_parallel", False),
        "gtp_remat": not getattr(parameter, "is_gtp_weight_remat", False),
        "dp_cp": engine.optimizer is None,
    }
    is_last_stages_tied_copy = getattr(parameter, "shared", False)
    return not is_last_stages_tied_copy and all(
        getattr(groups, axis).rank() == 0 for axis, is_copied in copied_over.items() if is_copied
    )


def _contents(with_moments: bool) -> Callable[[Shard], dict[str, Tensor]]:
    return lambda shard: (
        {WEIGHT: shard.master} | {f"{name}/": m for name, m in shard.moments.items() if with_moments}
    )


def snapshot(engine: Engine, step: int, with_moments: bool) -> Snapshot:
    prepared = engine.prepared
    with_moments &= engine.optimizer is not None
    manifest = Manifest(
        step=step,
        date=prepared.date,
        has_optimizer=with_moments,
        maths=prepared.resume_invariants(engine.runtime),
        export=prepared.export_plan(engine.runtime),
    )
    contents = _contents(with_moments)
    in_fp32 = boxes(
        engine, lambda shard: {key: value.float() for key, value in contents(shard).items()}, True
    )
    return Snapshot(manifest, in_fp32)


def restore(engine: Engine, stored: StoredCheckpoint, with_moments: bool) -> None:
    load_boxes(boxes(engine, _contents(with_moments), each_once=False), stored.folder)
    if engine.optimizer is not None:
        engine.optimizer.masters_changed(stored.manifest.step)


def gather_weights(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    """The trained tensors, whole on the first rank and one at a time. Every rank must run through it."""
    mine = defaultdict(list)
    for box in boxes(engine, lambda shard: {"": shard.master}, each_once=True):
        mine[box.key].append(box)
    for name, shape in sorted(engine.prepared.trained.items()):
        whole = torch.zeros(shape, device=engine.device)
        for box in mine[name]:
            box.within(whole).copy_(box.values)
        dist.reduce(whole, 0, group=engine.groups.world)
        yield name, whole


def loop_progress(fresh: dict[str, Any], step: int, steps_per_epoch: int) -> dict[str, Any]:
    """Lightning's counters just after `step`, whichever hook the checkpoint was saved in."""
    epochs, batches = divmod(step, steps_per_epoch)
    started = epochs + (batches > 0)

    def fill(progress: dict[str, Any], total: int, current: int) -> None:
        progress["total"] = dict.fromkeys(progress["total"], total)
        progress["current"] = dict.fromkeys(progress["current"], current)

    fill(fresh["epoch_loop.batch_progress"], step, batches)
    fill(fresh["epoch_loop.scheduler_progress"], step, batches)
    for progress in fresh["epoch_loop.automatic_optimization.optim_progress"]["optimizer"].values():
        fill(progress, step, batches)
    for span in ("total", "current"):
        fresh["epoch_progress"][span] = {
            "ready": started,
            "started": started,
            "processed": epochs,
            "completed": epochs,
        }
    fresh["epoch_loop.state_dict"]["_batches_that_stepped"] = step
    return fresh

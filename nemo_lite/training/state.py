"""Move a running engine's tensors, under transformers' names, to and from checkpoints and exports."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_lite.checkpoint.io import Snapshot
from nemo_lite.checkpoint.manifest import Manifest, StoredCheckpoint
from nemo_lite.checkpoint.tensors import CURRENT, WEIGHT, Box, load_boxes
from nemo_lite.engine.average import WeightAverage
from nemo_lite.engine.engine import Engine
from nemo_lite.engine.shards import Shard
from nemo_lite.model.pieces import cut, trained_parts
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.provenance import Provenance

_SLAB_VALUES = 2**24  # An export gathers this many values at once, which take 64 MiB of each rank's device.


def boxes(engine: Engine, values_of: Callable[[Shard], dict[str, Tensor]], each_once: bool) -> list[Box]:
    """Views of this rank's share of the trained tensors. With `each_once`, no other rank names the same."""
    shapes = engine.model.trained
    return [
        Box(prefix + piece.name, shapes[piece.name], piece.offsets, piece.view(values))
        for shard in _shards(engine)
        if not each_once or _is_saved_by_this_rank(shard.parameter, engine)
        for piece in trained_parts(cut(engine.pieces[shard.parameter], shard.start, shard.stop), engine.model)
        for prefix, values in values_of(shard).items()
    ]


def _shards(engine: Engine) -> Iterator[Shard]:
    """A tensor is held whole if there is no optimizer, or if it was frozen before that was built."""
    if engine.optimizer is not None:
        yield from engine.optimizer.shards()
    for parameter, pieces in engine.pieces.items():
        if not hasattr(parameter, "main_grad") and any(trained_parts(pieces, engine.model)):
            yield Shard(parameter, 0, parameter.numel(), {})


def _is_saved_by_this_rank(parameter: Any, engine: Engine) -> bool:
    """Outside the optimizer all DP ranks hold the same values, so only the first one saves them."""
    groups = engine.groups.collection
    peers = groups.dp_cp if getattr(parameter, "allreduce", True) else groups.expt_dp
    return parameter not in engine.copies and (hasattr(parameter, "main_grad") or peers.rank() == 0)


def _moments(shard: Shard) -> dict[str, Tensor]:
    return {f"{name}/": moment for name, moment in shard.moments.items()}


def refuse_lost_edits(engine: Engine) -> None:
    """Every rank must call this, as each holds other weights."""
    of_ranks = gather_objects(engine.unsaved.newly_edited(), engine.groups.control)
    if names := [name for of_rank in of_ranks for name in of_rank]:
        raise NemoLiteError(
            f"Frozen weights have been edited, in or beside {names[0]}. No checkpoint or export could hold "
            "that edit, as they take frozen weights from model.path. Edit that model, or train those weights."
        )


def snapshot(
    engine: Engine, provenance: Provenance, step: int, with_moments: bool, average: WeightAverage | None
) -> Snapshot:
    refuse_lost_edits(engine)
    with_moments &= engine.optimizer is not None and not engine.settings.checkpoint.weights_only

    def contents(shard: Shard) -> dict[str, Tensor]:
        weights, for_resuming = shard.master, _moments(shard)
        if average is not None and average.updates:
            weights, for_resuming[CURRENT] = average.averaged(shard), average.current(shard)
        return {WEIGHT: weights} | (for_resuming if with_moments else {})

    manifest = Manifest(
        step=step,
        date=provenance.run.date,
        has_optimizer=with_moments,
        averaged_updates=average.updates if average else 0,
        resume_invariants=provenance.resume_invariants,
        export=provenance.export_plan(),
    )
    return Snapshot(manifest, boxes(engine, contents, each_once=True))


def load_weights(engine: Engine, stored: StoredCheckpoint) -> None:
    """Load the model that the checkpoint would export."""
    _load(engine, stored, lambda shard: {WEIGHT: shard.master})


def resume(engine: Engine, stored: StoredCheckpoint, average: WeightAverage | None) -> None:
    updates = stored.manifest.averaged_updates
    if average is not None:
        average.updates = updates
    elif updates:
        console.warn(
            f"{stored.folder} was saved with weight averaging. This run has none, so its average is dropped."
        )

    def contents(shard: Shard) -> dict[str, Tensor]:
        averaged = {WEIGHT: average.averaged(shard)} if average is not None and updates else {}
        return {CURRENT if updates else WEIGHT: shard.master} | averaged | _moments(shard)

    _load(engine, stored, contents)


def _load(engine: Engine, stored: StoredCheckpoint, contents: Callable[[Shard], dict[str, Tensor]]) -> None:
    load_boxes(boxes(engine, contents, each_once=False), stored.folder)
    if engine.optimizer is not None:
        engine.optimizer.masters_changed(stored.manifest.step)


def gather_weights(engine: Engine) -> Iterator[tuple[str, Tensor]]:
    """The trained tensors, one at a time. Every rank must run through it, and only the first gets them whole.

    They are on the host. Even LoRA's may not fit beside the model: DeepSeek-V3's take 26 GB at rank 16.
    """
    mine = defaultdict(list)
    for box in boxes(engine, lambda shard: {"": shard.master}, each_once=True):
        mine[box.key].append(box)
    is_first = engine.groups.world.rank() == 0
    for name, shape in sorted(engine.model.trained.items()):
        whole = torch.empty(shape) if is_first else None
        for slab in _slabs(name, shape, engine.device):
            for box in mine[name]:
                part = box.overlap(slab.offsets, slab.values.shape)
                slab.fill_from(part.values.to(engine.device), part.offsets)
            dist.reduce(slab.values, 0, group=engine.groups.world)
            if whole is not None:
                slab.within(whole).copy_(slab.values)
        yield name, slab.values if whole is None else whole


def _slabs(name: str, shape: tuple[int, ...], device: torch.device) -> Iterator[Box]:
    """Boxes of zeros that divide a tensor along its first dimension."""
    if math.prod(shape) <= _SLAB_VALUES:
        yield Box(name, shape, (0,) * len(shape), torch.zeros(shape, device=device))
        return
    length, *inner = shape
    rows = max(_SLAB_VALUES // math.prod(inner), 1)
    for start in range(0, length, rows):
        zeros = torch.zeros(min(rows, length - start), *inner, device=device)
        yield Box(name, shape, (start, *[0] * len(inner)), zeros)

"""`nemo-lite export`: choose a checkpoint of a run, and write its model."""

import math
from pathlib import Path
from typing import get_args

import torch

from nemo_lite.checkpoint.direction import took_worst_for_best
from nemo_lite.checkpoint.find import open_checkpoint
from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.checkpoint.to_hf import ExportDtype, export_checkpoint
from nemo_lite.commands.results.summary import metrics_of_model
from nemo_lite.config.compose import load_config
from nemo_lite.config.parse import parse
from nemo_lite.config.task_specs import TASKS
from nemo_lite.data.tokens.labels import head_of
from nemo_lite.hf.export import write_merged
from nemo_lite.hf.export_files import describe_export
from nemo_lite.hf.locate import is_adapter
from nemo_lite.hf.model_card import write_card_of_merged, write_model_card
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import TokenizerChanges
from nemo_lite.support import console
from nemo_lite.support.errors import Diverged, NemoLiteError


def export_run(
    path: Path,
    out: Path,
    cache: Path,
    *,
    base_model: str | None = None,
    dtype: ExportDtype | None = None,
    best: bool = False,
) -> StoredCheckpoint | None:
    """`path` is a checkpoint, a run's folder or a LoRA folder. This returns the exported checkpoint."""
    if is_adapter(path):
        if best:
            raise NemoLiteError(f"--best chooses among a run's checkpoints, and {path} is an adapter.")
        _merge_adapter(path, out, cache, base_model, dtype)
        return None
    if (path / "config.json").is_file():
        raise NemoLiteError(f"{path} is a model already. Name a run's folder, a checkpoint or an adapter.")
    checkpoint = open_checkpoint(path)
    if base_model is not None and not checkpoint.manifest.export.needs_base:
        raise NemoLiteError(
            f"--base-model is for LoRA and frozen tensors, and {checkpoint.folder} holds the whole model."
        )
    if checkpoint.folder != path:
        checkpoint = _choose(checkpoint, path, best)
    elif best:
        raise NemoLiteError(
            f"--best chooses among a run's checkpoints, and {path} is one. Name the run's folder."
        )
    _refuse_if_diverged(checkpoint)
    export_checkpoint(checkpoint.folder, out, cache, base_model, dtype)
    manifest, run = checkpoint.manifest, RunFolder.holding(checkpoint.folder)
    try:
        metrics = metrics_of_model(run, manifest.step)
    except NemoLiteError:  # The model is written already, and only its card needs the run's record.
        console.warn(f"{run.path / 'run.json'} is damaged, so the model card has no metrics.")
        metrics = {}
    write_model_card(out, manifest.export.base.path, manifest.resume_invariants, manifest.step, metrics)
    console.info(f"The model of step {manifest.step} is in {out}")
    return checkpoint


def _refuse_if_diverged(checkpoint: StoredCheckpoint) -> None:
    """A checkpoint records whether its model diverged. For one of version 0.1, only val_loss can tell."""
    step, evidence = checkpoint.manifest.step, checkpoint.lightning_state().get("divergence")
    for line in RunFolder.holding(checkpoint.folder).metric_lines():
        if line.get("step") == step and not math.isfinite(loss := line.get("val_loss", 0)):
            evidence = f"its val_loss is {loss}"
    if evidence:
        raise Diverged(step, evidence)


def _choose(newest: StoredCheckpoint, run: Path, best: bool) -> StoredCheckpoint:
    """The newest checkpoint knows which step so far has the best value of `checkpoint.monitor`."""
    invariants, step = newest.manifest.resume_invariants, newest.manifest.step
    monitor, mode = invariants["checkpoint.monitor"], invariants["checkpoint.mode"]
    state = newest.best_so_far()
    best_step = state.get("best_step")
    why_none = f"no step has a value of {monitor} yet" if monitor else "it ran without checkpoint.monitor"
    if took_worst_for_best(state, monitor, mode, TASKS[invariants["task.name"]]):
        best_step, why_none = None, f"the version that ran it took the worst {monitor} for the best"
    if best and best_step is None:
        raise NemoLiteError(
            f"{run} has no best checkpoint: {why_none}. Leave --best out, or name a checkpoint."
        )
    if best_step is None or best_step == step:
        return newest
    if best:
        return open_checkpoint(RunFolder(newest.folder.parent.parent).checkpoint(best_step))
    console.warn(
        f"Step {step} is the newest checkpoint, but step {best_step} has the best {monitor}. "
        "--best exports that one."
    )
    return newest


def _merge_adapter(path: Path, out: Path, cache: Path, base_model: str | None, dtype: str | None) -> None:
    source = ModelSource.open(parse(load_config()).model.model_copy(update={"path": str(path)}), base_model)
    own_dtype = source.config.get("dtype") or source.config.get("torch_dtype")
    keeps_update = dtype is None
    dtype = dtype or (own_dtype if own_dtype in get_args(ExportDtype) else "float32")
    side_files = describe_export(source, head_of(source), TokenizerChanges(), str(dtype))
    write_merged(out, source, side_files, getattr(torch, str(dtype)), keeps_update, cache)
    assert source.adapter is not None
    write_card_of_merged(out, source.name, source.adapter)
    console.info(f"{source.name} with the adapter merged into it is in {out}")

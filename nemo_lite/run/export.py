"""`nemo-lite export`: choose a checkpoint of a run, and write its model."""

from pathlib import Path

from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.checkpoint.to_hf import ExportDtype, export_checkpoint
from nemo_lite.run.resume import open_checkpoint
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


def export_run(
    path: Path,
    out: Path,
    cache: Path,
    *,
    base_model: str | None = None,
    dtype: ExportDtype | None = None,
    best: bool = False,
) -> StoredCheckpoint:
    """`path` is a checkpoint, or a run's folder. The checkpoint that was exported is returned."""
    checkpoint = open_checkpoint(path)
    if base_model is not None and not checkpoint.manifest.export.peft.is_lora:
        raise NemoLiteError(f"--base-model is for LoRA, and {checkpoint.folder} holds the whole model.")
    is_named, step, best_step = checkpoint.folder == path, checkpoint.manifest.step, checkpoint.best_step()
    monitor = checkpoint.manifest.resume_invariants["checkpoint.monitor"]
    if best and is_named:
        raise NemoLiteError(
            f"--best chooses among a run's checkpoints, and {path} is one. Name the run's folder."
        )
    if best and best_step is None:
        reason = f"no step has a value of {monitor} yet" if monitor else "it ran without checkpoint.monitor"
        raise NemoLiteError(
            f"{path} has no best checkpoint: {reason}. Leave --best out, or name a checkpoint."
        )
    if best_step is not None and best_step != step and not is_named:
        if best:
            checkpoint = open_checkpoint(RunFolder(checkpoint.folder.parent.parent).checkpoint(best_step))
        else:
            console.warn(
                f"Step {step} is the newest checkpoint, but step {best_step} has the best {monitor}. "
                "--best exports that one."
            )
    export_checkpoint(checkpoint.folder, out, cache, base_model, dtype)
    console.info(f"The model of step {checkpoint.manifest.step} is in {out}")
    return checkpoint

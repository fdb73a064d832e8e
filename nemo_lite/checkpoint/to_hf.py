"""Write a checkpoint as a Hugging Face folder, in one CPU process."""

from pathlib import Path
from typing import Literal

import torch

from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.tensors import stored_weights
from nemo_lite.hf.export import write_export
from nemo_lite.support.quiet import quiet_libraries

ExportDtype = Literal["float32", "bfloat16", "float16"]


def export_checkpoint(
    checkpoint: Path,
    folder: Path,
    cache: Path,
    base_model: str | None = None,
    dtype: ExportDtype | None = None,
) -> None:
    plan = StoredCheckpoint.open(checkpoint).export_plan()
    if base_model is not None:
        plan.base = plan.base.model_copy(update={"path": base_model, "revision": None})
    with quiet_libraries():
        write_export(
            folder, plan, stored_weights(checkpoint), cache, getattr(torch, dtype) if dtype else None
        )

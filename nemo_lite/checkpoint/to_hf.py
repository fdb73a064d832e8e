"""Write a checkpoint as a Hugging Face folder, in one CPU process."""

import json
from pathlib import Path
from typing import Any, Literal

from nemo_lite.checkpoint.manifest import StoredCheckpoint
from nemo_lite.checkpoint.tensors import stored_weights
from nemo_lite.hf.export import write_export
from nemo_lite.hf.side_files import dump_json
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
    if dtype not in (None, plan.dtype):
        config = _with_dtype(json.loads(plan.files["config.json"]), dtype)
        files = plan.files | {"config.json": dump_json(config)}
        plan = plan.model_copy(update={"dtype": dtype, "files": files})
    if base_model is not None:
        plan.base = plan.base.model_copy(update={"path": base_model, "revision": None})
    with quiet_libraries():
        write_export(folder, plan, stored_weights(checkpoint), cache)


def _with_dtype(config: dict[str, Any], dtype: str | None) -> dict[str, Any]:
    """A model with a vision or audio tower names its text model's dtype a second time."""
    changed = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    text_config = config.get("text_config")
    return config | changed | ({"text_config": _with_dtype(text_config, dtype)} if text_config else {})

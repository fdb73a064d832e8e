"""Resuming a run that has ended: leave it alone, or write its export again if that is damaged."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nemo_lite.checkpoint.manifest import StoredCheckpoint, is_whole
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.checkpoint.to_hf import export_checkpoint
from nemo_lite.commands.train.resume import Start
from nemo_lite.config.schema import Settings
from nemo_lite.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from nemo_lite.hf.locate import WEIGHTS, WEIGHTS_INDEX
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


def finish_ended_run(start: Start, folder: RunFolder, total_steps: int, settings: Settings) -> bool:
    """Whether the folder's run is over. If only its export is missing or cut off, that is written."""
    ending = start.record and start.record.ending
    if not ending:
        return False
    checkpoint = folder.checkpoint(ending.exported_step)
    is_over = start.is_over(total_steps)
    has_export = _is_whole_export(folder.hf, checkpoint, settings.peft.is_lora)
    if start.checkpoint is None and folder.hf.exists() and not (is_over and has_export):
        model = "a model" if has_export else "a model that is cut off"
        raise NemoLiteError(
            f"{folder.path} holds {model}, but no checkpoint to go on from. Choose another output_dir."
        )
    if folder.hf.exists() and not has_export:
        console.warn(f"A file of {folder.hf} is missing or cut short.")
        folder.set_aside(folder.hf)
    if not is_over or not (has_export or is_whole(checkpoint)):
        return False
    if not has_export:
        export_checkpoint(checkpoint, folder.hf, settings.cache_path)
    console.info(f"The run in {folder.path} is finished already.")
    return True


def check_best_is_kept(start: Start, folder: RunFolder, monitor: str | None) -> None:
    """Without its best checkpoint a run would export the best of the later steps, which may be worse."""
    if not (monitor and start.record and start.checkpoint and folder.hf.exists()):
        return
    state = start.checkpoint.best_so_far()
    step = start.record.ending.exported_step if start.record.ending else state.get("best_step")
    if step and not is_whole(folder.checkpoint(step)):
        raise NemoLiteError(
            f"{folder.checkpoint(step)}, which has the best {monitor}, is gone or damaged. If the run went "
            f"on, a worse model could replace {folder.hf}. Move that folder away first."
        )


def _is_whole_export(hf: Path, checkpoint: Path, has_adapter: bool) -> bool:
    """A user may have edited the export, so this asks only whether a file is missing or cut short."""
    try:
        json.loads((hf / "config.json").read_bytes())
        weights = {WEIGHTS}
        if (hf / WEIGHTS_INDEX).exists():
            weights = set(json.loads((hf / WEIGHTS_INDEX).read_bytes())["weight_map"].values())
        if has_adapter:
            json.loads((hf / "adapter" / ADAPTER_CONFIG).read_bytes())
            weights.add(f"adapter/{ADAPTER_WEIGHTS}")
        for name in weights:
            safe_open(hf / name, "pt")  # This compares the file's length with its header.
        if not is_whole(checkpoint, read_tensors=False):
            return all(json.loads(path.read_bytes()) is not None for path in hf.glob("tokenizer*.json"))
        folders = [hf, hf / "adapter"] if has_adapter else [hf]
        return not any(
            _is_cut_from(content, (folder / name).read_bytes())
            for name, content in StoredCheckpoint.open(checkpoint).export_plan().files.items()
            for folder in folders
            if name != "config.json"
        )
    except (FileNotFoundError, ValueError, KeyError, SafetensorError):
        return False


def _is_cut_from(written: bytes, found: bytes) -> bool:
    return len(found) < len(written.rstrip()) and written.startswith(found)

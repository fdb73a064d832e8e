"""What a run's folder says of its model, for `compare` and for the model card."""

from pathlib import Path

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.hf.model_card import write_model_card


def metrics_of_model(run: RunFolder, step: int | None) -> dict[str, float]:
    """The metrics after `step`, without those that describe the optimizer and not the model."""
    return {name: value for name, value in run.metrics_at(step).items() if name not in ("lr", "grad_norm")}


def write_card_of_run(run: RunFolder, base_model: str | None) -> None:
    if (record := run.record()) and (step := run.exported_step()) is not None and run.hf.is_dir():
        write_model_card(run.hf, base_model, record.resume_invariants, step, metrics_of_model(run, step))


def working_folder(run: Path, output_dir: str) -> Path:
    """A relative `output_dir` shows where the run was started, and so where its other paths begin."""
    parts = Path(output_dir).parts
    is_below = 0 < len(parts) < len(run.parts) and run.parts[-len(parts) :] == parts
    return run.parents[len(parts) - 1] if is_below else Path.cwd()

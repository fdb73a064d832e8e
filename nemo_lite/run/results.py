"""What a run's folder says about one of its models: for the plots, `compare` and the model card."""

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.hf.model_card import write_model_card


def exported_step(run: RunFolder) -> int | None:
    """None if the run has not ended, or is no training run."""
    record = run.record()
    return record.ending.exported_step if record and record.ending else None


def metrics_of_model(run: RunFolder, step: int | None) -> dict[str, float]:
    """Those of the model after `step`. None gives the last value of each metric."""
    metrics: dict[str, float] = {}
    is_exported = step == exported_step(run)
    for line in run.metric_lines():
        # The test scores the exported model, but its line has the number of the run's last step.
        if step is None or (is_exported if "test_loss" in line else line.get("step") == step):
            metrics |= line
    return {name: value for name, value in metrics.items() if name not in ("step", "lr", "grad_norm")}


def write_card_of_run(run: RunFolder, base_model: str | None) -> None:
    if (record := run.record()) and (step := exported_step(run)) is not None and run.hf.is_dir():
        write_model_card(run.hf, base_model, record.resume_invariants, step, metrics_of_model(run, step))

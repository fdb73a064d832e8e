"""Open a trained model, with the template options and the reference model of the run that trained it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from pydantic import ValidationError

from nemo_lite.backends.runtime import device_type_for
from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.config.messages import plain_config_errors
from nemo_lite.config.schema import DataSettings, ModelSettings, PrecisionSettings, Settings
from nemo_lite.families.splitting import check_blocks
from nemo_lite.hf import nf4
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.export import merge_loses_update
from nemo_lite.hf.fingerprint import fingerprint
from nemo_lite.hf.reference import REFERENCE_FILE, RunReference
from nemo_lite.hf.source import ModelSource
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_ASK_FOR_REFERENCE = "Set model.reference to the model that the training started from."


def open_trained(settings: Settings) -> tuple[Settings, ModelSource]:
    """`model.quantize` moves from the settings to the source, which rounds its weights as they are read."""
    source = ModelSource.open(settings.model)
    if settings.model.quantize:
        check_blocks(describe_model(source).layer_tensors, Layout(), nf4.BLOCK)
        source = replace(source, rounds_to_nf4=True)
    model = settings.model.model_copy(update={"quantize": None})
    data = _with_template_options_of_run(settings.data, source)
    precision = _precision_for(source, settings)
    return settings.model_copy(update={"model": model, "data": data, "precision": precision}), source


def open_reference_of(policy: ModelSource, settings: Settings) -> ModelSource:
    """`model.reference`, or else the reference of the run that wrote the policy, as that run loaded it."""
    known, given = _reference_of_run(policy), settings.model.reference
    if known is None and given is None:
        raise NemoLiteError(
            f"task={settings.task.name} measures a model against its reference, and {settings.model.path} "
            f"does not name one. {_ASK_FOR_REFERENCE}"
        )
    model = known.model if known else settings.model
    own = {"path": given, "revision": None, "random_init": False} if given else {}
    model = model.model_copy(update=own | {"trust_remote_code": settings.model.trust_remote_code})
    try:
        source = ModelSource.open(model)
        found = fingerprint(source, describe_model(source), settings.seed, settings.cache_path)
    except NemoLiteError as error:
        problem = str(error).removeprefix("model.path: ")
        if given:
            raise NemoLiteError(f"model.reference: {problem}") from None
        raise NemoLiteError(
            f"The run's reference model cannot be read: {problem} {_ASK_FOR_REFERENCE}"
        ) from None
    is_of_run = known is not None and found == known.fingerprint
    if known and not given:
        if source.is_random and known.seed != settings.seed:
            raise NemoLiteError(f"The run's reference model has random weights. Set seed={known.seed}.")
        if not is_of_run:
            raise NemoLiteError(
                f"The run's reference model, {model.path}, has changed since the run. {_ASK_FOR_REFERENCE}"
            )
        console.info(f"The reference model is that of the training run, {model.path or 'the tiny model'}.")
    return replace(source, rounds_to_nf4=policy.rounds_to_nf4 or (is_of_run and bool(model.quantize)))


def _precision_for(source: ModelSource, settings: Settings) -> PrecisionSettings:
    """On a GPU `auto` means bf16, whose weights may be too coarse to hold a LoRA update."""
    is_auto_bf16 = settings.precision.name == "auto" and device_type_for(settings.trainer) == "cuda"
    if not (is_auto_bf16 and merge_loses_update(source, torch.bfloat16, settings.cache_path)):
        return settings.precision
    console.info("The model runs in fp32, as precision=bf16 would round away much of its LoRA update.")
    return PrecisionSettings(name="fp32")


def _run_of(source: ModelSource) -> tuple[RunFolder, dict[str, Any]] | None:
    """The run whose `hf/` or `hf/adapter/` the source is, and its config.

    An export of version 0.1 holds neither its template's options nor its reference, so only this tells them.
    """
    folder = source.named_folder
    run = next((each.parent for each in (folder, folder.parent) if each.name == "hf"), None)
    if run is None or not (run / "config.yaml").is_file():
        return None
    with plain_config_errors():
        config: Any = OmegaConf.to_container(OmegaConf.load(run / "config.yaml"), resolve=True)
    return (RunFolder(run), config) if "config_version" in config else None


def _with_template_options_of_run(data: DataSettings, source: ModelSource) -> DataSettings:
    run = _run_of(source)
    saved = run[1].get("data", {}) if run else {}
    if data.chat_template not in (None, saved.get("chat_template")):  # Another template has other options.
        return data
    options = saved.get("chat_template_kwargs") or {}
    if inherited := options.keys() - data.chat_template_kwargs.keys():
        console.info(f"The chat template gets {', '.join(sorted(inherited))} as in the model's training run.")
    return data.model_copy(update={"chat_template_kwargs": options | data.chat_template_kwargs})


def _reference_of_run(source: ModelSource) -> RunReference | None:
    """None if no run of DPO or KTO is known to have written the source, or if its record is damaged."""
    try:
        if (file := source.named_folder / REFERENCE_FILE).is_file():
            return RunReference.model_validate_json(file.read_bytes())
        if not (run := _run_of(source)) or not (record := run[0].record()):
            return None
        (folder, config), invariants = run, record.resume_invariants
        if invariants["task.name"] not in ("dpo", "kto"):
            return None
        identity = invariants.get("model.reference") or invariants["model.path"]
        model, working = ModelSettings(**config["model"]), _working_folder(folder.path, config["output_dir"])
        return RunReference.of(model, config["seed"], identity, working)
    except (ValidationError, LookupError, NemoLiteError):
        return None


def _working_folder(run: Path, output_dir: str) -> Path:
    """A relative `output_dir` shows where the run was started, and so where its other paths begin."""
    parts = Path(output_dir).parts
    is_below = 0 < len(parts) < len(run.parts) and run.parts[-len(parts) :] == parts
    return run.parents[len(parts) - 1] if is_below else Path.cwd()

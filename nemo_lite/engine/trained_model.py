"""Open a trained model to use it, with the template options of the run that trained it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nemo_lite.backends.runtime import device_type_for
from nemo_lite.config.messages import plain_config_errors
from nemo_lite.config.saved import read_own_values
from nemo_lite.config.schema import DataSettings, PrecisionSettings, Settings
from nemo_lite.families.splitting import check_blocks
from nemo_lite.hf import nf4
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.export import merge_loses_update
from nemo_lite.hf.source import ModelSource
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console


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


def _precision_for(source: ModelSource, settings: Settings) -> PrecisionSettings:
    """On a GPU `auto` means bf16, whose weights may be too coarse to hold a LoRA update."""
    is_auto_bf16 = settings.precision.name == "auto" and device_type_for(settings.trainer) == "cuda"
    if not (is_auto_bf16 and merge_loses_update(source, torch.bfloat16, settings.cache_path)):
        return settings.precision
    console.info("The model runs in fp32, as precision=bf16 would round away much of its LoRA update.")
    return PrecisionSettings(name="fp32")


def run_of(source: ModelSource) -> tuple[Path, dict[str, Any]] | None:
    """The run whose `hf/` or `hf/adapter/` the source is, and its config.

    An export of version 0.1 holds neither its template's options nor its reference, so only this tells them.
    """
    folder = source.named_folder
    run = next((each.parent for each in (folder, folder.parent) if each.name == "hf"), None)
    if run is None or not (run / "config.yaml").is_file():
        return None
    with plain_config_errors():
        config = read_own_values(run / "config.yaml")
    return (run, config) if "config_version" in config else None


def _with_template_options_of_run(data: DataSettings, source: ModelSource) -> DataSettings:
    run = run_of(source)
    saved = run[1].get("data", {}) if run else {}
    if data.chat_template not in (None, saved.get("chat_template")):  # Another template has other options.
        return data
    options = saved.get("chat_template_kwargs") or {}
    if inherited := options.keys() - data.chat_template_kwargs.keys():
        console.info(f"The chat template gets {', '.join(sorted(inherited))} as in the model's training run.")
    return data.model_copy(update={"chat_template_kwargs": options | data.chat_template_kwargs})

"""What a run says about its model and its rows before it starts."""

from dataclasses import replace

from nemo_lite.config.schema import Settings
from nemo_lite.data.prepare import PreparedData
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf.adapter import ADAPTER_CONFIG
from nemo_lite.hf.source import ModelSource
from nemo_lite.support import console
from nemo_lite.training.untrained_tokens import describe_tokens


def report_start(settings: Settings, source: ModelSource, model: TrainedModel, data: PreparedData) -> None:
    _report_adapter(settings, source)
    _report_trained_values(source, model)
    if reason := model.architecture.fallback_reason:
        console.info(
            f"{reason} So it runs on transformers' layers, which are slower than "
            "ours and have no TP, CP, PP, GTP, EP or FP8."
        )
    if source.is_random:
        console.info(
            "The model starts from random weights"
            + ("." if settings.model.path else ", and is tiny: model.path picks a real one.")
        )
    for note in data.notes:
        console.info(note)
    for warning in data.warnings:
        console.warn(warning)
    if model.head_size and not _has_head_class(model.architecture.model_type):
        console.warn(
            f"transformers has no classification class for {model.architecture.model_type}, so the export "
            "loads in `nemo-lite predict`, but not in AutoModelForSequenceClassification."
        )


def _report_adapter(settings: Settings, source: ModelSource) -> None:
    adapter, peft = source.adapter, settings.peft
    if adapter and peft.is_lora:
        console.info(
            f"The adapter {adapter.name} goes on training on its base, {source.name}, with rank {peft.rank}, "
            f"alpha {peft.alpha:g} and the targets {', '.join(peft.targets)}."
        )
    elif adapter:
        console.info(f"The adapter {adapter.name} is merged into its base, {source.name}.")
    elif (source.folder / ADAPTER_CONFIG).is_file():
        console.info(f"{source.name} has weights of its own, so the adapter beside them is not applied.")
    if source.is_untied:
        console.info("The adapter gives the tied embedding and head different values, so they are untied.")
    if adapter and adapter.notes.quantize and (settings.model.quantize or not peft.is_lora):
        console.info(f"Its base is rounded to {adapter.notes.quantize}, as it was in its training.")
    if settings.model.quantize and settings.model.reference:
        console.info("model.reference runs in the policy's layers, so it is quantized too.")


def _report_trained_values(source: ModelSource, model: TrainedModel) -> None:
    if ids := source.new_token_ids:
        console.info(
            f"model.new_tokens adds {len(ids):,} token(s), from id {min(ids):,} on. "
            f"The embedding has {source.vocab_size:,} rows with them."
        )
    single_rows = (rows for runs in model.new_rows.values() for rows in runs.values())
    if learned := set().union(*single_rows) - set(source.new_token_ids):
        console.info(
            f"Beside the adapters, the run trains {len(learned):,} token(s) in {', '.join(model.new_rows)}, "
            f"which frozen rows could not learn, such as {describe_tokens(learned, source)}."
        )
    if model.freeze:
        unfrozen = replace(model, freeze=())
        if spared := unfrozen.updated_values() - model.updated_values():
            console.info(
                f"model.freeze keeps {spared:,} values of {len(model.frozen):,} tensor(s) as they are."
            )
        else:
            console.info("model.freeze names only tensors that this run would not train anyway.")


def _has_head_class(model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

"""What a run makes of the models that it names: an adapter to go on with, a reference, an export's base."""

from nemo_lite.config.schema import ModelSettings, Settings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf.adapter import StoredAdapter
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.fingerprint import differing_traits, fingerprint
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError


def going_on_with(adapter: StoredAdapter, architecture: Architecture, settings: Settings) -> Settings:
    """The settings, with the adapter's own as the defaults."""
    weights = AdapterWeights.match(adapter, architecture)
    peft = weights.settings_to_go_on(settings.peft, settings.task.spec.has_head)
    if adapter.notes.quantize and settings.precision.name == "fp8":
        raise NemoLiteError(
            f"The adapter {adapter.name} needs its quantized base, which does not work with precision=fp8. "
            "Use precision=bf16."
        )
    model = settings.model.model_copy(update={"quantize": settings.model.quantize or adapter.notes.quantize})
    return settings.model_copy(update={"peft": peft, "model": model})


def open_reference(
    settings: Settings, policy: ModelSource, model: TrainedModel, source: ModelSource | None
) -> tuple[InitialWeights, str]:
    """The weights of `model.reference`, which are loaded into the policy's layers, and its fingerprint."""
    try:
        own = {"path": settings.model.reference, "revision": None, "random_init": False}
        source = source or ModelSource.open(settings.model.model_copy(update=own))
        architecture = describe_model(source)
        if differences := differing_traits(architecture, describe_model(policy)):
            raise NemoLiteError(
                f"{source.name} must have the policy's shape, but it differs in {', '.join(differences)}."
            )
        # Rounding a merged adapter to NF4 would wipe out most of its update, so it stays beside its base.
        peft = settings.peft if source.adapter and settings.model.quantize else None
        weights = InitialWeights.find(source, architecture, model.table, False, settings.seed, peft)
        if peft and weights.adapter:
            weights.adapter.check_fits(peft)
    except NemoLiteError as error:
        raise NemoLiteError(f"model.reference: {str(error).removeprefix('model.path: ')}") from None
    return weights, fingerprint(source, architecture, settings.seed, settings.cache_path)


def base_of_export(settings: Settings, source: ModelSource) -> ModelSettings:
    """The model that an export adds the trained tensors to, by its resolved folder or commit.

    After LoRA that is the stock model, as the run's tensors include all that an earlier adapter changed.
    """
    base = source if source.adapter is None or settings.peft.is_lora else source.adapter
    path, revision = (base.name, base.folder.name) if base.is_on_hub else (str(base.folder), None)
    where = {"path": path, "revision": revision} if settings.model.path else {}
    return settings.model.model_copy(update=where | ({"new_tokens": []} if settings.peft.is_lora else {}))


def report_start(settings: Settings, source: ModelSource, model: TrainedModel) -> None:
    adapter, peft = source.adapter, settings.peft
    if adapter and peft.is_lora:
        console.info(
            f"The adapter {adapter.name} goes on training on its base, {source.name}, with rank {peft.rank}, "
            f"alpha {peft.alpha:g} and the targets {', '.join(peft.targets)}."
        )
    elif adapter:
        console.info(f"The adapter {adapter.name} is merged into its base, {source.name}.")
    if adapter and adapter.notes.quantize:
        console.info(f"Its base is rounded to {adapter.notes.quantize}, as it was in its training.")
    if settings.model.quantize and settings.model.reference:
        console.info("model.reference runs in the policy's layers, so it is quantized too.")
    if ids := source.new_token_ids:
        console.info(
            f"model.new_tokens adds {len(ids):,} token(s), from id {min(ids):,} on. "
            f"The embedding has {source.vocab_size:,} rows with them."
        )
    if model.freeze:
        unfrozen = TrainedModel(model.architecture, model.head_size, peft, (), model.new_token_ids)
        if spared := unfrozen.updated_values() - model.updated_values():
            console.info(
                f"model.freeze keeps {spared:,} values of {len(model.frozen):,} tensor(s) as they are."
            )
        else:
            console.warn("model.freeze has no effect, as the run would not train those tensors anyway.")

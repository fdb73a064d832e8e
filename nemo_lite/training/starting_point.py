"""What a run makes of the models that it names: an adapter to continue, a reference, an export's base."""

from dataclasses import replace

from nemo_lite.config.schema import ModelSettings, PeftSettings, Settings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.trained import LLAMA_PROJECTIONS, TrainedModel, token_tables
from nemo_lite.hf.adapter import ADAPTER_CONFIG, StoredAdapter
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.export import ExportPlan
from nemo_lite.hf.fingerprint import differing_traits, fingerprint
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.untrained_tokens import describe_tokens


def with_adapters_settings(
    adapter: StoredAdapter, architecture: Architecture, settings: Settings, resumed: ExportPlan | None
) -> Settings:
    """The settings of a run that continues the adapter, whose own stand in for those that were not given."""
    asked, quantize = settings.peft, settings.model.quantize
    follows_defaults = resumed is not None and resumed.defaults_follow_adapter
    if resumed is not None and follows_defaults:
        asked = _as_version_0_1_read(asked, resumed.peft)
    peft = AdapterWeights.match(adapter, architecture).settings_to_continue(
        asked, settings.task.spec.has_head
    )
    if follows_defaults or not settings.model.is_given("quantize"):
        quantize = quantize or adapter.notes.quantize
    if quantize and settings.precision.name == "fp8":
        raise NemoLiteError(
            f"The adapter {adapter.name} needs its quantized base, which does not work with precision=fp8. "
            "Use precision=bf16."
        )
    model = settings.model.model_copy(update={"quantize": quantize})
    return settings.model_copy(update={"peft": peft, "model": model})


def _as_version_0_1_read(asked: PeftSettings, stored: PeftSettings) -> PeftSettings:
    """That version took a default value as not given, and its run must resume with the same command."""
    usual = PeftSettings(name="lora")
    is_stored = {
        "rank": asked.rank == usual.rank,
        "alpha": asked.alpha == usual.alpha,
        "targets": set(asked.targets) == LLAMA_PROJECTIONS,
        "modules_to_save": set(asked.modules_to_save) <= set(stored.modules_to_save),
    }
    return asked.model_copy(update={key: getattr(stored, key) for key in is_stored if is_stored[key]})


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
        weights = InitialWeights.find(
            source, architecture, model.table, False, settings.seed, peft, settings.cache_path
        )
        if peft and weights.adapter:
            weights.adapter.check_fits(peft)
    except NemoLiteError as error:
        raise NemoLiteError(f"model.reference: {str(error).removeprefix('model.path: ')}") from None
    return weights, fingerprint(source, architecture, settings.seed, settings.cache_path)


def base_of_export(settings: Settings, source: ModelSource) -> ModelSettings:
    """The model that an export adds the trained tensors to. After LoRA that is the stock model."""
    if not settings.peft.is_lora:
        return pinned(settings.model, source.adapter or source)
    return pinned(settings.model, source).model_copy(update={"new_tokens": []})


def pinned(model: ModelSettings, to: ModelSource | StoredAdapter) -> ModelSettings:
    """The settings with the resolved folder or commit, which mean the same later and elsewhere."""
    path, revision = (to.name, to.folder.name) if to.is_on_hub else (str(to.folder), None)
    return model.model_copy(update={"path": path, "revision": revision} if model.path else {})


def inherits_values(source: ModelSource, model: TrainedModel, adapter: AdapterWeights) -> bool:
    """Whether the earlier adapter has values that neither the stock model nor the run's checkpoints hold."""
    notes = adapter.adapter.notes
    if notes.config and not notes.inherits_values:  # Ours differs from its base only where it was trained.
        return False
    changed = {*adapter.whole, *adapter.rows}
    if model.architecture.embedding in changed:  # The other tables were resized with it.
        changed.update(token_tables(model.architecture))
    is_kept = (
        name in model.architecture.carried or name in model.base for name in changed - model.trained.keys()
    )
    return source.is_untied or bool(adapter.carried) or any(is_kept)


def report_start(settings: Settings, source: ModelSource, model: TrainedModel) -> None:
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

"""Read the models that a run starts from, and check them against its settings: the policy and a reference."""

from dataclasses import dataclass

from nemo_lite.config.schema import PeftSettings, Settings
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.splitting import check_blocks, check_fp8_widths
from nemo_lite.families.trained import LLAMA_PROJECTIONS, TrainedModel
from nemo_lite.hf import nf4
from nemo_lite.hf.adapter import StoredAdapter
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.any_model.choice import choose_layers, describe_model
from nemo_lite.hf.export_plan import ExportPlan
from nemo_lite.hf.fingerprint import differing_traits, fingerprint
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError


def describe_policy(
    settings: Settings, source: ModelSource, resumed: ExportPlan | None
) -> tuple[Settings, Architecture]:
    """The returned settings also hold what the model decides: the back end, and an adapter's options."""
    settings, architecture = choose_layers(settings, source)
    if settings.peft.is_lora:
        stored = architecture.with_stored_names(source)
        if source.adapter is not None:
            settings = _with_adapters_settings(source.adapter, stored, settings, resumed)
        _ = TrainedModel(stored, None, settings.peft).adapted  # This refuses a wrong peft.targets.
    if settings.model.router_aux_loss_coef and not architecture.has_balance_loss:
        raise NemoLiteError(
            "model.router_aux_loss_coef has no effect: transformers has no balance loss for "
            f"{architecture.model_type}."
        )
    return settings, architecture


def describe_frozen(settings: Settings, source: ModelSource) -> tuple[Settings, Architecture]:
    """As `describe_policy`, for a model that only scores or replies.

    Rounding a merged adapter to NF4 would wipe out most of its update, so it stays beside such a base.
    """
    peft = PeftSettings(name="lora" if source.adapter and settings.model.quantize else "none")
    model = settings.model.model_copy(update={"freeze": [] if peft.is_lora else ["*"]})
    return describe_policy(settings.model_copy(update={"model": model, "peft": peft}), source, None)


def check_layout(architecture: Architecture, settings: Settings, layout: Layout) -> None:
    architecture.check_layout(layout)
    if settings.model.quantize:
        check_blocks(architecture.layer_tensors, layout, nf4.BLOCK)
    if settings.precision.name == "fp8":
        check_fp8_widths(architecture.layer_tensors, layout)


def _with_adapters_settings(
    adapter: StoredAdapter, architecture: Architecture, settings: Settings, resumed: ExportPlan | None
) -> Settings:
    """A run that continues an adapter takes from it each LoRA option that the user has not set."""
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


@dataclass(frozen=True)
class SeparateReference:
    weights: InitialWeights
    fingerprint: str


def open_reference(
    settings: Settings, policy: ModelSource, model: TrainedModel, source: ModelSource | None
) -> SeparateReference:
    """`model.reference` is loaded into the policy's layers, so it must have the policy's shape."""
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
    return SeparateReference(weights, fingerprint(source, architecture, settings.seed, settings.cache_path))

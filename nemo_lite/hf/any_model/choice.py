"""Whether our layers or transformers' run a model, and what the latter cannot do."""

from nemo_lite.config.schema import Settings
from nemo_lite.families import FAMILIES
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.base import NoLayers
from nemo_lite.families.table import SCORE
from nemo_lite.hf.any_model.architecture import AnyArchitecture
from nemo_lite.hf.any_model.skeleton import build_skeleton, read_config
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError


def describe_model(source: ModelSource) -> Architecture:
    """The description does not depend on the back end, so a checkpoint of one resumes on another."""
    try:
        return Architecture.read(source)
    except NoLayers as error:
        return AnyArchitecture.derive(source, f"{error}, for which we have no layers of our own.")


def choose_layers(settings: Settings, source: ModelSource) -> tuple[Settings, Architecture]:
    """The model's description, and the settings with `model.backend=transformers` where that is needed."""
    architecture, asked = describe_model(source), settings.model.backend
    if reason := architecture.fallback_reason:
        if asked not in ("auto", "transformers"):
            raise NemoLiteError(
                f"model.path: {reason} Without model.backend={asked}, transformers' layers run it."
            )
        model = settings.model.model_copy(update={"backend": "transformers"})
        settings = settings.model_copy(update={"model": model})
    if settings.model.backend == "transformers":
        _refuse_what_needs_our_layers(settings, reason)
        if settings.task.spec.has_head:
            _check_head_class(source)
    return settings, architecture


def _refuse_what_needs_our_layers(settings: Settings, reason: str) -> None:
    degrees = {
        axis: getattr(settings.parallel, axis) for axis in ("tp", "cp", "pp", "vpp", "gtp", "ep", "expert_tp")
    }
    asked = [f"parallel.{axis}={degree}" for axis, degree in degrees.items() if degree > 1]
    if settings.precision.name == "fp8":
        asked.append("precision=fp8")
    if settings.model.recompute == "selective":
        asked.append("model.recompute=selective")
    if asked:
        problem = f"{reason} The transformers back end does not have {' or '.join(asked)}.".lstrip()
        raise NemoLiteError(f"{problem} Our own layers do, for these families: {', '.join(FAMILIES)}.")


def _check_head_class(source: ModelSource) -> None:
    """The export must load as a classifier that is the language model's body and one `score` matrix."""
    import transformers

    config = read_config(source)
    is_listed = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if is_listed or "AutoModelForSequenceClassification" in source.config.get("auto_map", {}):
        model = build_skeleton(source, kind=transformers.AutoModelForSequenceClassification)
        body = set(model.base_model.parameters())
        if [name for name, parameter in model.named_parameters() if parameter not in body] == [SCORE]:
            return
    raise NemoLiteError(
        f"transformers has no classification class with a `score` head for {config.model_type}, so the "
        "export of this task would not load. With its layers, only sft, dpo and kto train this model."
    )

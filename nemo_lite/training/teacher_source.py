"""Read a distillation's teacher, and refuse one that cannot teach this student in this layout."""

from collections.abc import Iterator
from contextlib import contextmanager

from nemo_lite.config.schema import PrecisionSettings, Settings
from nemo_lite.families.architecture import Architecture
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.locate import has_weights
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import has_tokenizer, load_tokenizer
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.starting_point import describe_frozen


@contextmanager
def blaming_the_teacher() -> Iterator[None]:
    try:
        yield
    except NemoLiteError as error:
        raise NemoLiteError(f"model.teacher: {str(error).removeprefix('model.path: ')}") from None


def open_teacher(settings: Settings, student: ModelSource) -> tuple[Settings, ModelSource, Architecture]:
    """The settings are those of a run that only scores with the teacher."""
    asked = settings.model
    model = asked.model_copy(
        update={"path": asked.teacher, "quantize": asked.teacher_quantize, "recompute": "none"}
        | {
            "revision": None,
            "random_init": False,
            "freeze": [],
            "new_tokens": [],
            "router_aux_loss_coef": 0.0,
        }
    )
    source = ModelSource.open(model)
    if asked.random_init and not (source.is_on_hub or source.adapter or has_weights(source.folder)):
        source = ModelSource.open(model := model.model_copy(update={"random_init": True}))
    if any("SequenceClassification" in name for name in source.config.get("architectures") or []):
        raise NemoLiteError(f"{source.name} gives scores, and a teacher must predict tokens.")
    _check_tokens(source, student)
    if asked.backend == "transformers" or describe_model(source).fallback_reason:
        model = model.model_copy(update={"backend": "auto"})
    precision = PrecisionSettings(name="bf16") if settings.precision.name == "fp8" else settings.precision
    seed = (settings.seed + 1) % 2**32  # Random weights must differ from the student's.
    own = settings.model_copy(update={"model": model, "precision": precision, "seed": seed})
    own, architecture = describe_frozen(own, source)
    return own, source, architecture


def check_context(teacher: ModelSource, longest: int) -> None:
    if teacher.context_length and longest > teacher.context_length and teacher.context_is_binding:
        raise NemoLiteError(
            f"{teacher.name} has a context of {teacher.context_length:,} tokens, and the run's rows may have "
            f"{longest:,}. Lower data.max_length or generate.max_new_tokens."
        )


def _check_tokens(teacher: ModelSource, student: ModelSource) -> None:
    """The teacher may know more tokens than the student does, and either may pad its vocabulary."""
    if not (has_tokenizer(teacher) and has_tokenizer(student)):
        if teacher.vocab_size != student.vocab_size:
            raise NemoLiteError(
                f"{teacher.name} has {teacher.vocab_size:,} tokens and the student {student.vocab_size:,}, "
                "and without both tokenizers nothing shows that they mean the same."
            )
        return
    ours, theirs = (
        {id_: token for token, id_ in load_tokenizer(each).get_vocab().items()} for each in (student, teacher)
    )
    readable = {id_: token for id_, token in theirs.items() if id_ < teacher.vocab_size}
    if differing := sorted(
        id_ for id_ in ours if id_ < student.vocab_size and ours[id_] != readable.get(id_)
    ):
        id_ = differing[0]
        meaning = repr(readable[id_]) if id_ in readable else "unknown"
        raise NemoLiteError(
            f"{teacher.name} must have the student's tokenizer, but {len(differing):,} token(s) differ. "
            f"Id {id_} is {ours[id_]!r} to the student, and {meaning} to the teacher."
        )

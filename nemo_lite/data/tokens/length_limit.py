"""`data.max_length`, and the options that say what happens to a longer row."""

from collections.abc import Iterable, Iterator

from nemo_lite.config.schema import DataSettings
from nemo_lite.config.task_specs import TaskSpec
from nemo_lite.data.example import TokenSequence
from nemo_lite.data.store import Examples
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError

NO_LIMIT = 2**31 - 1


def resolve_max_length(data: DataSettings, source: ModelSource) -> int:
    context = source.context_length
    if context and data.max_length and data.max_length > context and source.context_is_binding:
        raise NemoLiteError(
            f"data.max_length={data.max_length} is more than the model's context of {context} tokens."
        )
    return data.max_length or context or NO_LIMIT


def context_of(data: DataSettings, source: ModelSource) -> int:
    """The most tokens in a prompt and its reply together."""
    return max(source.context_length or NO_LIMIT, resolve_max_length(data, source))


def finite_max_length(max_length: int, splits: Iterable[Examples]) -> int:
    """For a model with no limit, a length that holds any of these prompts with any of the answers."""
    if max_length != NO_LIMIT:
        return max_length
    return max(int(split.prompt_lengths.max() + split.lengths.max()) for split in splits)


def check_overlong(data: DataSettings, task: TaskSpec, max_length: int) -> None:
    if task.rows == "prompt" and data.overlong not in ("drop", "error"):
        raise NemoLiteError("Cutting a prompt would change its question. Use data.overlong=drop or error.")
    if data.overlong != "split":
        return
    if task.rows != "answer" or task.has_head:
        raise NemoLiteError(
            f"data.overlong=split cuts the text rows of SFT. For task={task.name}, use drop or truncate."
        )
    if max_length == 1:
        raise NemoLiteError("data.overlong=split needs a data.max_length of at least 2.")
    if max_length == NO_LIMIT:
        raise NemoLiteError("data.overlong=split needs data.max_length, as the model's context has no limit.")


def pieces(document: TokenSequence, length: int) -> Iterator[TokenSequence]:
    """A piece starts with the last token of the one before, so each token but the first is a target once."""
    for start in range(0, len(document) - 1, length - 1):
        yield document.part(start, start + length)

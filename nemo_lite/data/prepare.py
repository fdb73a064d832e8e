"""From a run's settings to its examples. The first caller tokenizes, and all others read the cache."""

import datetime
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash
from pydantic import TypeAdapter

from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import DataSettings, Settings
from nemo_lite.config.task_specs import REWARD, SEQ_CLS
from nemo_lite.data.code_stamp import code_stamp
from nemo_lite.data.readers.formats import suffix_of
from nemo_lite.data.readers.hub import HubSplit
from nemo_lite.data.readers.sources import Source, find_sources
from nemo_lite.data.rows.table import Rows, read_rows
from nemo_lite.data.store import Examples
from nemo_lite.data.tokens import labels, shapes
from nemo_lite.data.tokens.build import Builder, Summary
from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer
from nemo_lite.data.tokens.drafts import check_renames_are_read
from nemo_lite.data.tokens.length_limit import NO_LIMIT, check_overlong, resolve_max_length
from nemo_lite.data.tokens.released import ReleasedConversationTokenizer, can_be_made_again
from nemo_lite.data.tokens.tokenizer import TextTokenizer
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import TokenizerChanges, read_chat_template, tokenizer_stamp
from nemo_lite.support.cache import cached, hash_of
from nemo_lite.support.errors import NemoLiteError

SAMPLES = Path(__file__).parents[1] / "samples"
_KEYS_THAT_SHAPE_ROWS = {"encoding", "sample_by", "max_rows", "columns"}
_KEYS_THAT_SHAPE_TOKENS = {"max_length", "overlong", "chat_template_kwargs", "train_on"}


@dataclass
class PreparedData:
    train: Examples
    val: Examples | None  # With `val_fraction`, its `source_rows` count the rows of `data.train`.
    test: Examples | None
    max_length: int
    label_space: LabelSpace | None
    tokenizer_changes: TokenizerChanges
    notes: list[str]
    warnings: list[str]
    # For "data.train" and "data.val", a hash of all that the tokens are made from, but for our code.
    origins: dict[str, str] = field(default_factory=dict)
    # Whether a release that stored no origins could have made tokens with this fingerprint of a key's rows.
    # The arguments are its tokenization version, the key and the fingerprint.
    could_have_made: Callable[[int, str, str], bool] | None = None


@dataclass
class PredictionData:
    rows: Rows
    examples: Examples  # A row that was left out has none, so `source_rows` tells whose each is.
    left_out: dict[int, str]  # Why a row was left out, by its number.
    task: Literal["reward", "seq_cls"]
    label_space: LabelSpace
    has_labels: bool  # For a reward model, it says whether the rows are pairs.
    max_length: int
    notes: list[str]
    warnings: list[str]


def prepare_data(
    settings: Settings, source: ModelSource, date: datetime.date, is_resumed: bool = False
) -> PreparedData:
    """`date` is the day that a chat template sees, so that a resumed run gets the same tokens."""
    data, task = settings.data, settings.task.spec
    sample = str(SAMPLES / task.sample)
    names = {"train": data.train or [sample], "val": data.val, "test": data.test}
    if data.weights is not None and (len(data.weights) != len(data.train or []) or not any(data.weights)):
        raise NemoLiteError(
            f"data.weights needs one number for each of the {len(data.train or [])} source(s) of data.train, "
            f"and not all may be 0. It is {data.weights}."
        )
    prepared = _prepare(settings, source, date, names, data.held_out_share, is_resumed)
    prepared.could_have_made = partial(_could_have_made, settings, source, date, names)
    for index, weight in enumerate(data.weights or ()):
        if weight and index not in prepared.train.sources:
            name = prepared.train.source_names[index]
            problem = f"data.weights gives {name} a share, but it has no row to train on."
            raise NemoLiteError(" ".join([problem, *prepared.warnings]))
    if not data.train:
        prepared.notes.insert(0, f"data.train is not set, so the run uses the bundled sample {sample}.")
    if known := len(set(settings.model.new_tokens)) - len(source.new_token_ids):
        prepared.warnings.append(
            f"{known} of model.new_tokens are in the tokenizer already, and stay as they are."
        )
    if task.rows == "judged":
        prepared.warnings += _imbalance_warnings(prepared.train, data.weights, settings.loss)
    return prepared


def prepare_evaluation(settings: Settings, source: ModelSource, date: datetime.date) -> PreparedData:
    """Only `data.test` is read. Its examples stand for `train` too, which gives the run its shapes."""
    if not settings.data.test:
        raise NemoLiteError("Set data.test to the rows to evaluate.")
    if isinstance(settings.data.max_rows, list):
        raise NemoLiteError("A list in data.max_rows is for the sources of data.train. Give one number.")
    return _prepare(settings, source, date, {"test": settings.data.test}, 0)


def _prepare(
    settings: Settings,
    source: ModelSource,
    date: datetime.date,
    names: dict[str, list[str] | None],
    val_fraction: float,
    is_resumed: bool = False,
    conversations: type[ConversationTokenizer] = ConversationTokenizer,
) -> PreparedData:
    data, task, first = settings.data, settings.task.spec, next(iter(names))
    check_renames_are_read(data, task)
    max_length = resolve_max_length(data, source)
    check_overlong(data, task, max_length)
    sources = _sources_by_split(data, names)
    head = labels.head_of(source) if task.has_head and not settings.model.reset_head else None

    def build(builder: Builder, summary: Summary) -> None:
        rows = {split: read_rows(found, data, settings.cache_path) for split, found in sources.items()}
        encoder = None
        if task.rows == "labelled":
            asked = settings.task.problem_type
            # Test rows need not have every class, so an evaluation takes the classes from the head.
            if first == "test" and head and head.problem_type:
                summary.label_space = LabelSpace(asked or head.problem_type, head.names)
            else:
                summary.label_space = labels.infer_label_space(rows[first], asked, head)
            encoder = labels.LabelEncoder(summary.label_space, head)
            summary.notes.append(labels.describe(summary.label_space))
        elif task.has_head:
            labels.check_head_size(head, 1, "a reward model needs")
            summary.label_space = LabelSpace(None, labels.numbered(1))
        for split in rows:
            builder.add(split, rows[split], task, encoder, val_fraction if split == "train" else 0)
        summary.changes = builder.changes(task.has_head)

    held_out = [val_fraction, settings.seed] if val_fraction else None
    identity = [task.name, settings.task.problem_type, head and asdict(head), held_out]
    examples, summary = _cached_examples(settings, source, date, sources, identity, build, conversations)
    summary.check(data, is_resumed)
    return PreparedData(
        train=examples[first],
        val=examples.get("val"),
        test=examples.get("test"),
        max_length=_finite_max_length(max_length, examples),
        label_space=summary.label_space,
        tokenizer_changes=summary.changes,
        notes=summary.notes,
        warnings=summary.warnings,
        origins={
            f"data.{split}": _origin(settings, source, sources.get(split, sources[first]), held_out)
            for split in examples.keys() - {"test"}
        },
    )


def _origin(settings: Settings, source: ModelSource, sources: list[Source], held_out: Any) -> str:
    """Checkpoints store this, so what goes into it must stay as it is. No path does."""
    data = settings.data
    files = [([part.stamp for part in each.parts], each.bounds) for each in sources]
    template = read_chat_template(data.chat_template) if data.chat_template else None
    tokenizer = {
        name: xxhash.xxh3_128_hexdigest(content)
        for name, content in sorted(source.side_files.items())
        if name.endswith((".jinja", "tokenizer.json", "tokenizer_config.json", "chat_template.json"))
    }
    keys = [data.encoding, data.sample_by, data.max_rows, data.columns, data.chat_template_kwargs]
    return hash_of([files, template, tokenizer, keys, held_out])


def _could_have_made(
    settings: Settings,
    source: ModelSource,
    date: datetime.date,
    names: dict[str, list[str] | None],
    version: int,
    key: str,
    fingerprint: str,
) -> bool:
    data, split = settings.data, key.removeprefix("data.")
    released = _prepare(
        settings, source, date, names, data.held_out_share, True, ReleasedConversationTokenizer
    )
    if getattr(released, split).fingerprint == fingerprint:
        return True
    rows = read_rows(
        _sources_by_split(data, names)[split if names[split] else "train"], data, settings.cache_path
    )
    template = ChatTemplate(
        TextTokenizer(source), released.tokenizer_changes.chat_template, data.chat_template_kwargs, date
    )
    return not can_be_made_again(rows, data, template, version)


def prepare_prediction(settings: Settings, source: ModelSource, date: datetime.date) -> PredictionData:
    data, head = settings.data, labels.head_of(source)
    if head is None:
        raise NemoLiteError(
            f"model.path: {source.name} has no head to predict with. "
            "Name the hf/ folder of a run with task=seq_cls or task=reward."
        )
    if not data.test:
        raise NemoLiteError("Set data.test to the rows to predict.")
    is_reward = head.problem_type is None and len(head.names) == 1
    space = head if is_reward else LabelSpace(head.problem_type or labels.SINGLE, head.names)
    max_length = resolve_max_length(data, source)
    check_overlong(data, REWARD if is_reward else SEQ_CLS, max_length)
    sources = _sources_by_split(data, {"test": data.test})
    rows = read_rows(sources["test"], data, settings.cache_path)

    def build(builder: Builder, summary: Summary) -> None:
        if is_reward:
            summary.has_labels = shapes.is_pair(rows[0].fields)
            builder.add("test", rows, REWARD if summary.has_labels else replace(REWARD, rows="answer"), None)
            return
        written = [label for row in rows if (label := row.fields.get("label", "")) != ""]
        labelled = sum(not labels.is_hidden(label, space) for label in written)
        summary.has_labels = labelled == len(rows)
        if written and not summary.has_labels:
            summary.warnings.append(
                f"data.test: only {labelled:,} of {len(rows):,} rows have a label (-1 counts as none), "
                "so no metric is computed."
            )
        builder.add("test", rows, SEQ_CLS, labels.LabelEncoder(space, head) if summary.has_labels else None)

    examples, summary = _cached_examples(settings, source, date, sources, ["predict", asdict(head)], build)
    summary.check(data)
    return PredictionData(
        rows=rows,
        examples=examples["test"],
        left_out=summary.left_out,
        task="reward" if is_reward else "seq_cls",
        label_space=space,
        has_labels=summary.has_labels,
        max_length=_finite_max_length(max_length, examples),
        notes=summary.notes,
        warnings=summary.warnings,
    )


def _sources_by_split(data: DataSettings, names: dict[str, list[str] | None]) -> dict[str, list[Source]]:
    sources = {split: find_sources(f"data.{split}", given) for split, given in names.items() if given}
    parts = [part for found in sources.values() for each in found for part in each.parts]
    may_hold_text = any(isinstance(part, HubSplit) or ".txt" in suffix_of(part.name) for part in parts)
    if data.sample_by != "line" and not may_hold_text:
        raise NemoLiteError("data.sample_by has no effect, as no source is a .txt file.")
    return sources


def _cached_examples(
    settings: Settings,
    source: ModelSource,
    date: datetime.date,
    sources: dict[str, list[Source]],
    purpose: list[Any],
    build: Callable[[Builder, Summary], None],
    conversations: type[ConversationTokenizer] = ConversationTokenizer,
) -> tuple[dict[str, Examples], Summary]:
    def fill(folder: Path) -> dict[str, Any]:
        builder = Builder(folder, settings, source, template, date, conversations)
        build(builder, builder.summary)
        return asdict(builder.summary)

    template = read_chat_template(settings.data.chat_template) if settings.data.chat_template else None
    identity = [
        purpose,
        conversations.__name__,
        # The names count too, because the warnings quote them and they hold the slices.
        {split: [(each.name, each.stamp) for each in found] for split, found in sources.items()},
        settings.data.model_dump(include=_KEYS_THAT_SHAPE_ROWS | _KEYS_THAT_SHAPE_TOKENS),
        source.config,
        tokenizer_stamp(source, template, date),
        code_stamp(),
    ]
    entry = cached(settings.cache_path / "tokens", identity, fill)
    summary = TypeAdapter(Summary).validate_python(entry.summary)
    splits = {split: Examples(entry.folder / path, names) for split, (path, names) in summary.splits.items()}
    return splits, summary


def _finite_max_length(max_length: int, examples: dict[str, Examples]) -> int:
    """For a model with no limit, a length that holds any of these prompts with any of the answers."""
    if max_length != NO_LIMIT:
        return max_length
    return max(int(split.prompt_lengths.max() + split.lengths.max()) for split in examples.values())


def _imbalance_warnings(train: Examples, weights: list[float] | None, loss: dict[str, Any]) -> list[str]:
    """KTO's authors keep the weighted ratio of desirable to undesirable rows between 1 and 4/3."""
    # In a mixture, a row counts as often as an epoch draws it.
    draws = np.take(weights, train.sources) / np.bincount(train.sources)[train.sources] if weights else None
    desirable = round(len(train) * np.average(train.labels[:, 0] > 0, weights=draws))
    undesirable = len(train) - desirable
    if not desirable or not undesirable:
        kind = "desirable" if desirable else "undesirable"
        return [f"data.train has only {kind} rows. KTO works best with both kinds."]
    desirable_weight = loss.get("desirable_weight", 1.0)
    undesirable_weight = loss.get("undesirable_weight", 1.0)
    low, high = (round(undesirable_weight * undesirable / desirable * ratio, 2) for ratio in (1, 4 / 3))
    if desirable == undesirable or low <= desirable_weight <= high:
        return []
    return [
        f"data.train has {desirable:,} desirable and {undesirable:,} undesirable rows. With "
        f"loss.undesirable_weight={undesirable_weight:g}, set loss.desirable_weight "
        f"between {low:g} and {high:g} (it is {desirable_weight:g})."
    ]

"""From the settings of a training run or an evaluation to its examples."""

import datetime
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import Settings
from nemo_lite.data.bad_rows import BadRow, check_bad_rows
from nemo_lite.data.readers.sources import Source
from nemo_lite.data.rows.table import Rows, read_rows
from nemo_lite.data.store import Examples
from nemo_lite.data.token_cache import cached_examples, sources_by_split
from nemo_lite.data.tokens import labels
from nemo_lite.data.tokens.build import Builder
from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer
from nemo_lite.data.tokens.drafts import check_renames_are_read
from nemo_lite.data.tokens.length_limit import check_overlong, finite_max_length, resolve_max_length
from nemo_lite.data.tokens.released import ReleasedConversationTokenizer, can_be_made_again
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import TokenizerChanges
from nemo_lite.support.cache import hash_of
from nemo_lite.support.errors import NemoLiteError

SAMPLES = Path(__file__).parents[1] / "samples"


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
    # For "data.train" and "data.val", a hash of the files and settings that the tokens are made from. If it
    # is unchanged on a resume and the tokens differ, then only our tokenizing has been corrected.
    origins: dict[str, str] = field(default_factory=dict)
    # Older checkpoints have no origins. This takes their tokenization version, a key and their fingerprint
    # for it, and says whether today's rows could have given that fingerprint.
    could_have_made: Callable[[int, str, str], bool] | None = None
    # This reads the rows that a split's `source_rows` count. Generation needs more of a row than its tokens.
    rows_of: Callable[[str], Rows] | None = None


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
    template = ChatTemplate.of(source, data, date)
    prepared = _prepare(settings, template, names, is_resumed)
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
    return _prepare(settings, ChatTemplate.of(source, settings.data, date), {"test": settings.data.test})


def _prepare(
    settings: Settings,
    template: ChatTemplate,
    names: dict[str, list[str] | None],
    is_resumed: bool = False,
    conversations: type[ConversationTokenizer] = ConversationTokenizer,
) -> PreparedData:
    data, task, first = settings.data, settings.task.spec, next(iter(names))
    source, val_fraction = template.tokenizer.source, data.held_out_share if first == "train" else 0
    check_renames_are_read(data, task)
    max_length = resolve_max_length(data, source)
    check_overlong(data, task, max_length)
    sources = sources_by_split(data, names)
    head = labels.head_of(source) if task.has_head and not settings.model.reset_head else None
    has_rewards = task.rows == "prompt" or any(settings.rewards.values())

    def build(builder: Builder) -> None:
        rows = {
            split: read_rows(found, data, settings.cache_path, has_rewards)
            for split, found in sources.items()
        }
        summary, encoder = builder.summary, None
        if task.rows == "labelled":
            asked = settings.task.problem_type
            # Test rows need not have every class, so an evaluation takes the classes from the head.
            if first == "test" and head and head.problem_type:
                summary.label_space = LabelSpace(asked or head.problem_type, head.names)
            else:
                summary.label_space = _label_space(f"data.{first}", rows[first], head, settings)
            encoder = labels.LabelEncoder(summary.label_space, head)
            summary.notes.append(labels.describe(summary.label_space))
        elif task.has_head:
            labels.check_head_size(head, 1, "a reward model needs")
            summary.label_space = LabelSpace(None, labels.numbered(1))
        for split in rows:
            builder.add(split, rows[split], task, encoder, val_fraction if split == "train" else 0)
        summary.changes = builder.changes(task.has_head)

    held_out = [val_fraction, settings.seed] if val_fraction else None
    identity = [
        task.name,
        task.rows,
        settings.task.problem_type,
        head and asdict(head),
        held_out,
        has_rewards,
    ]
    examples, summary = cached_examples(settings, template, sources, identity, build, conversations)
    summary.check(settings, is_resumed)
    rows_of = partial(_rows_of, {"train": sources[first], "val": sources[first]} | sources, settings)
    if summary.label_space and not (is_resumed or head or settings.task.problem_type):
        labels.refuse_scores_as_classes(summary.label_space, partial(rows_of, first))
    return PreparedData(
        train=examples[first],
        val=examples.get("val"),
        test=examples.get("test"),
        max_length=finite_max_length(max_length, examples.values()),
        label_space=summary.label_space,
        tokenizer_changes=summary.changes,
        notes=summary.notes,
        warnings=summary.warnings,
        origins={
            f"data.{split}": _origin(settings, template, sources.get(split, sources[first]), held_out)
            for split in examples.keys() - {"test"}
        },
        rows_of=rows_of,
    )


def _label_space(key: str, rows: Rows, head: LabelSpace | None, settings: Settings) -> LabelSpace:
    try:
        return labels.infer_label_space(rows, settings.task.problem_type, head)
    except NemoLiteError:  # Bad rows may be why the others' labels do not suffice.
        found = enumerate(rows.with_faults())
        check_bad_rows([BadRow(key, at, row.place, row.fault) for at, row in found if row.fault], settings)
        raise


def _rows_of(sources: dict[str, list[Source]], settings: Settings, split: str) -> Rows:
    return read_rows(sources[split], settings.data, settings.cache_path)


def _origin(settings: Settings, template: ChatTemplate, sources: list[Source], held_out: Any) -> str:
    """Checkpoints store this hash, so its inputs must not change. No path is among them."""
    data = settings.data
    files = [([part.stamp for part in each.parts], each.bounds) for each in sources]
    tokenizer = {
        name: xxhash.xxh3_128_hexdigest(content)
        for name, content in sorted(template.tokenizer.source.side_files.items())
        if name.endswith((".jinja", "tokenizer.json", "tokenizer_config.json", "chat_template.json"))
    }
    keys = [data.encoding, data.sample_by, data.max_rows, data.columns, data.chat_template_kwargs]
    return hash_of([files, template.text, tokenizer, keys, held_out])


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
    template = ChatTemplate.of(source, data, date)
    released = _prepare(settings, template, names, True, ReleasedConversationTokenizer)
    if getattr(released, split).fingerprint == fingerprint:
        return True
    sources = sources_by_split(data, names)[split if names[split] else "train"]
    rows = read_rows(sources, data, settings.cache_path)
    return not can_be_made_again(rows, data, template, version)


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

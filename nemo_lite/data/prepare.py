"""From a run's settings to its examples. The first caller tokenizes, and all others read the cache."""

import datetime
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from nemo_lite.config.schema import Settings
from nemo_lite.data.rows import Rows, read_rows, source_stamp
from nemo_lite.data.store import Examples
from nemo_lite.data.tokens import labels, shapes
from nemo_lite.data.tokens.build import Builder
from nemo_lite.data.tokens.cache import cached, tokenizer_stamp
from nemo_lite.data.tokens.encoder import check_renames_are_read, resolve_max_length
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import TokenizerChanges, load_tokenizer, read_chat_template
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.task_specs.labels import LabelSpace

__all__ = [
    "PredictionData",
    "PreparedData",
    "TokenizerChanges",
    "load_tokenizer",
    "prepare_data",
    "prepare_prediction",
]

SAMPLES = Path(__file__).parents[1] / "samples"
_SAMPLE_OF = {"sft": "sft", "dpo": "pairs", "reward": "pairs", "kto": "kto", "seq_cls": "seq_cls"}
_KEYS_THAT_SHAPE_TOKENS = {
    "encoding",
    "columns",
    "max_length",
    "overlong",
    "chat_template_kwargs",
    "train_on",
}


@dataclass
class PreparedData:
    train: Examples
    val: Examples | None  # if it comes from `val_fraction`, its `source_rows` count the rows of `data.train`
    test: Examples | None
    max_length: int
    label_space: LabelSpace | None
    tokenizer_changes: TokenizerChanges
    notes: list[str]
    warnings: list[str]


@dataclass
class PredictionData:
    rows: Rows
    examples: Examples  # a row that was left out has none: see `source_rows`
    left_out: dict[int, str]  # why, by row
    task: Literal["reward", "seq_cls"]
    label_space: LabelSpace
    has_labels: bool  # for a reward model: whether the rows are pairs
    max_length: int
    notes: list[str]
    warnings: list[str]


def prepare_data(settings: Settings, source: ModelSource, date: datetime.date) -> PreparedData:
    """`date` is the day that a chat template sees, so that a resumed run gets the same tokens."""
    data, task = settings.data, settings.task.name
    check_renames_are_read(data, task)
    max_length = resolve_max_length(data, source.config)
    train = data.train or [str(SAMPLES / f"{_SAMPLE_OF[task]}.jsonl")]
    sources = {
        name: files for name, files in [("train", train), ("val", data.val), ("test", data.test)] if files
    }
    val_fraction = data.held_out_share
    has_head = task in ("reward", "seq_cls")
    head = labels.head_of(source) if has_head and not settings.model.reset_head else None

    def build(builder: Builder) -> dict[str, Any]:
        rows = {
            name: read_rows(f"data.{name}", files, data, settings.cache_path)
            for name, files in sources.items()
        }
        space, encoder = None, None
        if task == "reward":
            labels.check_head_size(head, 1, "a reward model needs")
            space = LabelSpace(None, labels.numbered(1))
        elif task == "seq_cls":
            space = labels.infer_label_space(rows["train"], settings.task.problem_type, head)
            encoder = labels.LabelEncoder(space, head)
            builder.notes.append(labels.describe(space))
        for name in rows:
            builder.add(name, rows[name], task, encoder, val_fraction if name == "train" else 0)
        return builder.summary(space, changes=asdict(builder.changes(has_head)))

    split = [val_fraction, settings.seed] if val_fraction else None
    identity = [task, settings.task.problem_type, head and asdict(head), split]
    examples, summary = _cached_examples(settings, source, date, sources, identity, build)
    notes, warnings, changes = summary["notes"], summary["warnings"], summary["changes"]
    if not data.train:
        notes.insert(0, f"data.train is not set, so the run uses the bundled sample {train[0]}.")
    if task == "kto":
        warnings += _kto_balance(examples["train"], settings.loss)
    return PreparedData(
        train=examples["train"],
        val=examples.get("val"),
        test=examples.get("test"),
        max_length=max_length,
        label_space=_label_space(summary["label_space"]) if has_head else None,
        tokenizer_changes=TokenizerChanges(**changes | {"stop_token_ids": tuple(changes["stop_token_ids"])}),
        notes=notes,
        warnings=warnings,
    )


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
    max_length = resolve_max_length(data, source.config)
    rows = read_rows("data.test", data.test, data, settings.cache_path)

    def build(builder: Builder) -> dict[str, Any]:
        if is_reward:
            has_labels = shapes.is_pair(rows[0].fields)
            builder.add("test", rows, "reward" if has_labels else "score", None)
        else:
            written = [label for row in rows if (label := row.fields.get("label", "")) != ""]
            labelled = sum(not labels.is_hidden(label, space) for label in written)
            has_labels = labelled == len(rows)
            if written and not has_labels:
                builder.warnings.append(
                    f"data.test: only {labelled:,} of {len(rows):,} rows have a label (-1 counts as none), "
                    "so no metric is computed."
                )
            builder.add("test", rows, "seq_cls", labels.LabelEncoder(space, head) if has_labels else None)
        return builder.summary(space, has_labels=has_labels, left_out=list(builder.left_out.items()))

    examples, summary = _cached_examples(
        settings, source, date, {"test": data.test}, ["predict", asdict(head)], build
    )
    return PredictionData(
        rows=rows,
        examples=examples["test"],
        left_out=dict(summary["left_out"]),
        task="reward" if is_reward else "seq_cls",
        label_space=space,
        has_labels=summary["has_labels"],
        max_length=max_length,
        notes=summary["notes"],
        warnings=summary["warnings"],
    )


def _cached_examples(
    settings: Settings,
    source: ModelSource,
    date: datetime.date,
    sources: dict[str, list[str]],
    purpose: list[Any],
    build: Callable[[Builder], dict[str, Any]],
) -> tuple[dict[str, Examples], dict[str, Any]]:
    data = settings.data
    template = read_chat_template(data.chat_template) if data.chat_template else None
    identity = [
        purpose,
        sources,  # the warnings name them
        [source_stamp(f"data.{name}", files, data) for name, files in sources.items()],
        data.model_dump(include=_KEYS_THAT_SHAPE_TOKENS),
        source.config,
        tokenizer_stamp(source, template, date),
    ]
    folder, summary = cached(
        settings.cache_path, identity, lambda draft: build(Builder(draft, settings, source, template, date))
    )
    return {name: Examples(folder / path) for name, path in summary["splits"].items()}, summary


def _label_space(stored: dict[str, Any]) -> LabelSpace:
    return LabelSpace(stored["problem_type"], tuple(stored["names"]))


def _kto_balance(train: Examples, loss: dict[str, Any]) -> list[str]:
    """KTO's authors keep the weighted ratio of desirable to undesirable rows between 1 and 4/3."""
    desirable = int((train.labels[:, 0] > 0).sum())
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

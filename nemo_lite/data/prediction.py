"""The rows that `predict` scores with a reward model or a classifier."""

import datetime
from dataclasses import asdict, dataclass, replace
from typing import Literal

from nemo_lite.config.labels import LabelSpace
from nemo_lite.config.schema import Settings
from nemo_lite.config.task_specs import REWARD, SEQ_CLS
from nemo_lite.data.rows.table import Rows, read_rows
from nemo_lite.data.store import Examples
from nemo_lite.data.token_cache import cached_examples, sources_by_split
from nemo_lite.data.tokens import labels, shapes
from nemo_lite.data.tokens.build import Builder, Summary
from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.length_limit import check_overlong, finite_max_length, resolve_max_length
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError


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

    @classmethod
    def of(
        cls, rows: Rows, examples: Examples, summary: Summary, space: LabelSpace, max_length: int
    ) -> "PredictionData":
        return cls(
            rows=rows,
            examples=examples,
            left_out=summary.left_out,
            task="seq_cls" if space.problem_type else "reward",
            label_space=space,
            has_labels=summary.has_labels,
            max_length=finite_max_length(max_length, [examples]),
            notes=summary.notes,
            warnings=summary.warnings,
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
    max_length = resolve_max_length(data, source)
    check_overlong(data, REWARD if is_reward else SEQ_CLS, max_length)
    sources = sources_by_split(data, {"test": data.test})
    rows = read_rows(sources["test"], data, settings.cache_path)

    def build(builder: Builder) -> None:
        summary, good = builder.summary, (row.fields for row in rows.with_faults() if not row.fault)
        if is_reward:
            summary.has_labels = shapes.is_pair(next(good, {}))
            builder.add("test", rows, REWARD if summary.has_labels else replace(REWARD, rows="answer"), None)
            return
        found = [fields.get("label", "") for fields in good]
        written = [label for label in found if label != ""]
        labelled = sum(not labels.is_hidden(label, space) for label in written)
        summary.has_labels = labelled == len(found)
        if written and not summary.has_labels:
            summary.warnings.append(
                f"data.test: only {labelled:,} of {len(rows):,} rows have a label (-1 counts as none), "
                "so no metric is computed."
            )
        builder.add("test", rows, SEQ_CLS, labels.LabelEncoder(space, head) if summary.has_labels else None)

    template = ChatTemplate.of(source, data, date)
    examples, summary = cached_examples(settings, template, sources, ["predict", asdict(head)], build)
    summary.check(settings)
    return PredictionData.of(rows, examples["test"], summary, space, max_length)

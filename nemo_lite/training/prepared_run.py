"""A config together with its model, its rows and its task. A rank needs nothing else to start.

Nothing here imports Megatron, so the supervising process finds mistakes before any rank starts.
"""

import datetime
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.order import RowOrder, fullest_micro_batch, largest_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.config.rewards import reward_entries
from nemo_lite.config.schema import Settings
from nemo_lite.data.example import Example
from nemo_lite.data.prepare import PreparedData, prepare_data
from nemo_lite.data.prompts import Prompter
from nemo_lite.data.tokens.length_limit import context_of
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.table import Shapes
from nemo_lite.families.trained import TrainedModel, head_bias, token_tables
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.export_plan import ExportPlan
from nemo_lite.hf.fingerprint import fingerprint
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.memory.activations import NotEstimated
from nemo_lite.memory.budget import chooses_budget, with_planned_budget
from nemo_lite.memory.peak import Beside, Peak, peak_of
from nemo_lite.parallel.layout import Layout
from nemo_lite.rewards.models import RewardModel
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks import Task, build_task
from nemo_lite.training.scoring import Functions, Scoring
from nemo_lite.training.start_report import report_start
from nemo_lite.training.starting_point import (
    SeparateReference,
    check_layout,
    describe_policy,
    open_reference,
)
from nemo_lite.training.teacher_source import blaming_the_teacher, check_context, open_teacher
from nemo_lite.training.untrained_tokens import rows_to_learn

_STEPS_TO_INSPECT = 64


@dataclass(frozen=True)
class PreparedRun:
    settings: Settings
    source: ModelSource
    architecture: Architecture
    data: PreparedData
    task: Task
    date: datetime.date  # Chat templates see this as today.
    reference_source: ModelSource | None = None  # `evaluate` opens the reference itself.
    resumed: ExportPlan | None = None  # This comes from the checkpoint that the run resumes from.
    # A run that has begun may finish on rows that a new run would refuse. With a user's own Trainer, it is
    # not known at first which of the two this is.
    may_resume: bool = False
    functions: Functions = field(default_factory=Functions)
    teacher: "PreparedRun | None" = None
    is_teacher: bool = False

    @classmethod
    def prepare(
        cls,
        settings: Settings,
        date: datetime.date,
        layout: Layout | None = None,
        source: ModelSource | None = None,
        read_data: Callable[[Settings, ModelSource, datetime.date], PreparedData] | None = None,
        resumed: ExportPlan | None = None,
        may_resume: bool = False,
        functions: Functions | None = None,
    ) -> "PreparedRun":
        """The cheap checks come first, and a hub model's weights are not fetched yet."""
        if settings.model.quantize and not settings.peft.is_lora:
            raise NemoLiteError("model.quantize holds frozen weights, so it needs peft=lora.")
        if settings.is_undecided:
            raise NemoLiteError(
                "parallel=auto and model.recompute=auto are decided by nemo_lite.train, before it starts the "
                "ranks. With a Trainer of your own, give the overrides that `nemo-lite plan` prints."
            )
        source = source or ModelSource.open(settings.model)
        settings, architecture = describe_policy(settings, source, resumed)
        layout, teacher = layout or Layout(), None
        if settings.task.name == "distill":
            with blaming_the_teacher():
                teacher = open_teacher(settings, source)
                check_layout(teacher[2], teacher[0], _layout_for(teacher[2], architecture, layout))
            layout = _layout_for(architecture, teacher[2], layout)
        check_layout(architecture, settings, layout)
        read_data = read_data or partial(prepare_data, is_resumed=may_resume or resumed is not None)
        data = read_data(settings, source, date)
        task = build_task(settings, data.label_space)
        if settings.model.reference is not None and not (task.needs_reference or task.needs_token_reference):
            raise NemoLiteError("model.reference has no effect on this loss, which needs no reference model.")
        run = cls(settings, source, architecture, data, task, date, None, resumed, may_resume)
        run = replace(run, functions=functions or run.functions)
        if teacher is None:
            return run
        with blaming_the_teacher():
            check_context(teacher[1], run.longest_sequence)
        return replace(run, teacher=cls(*teacher, data, task, date, is_teacher=True))

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.source, self.settings.data, self.date)

    @cached_property
    def scoring(self) -> Scoring:
        return Scoring.of(self.settings, self.functions, self.data, lambda: self.prompter)

    @cached_property
    def reward_models(self) -> list[RewardModel]:
        """A plan of other rows or another layout takes these over, as they are slow to open."""
        return (
            self.scoring.rewards.models if any(each.model for each in reward_entries(self.settings)) else []
        )

    @property
    def longest_sequence(self) -> int:
        """Of any split, with the longest answer that the model may write."""
        splits = (self.data.train, self.data.val, self.data.test)
        longest = max(int(split.lengths.max()) for split in splits if split is not None)
        if not self.settings.task.generates:
            return longest
        return min(
            longest + self.settings.generate.max_new_tokens, context_of(self.settings.data, self.source)
        )

    @property
    def head_size(self) -> int | None:
        return None if self.data.label_space is None else len(self.data.label_space.names)

    @property
    def output_width(self) -> int:
        """How many numbers the model gives for each sequence."""
        return self.head_size or self.task.terms.width

    @property
    def has_pairs(self) -> bool:
        return self.data.train.lengths.shape[1] == 2

    @cached_property
    def order(self) -> RowOrder:
        return RowOrder.for_training(self.data.train, self.settings)

    @property
    def data_identity(self) -> tuple[Any, ...]:
        return (
            self.settings.task.name,
            self.task.needs_kl,
            self.output_width,
            self.order,
            self.data.train.fingerprint,
        )

    @cached_property
    def model(self) -> TrainedModel:
        model = self._model_without_rows
        if self.is_teacher:
            return model
        if self.resumed is None:
            model = self._with_token_rows(model)
        else:  # The checkpoint holds the rows that were chosen when the run began.
            model = model.with_rows(self.resumed.token_rows(model.architecture))
        if not model.updated:
            raise NemoLiteError("model.freeze leaves nothing to train.")
        return model

    @cached_property
    def _model_without_rows(self) -> TrainedModel:
        architecture, freeze = (
            self.architecture.with_stored_names(self.source),
            tuple(self.settings.model.freeze),
        )
        return TrainedModel(architecture, self.head_size, self.settings.peft, freeze)

    def _with_token_rows(self, model: TrainedModel) -> TrainedModel:
        """Add the rows that are trained even in a frozen tensor."""
        architecture, source, peft = model.architecture, self.source, model.peft
        model = model.with_rows({name: set(source.new_token_ids) for name in token_tables(architecture)})
        if source.adapter and peft.is_lora:
            model = model.with_rows(AdapterWeights.match(source.adapter, architecture).token_rows)
        bias = head_bias(architecture)
        if "lm_head" in peft.modules_to_save and bias in model.base and bias not in model.frozen:
            model = model.with_rows({bias: set(range(architecture.vocab_size))})
        if not peft.is_lora and not model.freeze:
            return model
        weights = self.weights if source.tensors else None  # `plan` reads none, and a random model has none.
        return model.with_rows(rows_to_learn(model, weights, source, self.data, self.may_resume))

    @property
    def trained(self) -> Shapes:
        return self.model.trained

    @cached_property
    def weights(self) -> InitialWeights:
        settings, model = self.settings, self._model_without_rows
        keep_head, lora = not settings.model.reset_head, settings.peft if self.continues_adapter else None
        with blaming_the_teacher() if self.is_teacher else nullcontext():
            return InitialWeights.find(
                self.source,
                model.architecture,
                model.table,
                keep_head,
                settings.seed,
                lora,
                settings.cache_path,
            )

    @property
    def continues_adapter(self) -> bool:
        return self.source.adapter is not None and self.settings.peft.is_lora

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.source, self.architecture, self.settings.seed, self.settings.cache_path)

    @cached_property
    def separate_reference(self) -> SeparateReference | None:
        """None if the reference is the policy as it starts."""
        if self.settings.model.reference is None and self.reference_source is None:
            return None
        return open_reference(self.settings, self.source, self.model, self.reference_source)

    @property
    def reference_weights(self) -> InitialWeights | None:
        return self.separate_reference.weights if self.separate_reference else None

    @property
    def reference_fingerprint(self) -> str:
        """The key of the cached log-probabilities. Merging an adapter changes their rounding."""
        model = self.separate_reference or self
        parts = model.fingerprint, "unmerged" if model.weights.lora else None, self.settings.model.quantize
        return "-".join(filter(None, parts))

    def largest_rows(self, packing: Packing, steps: int) -> list[int]:
        """The rows of the largest micro-batch in the run's first `steps`."""
        return largest_micro_batch(self.data.train, self.order, steps, packing).tolist()

    def trial_rows(self, packing: Packing, rows: list[int]) -> list[Example]:
        """The examples of these rows. Answers that are yet to be written are taken to fill a micro-batch."""
        if not self.settings.task.generates:
            return [self.data.train[row] for row in rows]
        answers = self.settings.data.global_batch_size * self.settings.generate.samples
        return fullest_micro_batch(self.longest_sequence, -(-answers // packing.layout.data_ranks), packing)

    def peak(self, runtime: Runtime, packing: Packing, rows: list[int]) -> Peak:
        if runtime.backend == "transformers":
            raise NotEstimated("transformers' layers")
        examples, beside = self.trial_rows(packing, rows), self._beside(runtime, packing.layout)
        return peak_of(self.model, self.settings, runtime, packing, examples, self.task.terms, beside)

    def _beside(self, runtime: Runtime, layout: Layout) -> Beside:
        settings, beside = self.settings, Beside(has_reference=self.task.needs_token_reference)
        if settings.task.generates or settings.rewards:
            values = sum(each.values_beside(settings, layout) for each in self.reward_models)
            beside = replace(beside, longest_generated=self.longest_sequence, reward_values=values)
        if (teacher := self.teacher) is None:
            return beside
        if teacher.settings.model.backend == "transformers":
            raise NotEstimated("a teacher on transformers' layers")
        steps = self.order.batches(min(self.order.steps_per_epoch, _STEPS_TO_INSPECT))
        targets = max(int(self.data.train.target_counts[rows].sum()) for rows in steps) * (
            settings.task.on_policy < 1
        )
        written = (
            settings.data.global_batch_size * settings.generate.samples * settings.generate.max_new_tokens
        )
        targets += int(written * settings.task.on_policy)
        return replace(
            beside,
            teacher=(teacher.model, teacher.settings),
            targets=targets // (layout.data_ranks * layout.cp),
        )

    def packing(self, runtime: Runtime, layout: Layout, gpu_bytes: float | None) -> Packing:
        packing = Packing.resolve(self.settings, layout, runtime.device_type)
        if (
            gpu_bytes is None
            or runtime.backend == "transformers"
            or not chooses_budget(self.settings, runtime)
        ):
            return packing

        def peak_with(trial: Packing) -> Peak:
            return self.peak(runtime, trial, self.largest_rows(trial, self.order.steps_per_epoch))

        return with_planned_budget(packing, self.architecture, runtime, gpu_bytes, peak_with)

    def report(self) -> None:
        report_start(self.settings, self.source, self.model, self.data)
        if self.teacher is not None:
            weights = ", with random weights" if self.teacher.source.is_random else ""
            console.info(f"The teacher is {self.settings.model.teacher or 'another tiny model'}{weights}.")


def _layout_for(model: Architecture, other: Architecture, layout: Layout) -> Layout:
    """Of a student and its teacher, one may have experts to split while the other has none."""
    return replace(layout, ep=1, expert_tp=1) if other.experts and not model.experts else layout

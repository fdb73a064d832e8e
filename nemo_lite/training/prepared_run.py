"""A config, checked against its model and its data: all that a rank needs, and no Megatron yet."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.micro_batch import SUMS
from nemo_lite.batching.order import RowOrder, largest_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.config.schema import Settings
from nemo_lite.data.prepare import PreparedData, prepare_data
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.splitting import check_blocks
from nemo_lite.families.table import Shapes
from nemo_lite.families.trained import TrainedModel
from nemo_lite.hf import nf4
from nemo_lite.hf.export import ExportPlan
from nemo_lite.hf.export_files import describe_export
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights, fingerprint
from nemo_lite.memory.budget import chooses_budget, with_planned_budget
from nemo_lite.memory.peak import Peak, peak_of
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks import Task, build_task

_DATA_INVARIANTS = {"global_batch_size", "shuffle", "max_length", "overlong", "train_on", "weights"}


@dataclass(frozen=True)
class PreparedRun:
    settings: Settings
    source: ModelSource
    architecture: Architecture
    data: PreparedData
    task: Task
    date: datetime.date  # the day that chat templates see

    @classmethod
    def prepare(
        cls,
        settings: Settings,
        date: datetime.date,
        layout: Layout | None = None,
        source: ModelSource | None = None,
        read_data: Callable[[Settings, ModelSource, datetime.date], PreparedData] = prepare_data,
    ) -> "PreparedRun":
        """The cheap checks come first, and a hub model's weights are not fetched yet."""
        source = source or ModelSource.open(settings.model)
        architecture = Architecture.read(source)
        if layout is not None:
            architecture.check_layout(layout)
        if settings.model.quantize:
            check_blocks(architecture.layer_tensors, layout or Layout(), nf4.BLOCK)
        _ = TrainedModel(architecture, None, settings.peft).adapted  # This refuses a wrong peft.targets.
        if settings.model.router_aux_loss_coef and not architecture.has_balance_loss:
            raise NemoLiteError(
                "model.router_aux_loss_coef has no effect: transformers has no balance loss for "
                f"{architecture.model_type}."
            )
        data = read_data(settings, source, date)
        splits = [split for split in (data.train, data.val, data.test) if split is not None]
        task = build_task(settings, data.label_space)
        longest = min(max(map(task.longest_sequence, splits)), data.max_length)
        return cls(settings, source, architecture.for_length(longest), data, task, date)

    @property
    def head_size(self) -> int | None:
        return None if self.data.label_space is None else len(self.data.label_space.names)

    @property
    def output_width(self) -> int:
        """How many numbers the model gives for each sequence."""
        return self.head_size or SUMS + bool(self.task.third_sum)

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
        # Only experts are stored under more than one spelling, and only the files tell which.
        architecture = (
            self.architecture.as_stored(self.source.tensors)
            if self.architecture.experts
            else self.architecture
        )
        return TrainedModel(architecture, self.head_size, self.settings.peft)

    @property
    def trained(self) -> Shapes:
        return self.model.trained

    @cached_property
    def weights(self) -> InitialWeights:
        keep_head, seed = not self.settings.model.reset_head, self.settings.seed
        return InitialWeights.find(self.source, self.architecture, self.model.table, keep_head, seed)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.source, self.architecture, self.settings.seed, self.settings.cache_path)

    def largest_rows(self, packing: Packing, steps: int) -> list[int]:
        """Those of the largest micro-batch in the run's first `steps`."""
        return largest_micro_batch(self.data.train, self.order, steps, packing).tolist()

    def peak(self, runtime: Runtime, packing: Packing, rows: list[int]) -> Peak:
        examples = [self.data.train[row] for row in rows]
        return peak_of(self.model, self.settings, runtime, packing, examples, self.task.third_sum)

    def packing(self, runtime: Runtime, layout: Layout, gpu_bytes: float | None) -> Packing:
        packing = Packing.resolve(self.settings, layout, runtime.device_type)
        if gpu_bytes is None or not chooses_budget(self.settings, runtime):
            return packing

        def peak_bytes(trial: Packing) -> int:
            return self.peak(runtime, trial, self.largest_rows(trial, self.order.steps_per_epoch)).total

        return with_planned_budget(packing, self.architecture, runtime, gpu_bytes, peak_bytes)

    def resume_invariants(self, runtime: Runtime) -> dict[str, Any]:
        """By config key, what a resumed run may not change."""
        settings, space = self.settings, self.data.label_space
        include: Any = dict.fromkeys(("task", "loss", "optim", "peft"), True) | {"data": _DATA_INVARIANTS}
        sections = settings.model_dump(mode="json", include=include).items()
        return {f"{group}.{key}": value for group, section in sections for key, value in section.items()} | {
            "seed": settings.seed,
            "model.router_aux_loss_coef": settings.model.router_aux_loss_coef,
            "precision": runtime.precision,
            "precision.scaling": runtime.scaling,
            "model.path": self.fingerprint,
            "data.train": self.data.train.fingerprint,
            "the sizes of the sources": self.order.mixture and self.order.mixture.sizes,
            "the labels": space and list(space.names),
            "checkpoint.monitor": settings.checkpoint.monitor,
            "checkpoint.mode": settings.checkpoint.mode,
            "data.val": self.data.val.fingerprint if settings.checkpoint.monitor and self.data.val else None,
        }

    def export_plan(self, runtime: Runtime) -> ExportPlan:
        source, data = self.source, self.data
        # The resolved folder or commit, so that an export from elsewhere, or later, finds the same model.
        where = {"revision": source.folder.name} if source.is_on_hub else {"path": str(source.folder)}
        return ExportPlan(
            files=describe_export(source, data.label_space, data.tokenizer_changes, runtime.export_dtype),
            dtype=runtime.export_dtype,
            base=self.settings.model.model_copy(update=where if self.settings.model.path else {}),
            base_fingerprint=self.fingerprint,
            seed=self.settings.seed,
            head_size=self.head_size,
            peft=self.settings.peft,
            copies_from_base=self.model.base.keys() != self.trained.keys() or bool(self.weights.carried),
        )

    def report(self) -> None:
        if self.source.is_random:
            console.info(
                "The model starts from random weights"
                + ("." if self.settings.model.path else ", and is tiny: model.path picks a real one.")
            )
        for note in self.data.notes:
            console.info(note)
        for warning in self.data.warnings:
            console.warn(warning)
        if self.head_size and not _has_head_class(self.architecture.model_type):
            console.warn(
                f"transformers has no classification class for {self.architecture.model_type}, so the export "
                "loads in `nemo-lite predict`, but not in AutoModelForSequenceClassification."
            )
        if frozen := self._frozen_end_tokens():
            console.warn(
                f"The answers end in token {frozen}, which this model does not stop at yet, and LoRA leaves "
                "its embedding frozen: the model may never learn to stop. "
                "Set peft.modules_to_save=[embed_tokens,lm_head]."
            )

    def _frozen_end_tokens(self) -> list[int]:
        model = self.model.architecture
        if self.head_size or (model.embedding if model.tied else model.lm_head) in self.trained:
            return []
        return sorted(set(self.data.tokenizer_changes.stop_token_ids) - self.source.stop_token_ids)


def _has_head_class(model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

"""A config, checked against its model and its data: all that a rank needs, and no Megatron yet."""

import datetime
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.micro_batch import SUMS
from nemo_lite.batching.order import RowOrder
from nemo_lite.config.schema import Settings
from nemo_lite.data.prepare import PreparedData, prepare_data
from nemo_lite.data.store import Examples
from nemo_lite.families.architecture import EMBEDDING, LM_HEAD, Architecture
from nemo_lite.families.trained import Shapes, adapted_projections, saved_tensors, trained_shapes
from nemo_lite.hf.export import ExportPlan
from nemo_lite.hf.export_files import describe_export
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights, fingerprint
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console
from nemo_lite.tasks import Task, build_task

_DATA_KEYS_IN_THE_MATHS = {"global_batch_size", "shuffle", "max_length", "overlong", "train_on"}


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
    ) -> "PreparedRun":
        """The cheap checks come first, and a hub model's weights are not fetched yet."""
        source = source or ModelSource.open(settings.model)
        architecture = Architecture.read(source)
        if layout is not None:
            layout.check_model(architecture)
        if settings.peft.is_lora:
            adapted_projections(architecture, settings.peft)
        data = prepare_data(settings, source, date)
        splits = [split for split in (data.train, data.val, data.test) if split is not None]
        task = build_task(settings, data.label_space)
        longest = max(_longest_sequence(split, task) for split in splits)
        architecture.check_length(min(longest, data.max_length))
        return cls(settings, source, architecture, data, task, date)

    @property
    def head_size(self) -> int | None:
        return None if self.data.label_space is None else len(self.data.label_space.names)

    @property
    def output_width(self) -> int:
        """How many numbers the model gives for each sequence."""
        return self.head_size or SUMS + self.task.needs_prompt

    @property
    def has_pairs(self) -> bool:
        return self.data.train.lengths.shape[1] == 2

    @property
    def order(self) -> RowOrder:
        data = self.settings.data
        seed = self.settings.seed if data.shuffle else None
        return RowOrder(
            len(self.data.train), data.global_batch_size, seed, self.settings.task.spec.rows == "judged"
        )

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
    def trained(self) -> Shapes:
        return trained_shapes(self.architecture, self.head_size, self.settings.peft)

    @cached_property
    def weights(self) -> InitialWeights:
        shapes, keep_head = (
            self.architecture.shapes(self.head_size) | self.trained,
            not self.settings.model.reset_head,
        )
        return InitialWeights.find(self.source, self.architecture, shapes, keep_head, self.settings.seed)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.source, self.architecture, self.settings.seed, self.settings.cache_path)

    def resume_invariants(self, runtime: Runtime) -> dict[str, Any]:
        """By config key, what a resumed run may not change."""
        settings, space = self.settings, self.data.label_space
        values = settings.model_dump(
            mode="json",
            include={
                "task": True,
                "loss": True,
                "optim": True,
                "peft": True,
                "data": _DATA_KEYS_IN_THE_MATHS,
            },
        )
        maths = {
            f"{group}.{key}": value for group, section in values.items() for key, value in section.items()
        }
        return maths | {
            "seed": settings.seed,
            "precision": runtime.precision,
            "precision.scaling": runtime.scaling,
            "model.path": self.fingerprint,
            "data.train": self.data.train.fingerprint,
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
        if frozen := self._frozen_end_tokens():
            console.warn(
                f"The answers end in token {frozen}, which this model does not stop at yet, and LoRA leaves "
                "its embedding frozen: the model may never learn to stop. "
                "Set peft.modules_to_save=[embed_tokens,lm_head]."
            )

    def _frozen_end_tokens(self) -> list[int]:
        peft, model = self.settings.peft, self.architecture
        if (
            not peft.is_lora
            or self.head_size
            or (EMBEDDING if model.tied else LM_HEAD) in saved_tensors(model, peft)
        ):
            return []
        return sorted(set(self.data.tokenizer_changes.stop_token_ids) - self.source.stop_token_ids)


def _longest_sequence(examples: Examples, task: Task) -> int:
    if not task.needs_kl:
        return int(examples.lengths.max())
    prompts = examples.prompt_lengths  # any of them may be joined to any answer
    return int(prompts.max() + (examples.lengths[:, 0] - prompts).max())

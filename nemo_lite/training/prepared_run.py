"""A config, checked against its model and its data: all that a rank needs, and no Megatron yet."""

import datetime
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.order import RowOrder, largest_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.checkpoint.invariants import ORIGINS
from nemo_lite.config.schema import ModelSettings, Settings
from nemo_lite.data.prepare import PreparedData, prepare_data
from nemo_lite.families.architecture import Architecture
from nemo_lite.families.splitting import check_blocks, check_fp8_widths
from nemo_lite.families.table import Shapes
from nemo_lite.families.trained import TrainedModel, head_bias, token_tables
from nemo_lite.hf import nf4
from nemo_lite.hf.adapter_weights import AdapterWeights
from nemo_lite.hf.any_model.architecture import AnyArchitecture
from nemo_lite.hf.any_model.choice import choose_layers, describe_model
from nemo_lite.hf.export import ExportPlan
from nemo_lite.hf.export_files import describe_export
from nemo_lite.hf.fingerprint import fingerprint
from nemo_lite.hf.reference import reference_file
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.memory.activations import NotEstimated
from nemo_lite.memory.budget import chooses_budget, with_planned_budget
from nemo_lite.memory.peak import Peak, peak_of
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks import Task, build_task
from nemo_lite.training.starting_point import (
    base_of_export,
    inherits_values,
    open_reference,
    pinned,
    report_start,
    with_adapters_settings,
)
from nemo_lite.training.untrained_tokens import rows_to_learn

_DATA_INVARIANTS = {"global_batch_size", "shuffle", "max_length", "overlong", "train_on", "weights"}


@dataclass(frozen=True)
class PreparedRun:
    settings: Settings
    source: ModelSource
    architecture: Architecture
    data: PreparedData
    task: Task
    date: datetime.date  # the day that chat templates see
    reference_source: ModelSource | None = None  # `evaluate` opens the reference itself.
    resumed: ExportPlan | None = None  # That of the checkpoint which the run resumes from.

    @classmethod
    def prepare(
        cls,
        settings: Settings,
        date: datetime.date,
        layout: Layout | None = None,
        source: ModelSource | None = None,
        read_data: Callable[[Settings, ModelSource, datetime.date], PreparedData] = prepare_data,
        resumed: ExportPlan | None = None,
    ) -> "PreparedRun":
        """The cheap checks come first, and a hub model's weights are not fetched yet."""
        if settings.model.quantize and not settings.peft.is_lora:
            raise NemoLiteError("model.quantize holds frozen weights, so it needs peft=lora.")
        source = source or ModelSource.open(settings.model)
        settings, architecture = choose_layers(settings, source)
        if source.adapter is not None and settings.peft.is_lora:
            settings = with_adapters_settings(
                source.adapter, _as_stored(architecture, source), settings, resumed
            )
        check_layout(architecture, settings, layout or Layout())
        if settings.peft.is_lora:  # This refuses a wrong peft.targets.
            _ = TrainedModel(_as_stored(architecture, source), None, settings.peft).adapted
        if settings.model.router_aux_loss_coef and not architecture.has_balance_loss:
            raise NemoLiteError(
                "model.router_aux_loss_coef has no effect: transformers has no balance loss for "
                f"{architecture.model_type}."
            )
        data = read_data(settings, source, date)
        task = build_task(settings, data.label_space)
        if settings.model.reference is not None and not task.needs_reference:
            raise NemoLiteError("model.reference has no effect on this loss, which needs no reference model.")
        return cls(settings, source, architecture, data, task, date, resumed=resumed)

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
        if self.resumed is None:
            model = self._with_token_rows(model)
        else:  # The checkpoint holds the rows that were chosen when the run began.
            model = model.with_rows(self.resumed.token_rows(model.architecture))
        if not model.updated:
            raise NemoLiteError("model.freeze leaves nothing to train.")
        return model

    @cached_property
    def _model_without_rows(self) -> TrainedModel:
        architecture, freeze = _as_stored(self.architecture, self.source), tuple(self.settings.model.freeze)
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
        return model.with_rows(rows_to_learn(model, weights, source, self.data))

    @property
    def trained(self) -> Shapes:
        return self.model.trained

    @cached_property
    def weights(self) -> InitialWeights:
        settings, model = self.settings, self._model_without_rows
        keep_head, lora = not settings.model.reset_head, settings.peft if self._continues_adapter else None
        return InitialWeights.find(
            self.source, model.architecture, model.table, keep_head, settings.seed, lora, settings.cache_path
        )

    @property
    def _continues_adapter(self) -> bool:
        return self.source.adapter is not None and self.settings.peft.is_lora

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.source, self.architecture, self.settings.seed, self.settings.cache_path)

    @cached_property
    def _reference(self) -> tuple[InitialWeights, str] | None:
        """The weights and the fingerprint of `model.reference`. They are loaded into the policy's layers."""
        if self.settings.model.reference is None and self.reference_source is None:
            return None
        return open_reference(self.settings, self.source, self.model, self.reference_source)

    @property
    def reference_weights(self) -> InitialWeights | None:
        """None if the reference is the model as it starts."""
        return self._reference[0] if self._reference else None

    @property
    def reference_fingerprint(self) -> str:
        """It keys the cached log-probabilities. An adapter rounds otherwise beside its base than merged."""
        weights, model = self._reference or (self.weights, self.fingerprint)
        parts = model, "unmerged" if weights.lora else None, self.settings.model.quantize
        return "-".join(filter(None, parts))

    def largest_rows(self, packing: Packing, steps: int) -> list[int]:
        """Those of the largest micro-batch in the run's first `steps`."""
        return largest_micro_batch(self.data.train, self.order, steps, packing).tolist()

    def peak(self, runtime: Runtime, packing: Packing, rows: list[int]) -> Peak:
        if runtime.backend == "transformers":
            raise NotEstimated("transformers' layers")
        examples = [self.data.train[row] for row in rows]
        return peak_of(self.model, self.settings, runtime, packing, examples, self.task.terms)

    def packing(self, runtime: Runtime, layout: Layout, gpu_bytes: float | None) -> Packing:
        packing = Packing.resolve(self.settings, layout, runtime.device_type)
        if (
            gpu_bytes is None
            or not chooses_budget(self.settings, runtime)
            or runtime.backend == "transformers"
        ):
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
            "model.quantize": settings.model.quantize,
            "model.freeze": settings.model.freeze,
            "model.new_tokens": settings.model.new_tokens,
            "model.reference": self._reference[1] if self._reference else None,
            "precision": runtime.precision,
            "precision.scaling": runtime.scaling,
            "model.path": self.fingerprint,
            "data.train": self.data.train.fingerprint,
            ORIGINS: self.data.origins,
            "the sizes of the sources": self.order.mixture and self.order.mixture.sizes,
            "the labels": space and list(space.names),
            "checkpoint.monitor": settings.checkpoint.monitor,
            "checkpoint.mode": settings.checkpoint.mode,
            "data.val": self.data.val.fingerprint if settings.checkpoint.monitor and self.data.val else None,
        }

    def export_plan(self, runtime: Runtime) -> ExportPlan:
        source, data = self.source, self.data
        base, base_fingerprint = self._base
        files = describe_export(source, data.label_space, data.tokenizer_changes, runtime.export_dtype)
        if self.task.needs_reference:
            reference = self._reference[1] if self._reference else self.fingerprint
            files |= reference_file(self.settings, source, reference)
        return ExportPlan(
            files=files,
            dtype=runtime.export_dtype,
            base=base,
            base_fingerprint=base_fingerprint,
            seed=self.settings.seed,
            head_size=self.head_size,
            peft=self.settings.peft,
            copies_from_base=self.model.base.keys() != self.trained.keys() or bool(self.weights.carried),
            trained_rows=self.model.row_keys,
            continues_adapter=self._continues_adapter,
            earlier_adapter=self._earlier_adapter,
            defaults_follow_adapter=self.resumed is not None and self.resumed.defaults_follow_adapter,
        )

    @cached_property
    def _earlier_adapter(self) -> tuple[ModelSettings, str] | None:
        weights = self.weights.adapter if self._continues_adapter else None
        if weights is None or not inherits_values(self.source, self.model, weights):
            return None
        return pinned(self.settings.model, weights.adapter), self.fingerprint

    @cached_property
    def _base(self) -> tuple[ModelSettings, str]:
        """The model that an export adds the trained tensors to, and its fingerprint."""
        settings, source = base_of_export(self.settings, self.source), self.source
        if not self.settings.peft.is_lora or not (source.adapter or source.new_token_ids):
            return settings, self.fingerprint
        stock = ModelSource.open(settings)
        return settings, fingerprint(
            stock, describe_model(stock), self.settings.seed, self.settings.cache_path
        )

    def report(self) -> None:
        report_start(self.settings, self.source, self.model)
        if isinstance(self.architecture, AnyArchitecture):
            console.info(
                f"{self.architecture.reason} So it runs on transformers' layers, which are slower than "
                "ours and have no TP, CP, PP, GTP, EP or FP8."
            )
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


def check_layout(architecture: Architecture, settings: Settings, layout: Layout) -> None:
    architecture.check_layout(layout)
    if settings.model.quantize:
        check_blocks(architecture.layer_tensors, layout, nf4.BLOCK)
    if settings.precision.name == "fp8":
        check_fp8_widths(architecture.layer_tensors, layout)


def _as_stored(architecture: Architecture, source: ModelSource) -> Architecture:
    """Some families' tensors have several spellings, and only the files tell which one they use."""
    return architecture.as_stored(source.tensor_names) if architecture.has_other_spellings else architecture


def _has_head_class(model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return model_type in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

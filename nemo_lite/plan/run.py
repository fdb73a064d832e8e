"""A run on paper: its recipe, its layout and its largest micro-batch."""

import datetime
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.packing import Packing
from nemo_lite.config.schema import Settings
from nemo_lite.hf.source import ModelSource
from nemo_lite.memory.peak import NF4_BYTES, Peak
from nemo_lite.parallel.grid import RankGrid
from nemo_lite.parallel.layout import Layout
from nemo_lite.plan.machine import Machine
from nemo_lite.training.prepared_run import PreparedRun, check_layout


class _WithoutWeights(ModelSource):
    @property
    def tensors(self) -> Any:
        return {}

    @property
    def head_size(self) -> int | None:
        """As the config gives it. A run reads the stored tensor, which may mean a download."""
        kinds = self.config.get("architectures") or []
        if self.is_random or not any("SequenceClassification" in kind for kind in kinds):
            return None
        # transformers leaves its default of two labels out of a saved config.
        return len(self.config.get("id2label") or ()) or self.config.get("num_labels", 2)


@dataclass(frozen=True)
class PlannedRun:
    prepared: PreparedRun
    runtime: Runtime
    grid: RankGrid
    packing: Packing
    gpu_bytes: float | None

    @classmethod
    def prepare(cls, settings: Settings, machine: Machine) -> "PlannedRun":
        grid, layout = _lay_out(settings, machine.devices)
        prepared = PreparedRun.prepare(
            settings, datetime.date.today(), layout, _WithoutWeights.open(settings.model)
        )
        runtime = machine.runtime
        if prepared.settings.model.backend == "transformers":  # `auto` may have become that.
            runtime = replace(runtime, backend="transformers")
        packing = prepared.packing(runtime, layout, machine.memory)
        return cls(prepared, runtime, grid, packing, machine.memory)

    def with_settings(self, settings: Settings, devices: int, plans_budget: bool = True) -> "PlannedRun":
        """For settings that give the same model and tokens."""
        grid, layout = _lay_out(settings, devices)
        check_layout(self.prepared.architecture, settings, layout)
        prepared = replace(self.prepared, settings=settings)
        if settings.peft == self.prepared.settings.peft:  # A table of experts is slow to build again.
            vars(prepared)["model"] = self.prepared.model
        packing = prepared.packing(self.runtime, layout, self.gpu_bytes if plans_budget else None)
        return PlannedRun(prepared, self.runtime, grid, packing, self.gpu_bytes)

    @property
    def layout(self) -> Layout:
        return self.packing.layout

    @property
    def steps(self) -> int:
        return self.prepared.order.total_steps(self.prepared.settings.trainer)

    @cached_property
    def row_tokens(self) -> np.ndarray:
        train = self.prepared.data.train
        return self.packing.row_tokens(train.lengths, train.prompt_lengths)

    @cached_property
    def largest_rows(self) -> list[int]:
        return self.prepared.largest_rows(self.packing, self.steps)

    @property
    def resting_bytes(self) -> float:
        """With data parallelism alone: the weights, fp32 gradients, and a share of Adam's state."""
        model, size = self.prepared.model, self.runtime.dtype.itemsize
        packed = NF4_BYTES if self.prepared.settings.model.quantize else size
        weights = sum(row.size * (packed if row.is_projection else size) for row in model.table.values())
        state = 8 if size == 4 else 12  # In fp32 the weights are their own masters.
        return weights + model.updated_values() * (4 + state / self.layout.world_size)

    def peak(self, rows: list[int]) -> Peak:
        return self.prepared.peak(self.runtime, self.packing, rows)


def _lay_out(settings: Settings, devices: int) -> tuple[RankGrid, Layout]:
    parallel = settings.parallel
    layout = Layout.resolve(parallel, devices * settings.trainer.num_nodes)
    return RankGrid.build(layout, parallel.order, parallel.groups), layout

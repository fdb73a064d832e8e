"""A run on paper: its recipe, its layout and its largest micro-batch."""

import datetime
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.micro_batch import build_micro_batch
from nemo_lite.batching.order import largest_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.config.schema import Settings
from nemo_lite.hf.source import ModelSource
from nemo_lite.parallel.grid import RankGrid
from nemo_lite.parallel.layout import Layout
from nemo_lite.plan.activations import MicroBatchSizes
from nemo_lite.plan.machine import Machine
from nemo_lite.plan.memory import Peak, worst_stage
from nemo_lite.training.prepared_run import PreparedRun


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

    @classmethod
    def prepare(cls, settings: Settings, machine: Machine) -> "PlannedRun":
        grid, packing = _lay_out(settings, machine.devices, machine.runtime)
        source = _WithoutWeights.open(settings.model)
        prepared = PreparedRun.prepare(settings, datetime.date.today(), packing.layout, source)
        return cls(prepared, machine.runtime, grid, packing)

    def with_settings(self, settings: Settings, devices: int) -> "PlannedRun":
        """For settings that give the same model and tokens."""
        grid, packing = _lay_out(settings, devices, self.runtime)
        self.prepared.architecture.check_layout(packing.layout)
        return PlannedRun(replace(self.prepared, settings=settings), self.runtime, grid, packing)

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
        return largest_micro_batch(
            self.prepared.data.train, self.prepared.order, self.steps, self.packing
        ).tolist()

    def peak_on(self, cp_rank: int, rows: list[int]) -> Peak:
        """With these rows as one micro-batch."""
        examples = [self.prepared.data.train[row] for row in rows]
        batch = build_micro_batch(
            examples, list(range(len(rows))), self.packing, cp_rank, self.prepared.task.needs_prompt
        )
        sizes = MicroBatchSizes.of(batch, self.prepared.task.has_head)
        return worst_stage(self.prepared.model, self.prepared.settings, self.runtime, self.layout, sizes)

    def peak(self, rows: list[int]) -> Peak:
        """CP ranks hold as many tokens, but not as many targets."""
        return max((self.peak_on(rank, rows) for rank in range(self.layout.cp)), key=lambda peak: peak.total)


def _lay_out(settings: Settings, devices: int, runtime: Runtime) -> tuple[RankGrid, Packing]:
    parallel = settings.parallel
    layout = Layout.resolve(parallel, devices * settings.trainer.num_nodes)
    grid = RankGrid.build(layout, parallel.order, parallel.groups)
    return grid, Packing.resolve(settings, layout, runtime.device_type)

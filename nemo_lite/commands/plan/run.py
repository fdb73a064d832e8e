"""A run on paper: its recipe, its layout and its largest micro-batch."""

import datetime
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.order import RowOrder
from nemo_lite.batching.packing import Packing
from nemo_lite.commands.plan.machine import Machine
from nemo_lite.config.schema import Settings
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.store import Examples
from nemo_lite.hf.source import ModelSource
from nemo_lite.memory.peak import NF4_BYTES, Peak
from nemo_lite.parallel.grid import RankGrid
from nemo_lite.parallel.layout import Layout
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.starting_point import check_layout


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


class _LongestRows(Examples):
    """A step's worth of rows like `examples`, each as long as `data.max_length` allows."""

    def __init__(self, examples: Examples, count: int, length: int) -> None:
        sequence = TokenSequence(np.zeros(length, np.int32), np.arange(length) > 0)
        self._row = Example((sequence,) * examples.lengths.shape[1], 1, examples[0].label)
        self.lengths = np.full((count, examples.lengths.shape[1]), length)
        self.prompt_lengths = np.ones(count, np.int64)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        return self._row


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

    def with_settings(self, settings: Settings, devices: int, gpu_bytes: float | None) -> "PlannedRun":
        """For settings that give the same model and tokens. Without `gpu_bytes` no budget is planned."""
        grid, layout = _lay_out(settings, devices)
        check_layout(self.prepared.architecture, settings, layout)
        prepared = replace(self.prepared, settings=settings)
        if settings.peft == self.prepared.settings.peft:  # A table of experts is slow to build again.
            vars(prepared)["model"] = self.prepared.model
        packing = prepared.packing(self.runtime, layout, gpu_bytes)
        return PlannedRun(prepared, self.runtime, grid, packing, gpu_bytes)

    @cached_property
    def at_max_length(self) -> "PlannedRun | None":
        """The same run on the longest rows that it accepts, if the user has set a limit that no row reaches.

        A plan is often made on a sample of the rows, or on none of them.
        """
        prepared, data = self.prepared, self.prepared.settings.data
        if data.max_length is None or prepared.data.train.lengths.max() >= data.max_length:
            return None
        rows = _LongestRows(prepared.data.train, data.global_batch_size, data.max_length)
        longest = replace(prepared, data=replace(prepared.data, train=rows))
        vars(longest).update(model=prepared.model, order=RowOrder(len(rows), len(rows)))
        return replace(
            self, prepared=longest, packing=longest.packing(self.runtime, self.layout, self.gpu_bytes)
        )

    @cached_property
    def fullest(self) -> "PlannedRun":
        """This run or `at_max_length`, whichever needs more memory."""
        return max(filter(None, (self, self.at_max_length)), key=lambda run: run.peak.total)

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
        is_stand_in = isinstance(self.prepared.data.train, _LongestRows)
        return self.prepared.largest_rows(self.packing, 1 if is_stand_in else self.steps)

    @property
    def resting_bytes(self) -> float:
        """The least that the weights, their fp32 gradients and Adam's state take on a rank."""
        model, size, layout = self.prepared.model, self.runtime.dtype.itemsize, self.layout
        quantized = NF4_BYTES if self.prepared.settings.model.quantize else size
        parameters = [(model.table[name], each) for name, each in model.parameter_sizes.items()]
        weights = sum(each.whole * (quantized if row.is_projection else size) for row, each in parameters)
        state = 8 if size == 4 else 12  # In fp32 the weights are their own masters.
        shards = layout.pp * max(layout.tp * layout.gtp, layout.expert_ranks)
        trained = sum(each.trained for _, each in parameters)
        return (weights + 4 * trained) / shards + state * trained / layout.world_size

    @cached_property
    def peak(self) -> Peak:
        return self.peak_on(self.largest_rows)

    def peak_on(self, rows: list[int]) -> Peak:
        return self.prepared.peak(self.runtime, self.packing, rows)


def _lay_out(settings: Settings, devices: int) -> tuple[RankGrid, Layout]:
    parallel = settings.parallel
    layout = Layout.resolve(parallel, devices * settings.trainer.num_nodes)
    return RankGrid.build(layout, parallel.order, parallel.groups), layout

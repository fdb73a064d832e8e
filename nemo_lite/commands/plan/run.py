"""A run on paper: its recipe, its layout and its largest micro-batch."""

import datetime
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from nemo_lite.backends.runtime import Runtime
from nemo_lite.batching.order import RowOrder
from nemo_lite.batching.packing import Packing
from nemo_lite.commands.plan.machine import Machine
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import Settings
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.data.store import Examples
from nemo_lite.hf import nf4
from nemo_lite.hf.source import ModelSource
from nemo_lite.memory.peak import Peak
from nemo_lite.parallel.grid import RankGrid
from nemo_lite.parallel.layout import Layout
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.starting_point import check_layout

Overrides = dict[str, Any]  # By dotted key. A whole section is given under its own name.


def with_overrides(settings: Settings, overrides: Overrides) -> Settings:
    for key, value in overrides.items():
        group, _, name = key.partition(".")
        section = getattr(settings, group).model_copy(update={name: value}) if name else value
        settings = settings.model_copy(update={group: section})
    return settings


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


class _OneStep(Examples):
    """It stands in for all of a run's rows. Row i is `rows[places[i]]`."""

    def __init__(self, rows: list[Example], places: np.ndarray) -> None:
        self._rows, self._places = rows, places
        self.lengths = np.array([list(map(len, row.sequences)) for row in rows])[places]
        targets = [[each.is_target.sum() for each in row.sequences] for row in rows]
        self.target_counts = np.array(targets)[places]
        self.prompt_lengths = np.array([row.prompt_length for row in rows])[places]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        return self._rows[self._places[index]]


@dataclass(frozen=True)
class PlannedRun:
    prepared: PreparedRun
    runtime: Runtime
    grid: RankGrid
    packing: Packing
    gpu_bytes: float | None

    @classmethod
    def prepare(cls, settings: Settings, machine: Machine, may_resume: bool = False) -> "PlannedRun":
        grid, layout = _lay_out(settings, machine.devices)
        prepared = PreparedRun.prepare(
            settings,
            datetime.date.today(),
            layout,
            _WithoutWeights.open(settings.model),
            may_resume=may_resume,
        )
        runtime = machine.runtime
        if prepared.settings.model.backend == "transformers":  # `auto` may have become that.
            runtime = replace(runtime, backend="transformers")
        packing = prepared.packing(runtime, layout, machine.memory)
        return cls(prepared, runtime, grid, packing, machine.memory)

    def with_settings(self, overrides: Overrides) -> "PlannedRun":
        """For overrides that give the same model and tokens. The layout and the packing stay as they are."""
        prepared = replace(self.prepared, settings=with_overrides(self.prepared.settings, overrides))
        vars(prepared)["order"] = self.prepared.order
        vars(prepared)["reward_models"] = self.prepared.reward_models
        if "peft" not in overrides:  # A table of experts is slow to build again.
            vars(prepared)["model"] = self.prepared.model
        return replace(self, prepared=prepared)

    def changed(self, overrides: Overrides, gpu_bytes: float | None) -> "PlannedRun":
        """That, laid out and packed anew. Without `gpu_bytes` no budget is planned."""
        prepared = self.with_settings(overrides).prepared
        here = self.layout.world_size // self.prepared.settings.trainer.num_nodes
        grid, layout = _lay_out(prepared.settings, overrides.get("trainer.devices", here))
        check_layout(prepared.architecture, prepared.settings, layout)
        packing = prepared.packing(self.runtime, layout, gpu_bytes)
        return PlannedRun(prepared, self.runtime, grid, packing, gpu_bytes)

    def check_keys(self) -> None:
        """Refuse what `changed` has made of the settings, if a command line with them would be refused."""
        dump = partial(self.prepared.settings.model_dump, mode="json")
        parse(OmegaConf.create(dump(exclude_unset=True) | dump(include={"data"})))

    def on_one_step(self) -> "PlannedRun":
        """The same run on only the step with the longest row, which is far quicker to plan."""
        batches = self.prepared.order.covering_batches(self.steps)
        rows = max(batches, key=lambda rows: self.row_tokens[rows].max()).tolist()
        return self._on(_OneStep([self.prepared.data.train[row] for row in rows], np.arange(len(rows))))

    def _on(self, rows: _OneStep) -> "PlannedRun":
        prepared = replace(self.prepared, data=replace(self.prepared.data, train=rows))
        vars(prepared).update(model=self.prepared.model, order=RowOrder(len(rows), len(rows)))
        vars(prepared)["reward_models"] = self.prepared.reward_models
        return replace(
            self, prepared=prepared, packing=prepared.packing(self.runtime, self.layout, self.gpu_bytes)
        )

    @cached_property
    def at_max_length(self) -> "PlannedRun | None":
        """The same run on the longest rows that it accepts, if the user has set a limit that no row reaches.

        A plan is often made on a sample of the rows, or on none of them.
        """
        prepared, data = self.prepared, self.prepared.settings.data
        train, length = prepared.data.train, data.max_length
        if length is None or isinstance(train, _OneStep) or train.lengths.max() >= length:
            return None
        sequence = TokenSequence(np.zeros(length, np.int32), np.arange(length) > 0)
        row = Example((sequence,) * train.lengths.shape[1], 1, train[0].label)
        return self._on(_OneStep([row], np.zeros(data.global_batch_size, int)))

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
    def longest_row(self) -> int:
        return (
            self.prepared.longest_sequence
            if self.prepared.settings.task.generates
            else int(self.row_tokens.max())
        )

    @cached_property
    def largest_rows(self) -> list[int]:
        is_stand_in = isinstance(self.prepared.data.train, _OneStep)
        return self.prepared.largest_rows(self.packing, 1 if is_stand_in else self.steps)

    def resting_in(self, layout: Layout) -> float:
        """The least that the weights, their fp32 gradients and Adam's state take on a rank."""
        dense, experts, optimizer = self._resting
        shares = dense / (layout.tp * layout.gtp) + experts / layout.expert_ranks
        return shares / layout.pp + optimizer / layout.world_size

    @cached_property
    def _resting(self) -> tuple[float, float, float]:
        """In all: the weights and gradients of the dense layers, those of the experts, and Adam's state."""
        model, size = self.prepared.model, self.runtime.dtype.itemsize
        quantized = nf4.VALUE_BYTES if self.prepared.settings.model.quantize else size
        held = [0.0, 0.0]
        for name, each in model.parameter_sizes.items():
            row = model.table[name]
            held[row.expert is not None] += (
                each.whole * (quantized if row.is_projection else size) + 4 * each.trained
            )
        is_offloaded = self.runtime.offloads(self.prepared.settings.optim)
        return held[0], held[1], 0 if is_offloaded else self.optimizer_bytes

    @property
    def optimizer_bytes(self) -> int:
        """Of all ranks together."""
        trained = sum(each.trained for each in self.prepared.model.parameter_sizes.values())
        return trained * self.prepared.settings.optim.state_bytes(self.runtime.dtype.itemsize)

    @cached_property
    def peak(self) -> Peak:
        return self.peak_on(self.largest_rows)

    def peak_on(self, rows: list[int]) -> Peak:
        return self.prepared.peak(self.runtime, self.packing, rows)


def _lay_out(settings: Settings, devices: int) -> tuple[RankGrid, Layout]:
    parallel = settings.parallel
    layout = Layout.resolve(parallel, devices * settings.trainer.num_nodes)
    return RankGrid.build(layout, parallel.order, parallel.groups), layout

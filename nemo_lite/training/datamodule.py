"""The LightningDataModule. One of its batches is a whole optimizer step."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import lightning
import torch
from omegaconf import DictConfig

from nemo_lite.backends.runtime import Runtime, waits_for_the_host
from nemo_lite.batching.order import RowOrder
from nemo_lite.batching.packing import Packing
from nemo_lite.batching.step import Step, StepBuilder
from nemo_lite.config.parse import parse
from nemo_lite.data.example import Example
from nemo_lite.data.store import Examples
from nemo_lite.memory.budget import LEAST_TOKENS, chooses_budget, measured_budget, smaller
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.support import console
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.strategy import strategy_of


@dataclass
class StepLoader:
    examples: Examples
    order: RowOrder
    build: StepBuilder
    next_step: Callable[[], int] = lambda: 0
    _latest: tuple[int, Step] | None = None

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def __iter__(self) -> Iterator[Step]:
        first = self.next_step()
        return map(self.step, range(first, (first // len(self) + 1) * len(self)))

    def step(self, number: int) -> Step:
        """The latest is kept, so that it can be built ahead."""
        if self._latest is None or self._latest[0] != number:
            self._latest = (
                number,
                self.build([self.examples[row] for row in self.order.batch(number).tolist()]),
            )
        return self._latest[1]

    # Lightning warns of a loader without these, though the position follows from the restored step.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class DataModule(lightning.LightningDataModule):
    """The data of a config, split over the ranks of the trainer's `MegatronStrategy`."""

    def __init__(self, prepared: PreparedRun) -> None:
        super().__init__()
        self.prepared = prepared

    @classmethod
    def from_config(cls, config: DictConfig) -> "DataModule":
        prepared = PreparedRun.prepare(parse(config), datetime.date.today(), may_resume=True)
        prepared.report()
        return cls(prepared)

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        strategy, prepared = strategy_of(self.trainer), self.prepared
        groups = strategy.groups
        runtime = Runtime.resolve(
            prepared.settings, strategy.root_device.type, [strategy.root_device.index or 0]
        )
        self._gpu_bytes = _least_gpu_memory(strategy)
        packing = prepared.packing(runtime, groups.layout, self._gpu_bytes)
        for engine in getattr(self.trainer.lightning_module, "engines", ()):
            packing = engine.network.fitted(packing)
        self._may_shrink = chooses_budget(prepared.settings, runtime) and groups.layout.world_size == 1
        # A padded row's attention may grow with its length squared, which a trial need not show.
        self._may_grow = chooses_budget(prepared.settings, runtime) and runtime.backend == "transformers"
        self._may_grow &= packing.packed
        if stage == "fit":
            _report_budget(prepared, runtime, packing)
            _report_unshared_prompts(prepared, packing)
        self._build = StepBuilder(
            packing,
            groups.data_rank,
            groups.collection.cp.rank(),
            partial(prepared.task.extra_rows, max_length=prepared.data.max_length),
            prepared.task.terms,
        )

    def step_of(self, examples: Sequence[Example]) -> Step:
        return self._build(examples)

    def grow_micro_batches(self, trial: Step) -> bool:
        """transformers' layers have no estimate of their memory, so the latest trial tells what fits."""
        packing, may_grow, self._may_grow = self._build.packing, self._may_grow, False
        if not may_grow or self._gpu_bytes is None or self.trainer is None:
            return False
        memory = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        budget = measured_budget(len(trial.micro_batches[0].tokens), *memory, self._gpu_bytes)
        budget = min(gather_objects(budget, strategy_of(self.trainer).groups.control))
        if budget > packing.token_budget:
            self._build.packing = replace(packing, token_budget=budget)
            console.info(f"The GPU has room to spare, so micro-batches grow to {budget:,} tokens.")
        return budget > packing.token_budget

    def shrink_micro_batches(self) -> bool:
        """Only a lone rank can try again with a smaller budget, as other ranks would wait in a collective."""
        packing, self._may_grow = self._build.packing, False
        if not self._may_shrink or packing.token_budget <= LEAST_TOKENS:
            return False
        self._build.packing = replace(packing, token_budget=smaller(packing.token_budget))
        console.warn(
            f"The GPU ran out of memory, so micro-batches shrink to {self._build.packing.token_budget:,} "
            "tokens."
        )
        return True

    def train_dataloader(self) -> StepLoader:
        trainer = self.trainer
        assert trainer is not None
        return StepLoader(
            self.prepared.data.train, self.prepared.order, self._build, lambda: trainer.global_step
        )

    def val_dataloader(self) -> Any:
        return self._in_file_order(self.prepared.data.val)

    def test_dataloader(self) -> Any:
        return self._in_file_order(self.prepared.data.test)

    predict_dataloader = test_dataloader

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        return batch  # Each micro-batch moves as it runs.

    def _in_file_order(self, examples: Examples | None) -> Any:
        if examples is None:
            return []
        order = RowOrder(len(examples), self.prepared.settings.data.global_batch_size)
        return StepLoader(examples, order, self._build)

    def steps_in_use(self, total_steps: int) -> tuple[Iterator[Step], int]:
        """Steps that between them hold every sequence that the run will score, and how many they are."""
        examples, val, test = self.prepared.data.train, self.val_dataloader(), self.test_dataloader()
        batches = self.prepared.order.covering_batches(total_steps)
        train = (self._build([examples[row] for row in rows.tolist()]) for rows in batches)
        return chain(train, val, test), len(batches) + len(val) + len(test)

    def largest_step(self, total_steps: int) -> Step:
        """The run's largest micro-batch, on every rank, and as often as a pipeline holds one at once."""
        prepared, packing = self.prepared, self._build.packing
        examples = prepared.trial_rows(packing, prepared.largest_rows(packing, total_steps))
        return self._build.repeated(examples, packing.layout.filling_micro_batches)


def _least_gpu_memory(strategy: Any) -> float | None:
    """All ranks must plan the same micro-batches, so the smallest share of a GPU decides."""
    if (device := strategy.root_device).type != "cuda":
        return None
    share = torch.cuda.get_device_properties(device).total_memory / strategy.parallel_devices.count(device)
    return min(gather_objects(share, strategy.groups.control))


def _report_unshared_prompts(prepared: PreparedRun, packing: Packing) -> None:
    data = prepared.settings.data
    if (
        prepared.has_pairs or prepared.settings.generate.samples > 1
    ) and data.share_prompt != packing.share_prompt:
        unpacked = "this model's rows cannot be packed" if data.padding_free else "data.padding_free is false"
        reason = "parallel.cp splits each sequence" if packing.packed else unpacked
        what = "A pair's prompt is computed twice" if prepared.has_pairs else "Each sample has its own prompt"
        console.info(f"{what}, because {reason}.")


def _report_budget(prepared: PreparedRun, runtime: Runtime, packing: Packing) -> None:
    if chooses_budget(prepared.settings, runtime):
        console.info(f"A micro-batch holds up to {packing.token_budget:,} tokens (data.micro_batch_tokens).")
    if runtime.precision == "fp8" and not prepared.settings.task.generates:
        train, rows = prepared.data.train, prepared.largest_rows(packing, prepared.order.steps_per_epoch)
        tokens = packing.micro_batch_tokens(
            packing.row_tokens(train.lengths[rows], train.prompt_lengths[rows])
        )
        if waits_for_the_host(tokens, prepared.architecture, packing.layout):
            console.warn(
                f"With {tokens:,} tokens in a micro-batch, the GPU waits for FP8's extra work on the host, "
                "so precision=bf16 is probably faster. Larger micro-batches, or a larger model, would make "
                "FP8 pay."
            )

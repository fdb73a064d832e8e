"""Run a recipe's first step, and compare every rank's gradients with the expected ones."""

import datetime
import math
import uuid
import zlib
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from nemo_lite.commands.verify.answers import first_examples
from nemo_lite.commands.verify.errors import Errors, gradient_errors, norm_of, squares, tolerances
from nemo_lite.commands.verify.expected import expected_step
from nemo_lite.commands.verify.rounding import SameChoices
from nemo_lite.commands.verify.routing import Flips, Replay
from nemo_lite.config.schema import Settings
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.launch.hardware import Hardware
from nemo_lite.rollouts.experience import Experience
from nemo_lite.rollouts.sample_reward import digits
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.scoring import Functions


@dataclass(frozen=True)
class Report:
    loss: float
    expected_loss: float
    errors: Errors
    tolerances: Errors
    flips: Flips

    @property
    def worst(self) -> list[tuple[str, float]]:
        """Each gradient's error, the one that takes up most of its tolerance first."""

        def share_of_tolerance(item: tuple[str, float]) -> float:
            return math.inf if math.isnan(item[1]) else item[1] / self.tolerances.gradients[item[0]]

        return sorted(self.errors.gradients.items(), key=share_of_tolerance, reverse=True)

    @property
    def passed(self) -> bool:
        (name, error), found, allowed = self.worst[0], self.errors, self.tolerances
        is_close = (
            found.loss <= allowed.loss and found.norm <= allowed.norm and error <= allowed.gradients[name]
        )
        return is_close and self.flips.passed


@dataclass(frozen=True)
class MovedWeights(InitialWeights):
    """As if trained a little. At the start, log-ratios and LoRA's B are zero, and would hide faults."""

    trained: Container[str] = ()

    def sliceable(self, name: str, device: torch.device | str = "cpu") -> Any:
        stored = super().sliceable(name)
        if name not in self.trained:
            return stored
        values = stored[()].float()
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
        return values + noise * 0.02 * (values.square().mean().sqrt() if values.any() else 0.5)


@dataclass(frozen=True)
class Check:
    prepared: PreparedRun
    hardware: Hardware
    weights: MovedWeights
    expected_loss: float
    expected_gradients: Path
    expected_choices: list[torch.Tensor]
    tolerances: Errors

    @classmethod
    def prepare(cls, settings: Settings, hardware: Hardware, scratch: Path) -> "Check":
        if hardware.launched is not None:
            raise NemoLiteError("verify starts its own ranks: run it without torchrun or srun.")
        # The advantages are made up, so a recipe whose rewards are passed in Python can be checked too.
        functions = Functions([digits] * (settings.task.name == "grpo"))
        prepared = PreparedRun.prepare(settings, datetime.date.today(), hardware.layout, functions=functions)
        # The reference pass is checked too, so it may not come from the cache.
        prepared = replace(
            prepared, settings=prepared.settings.model_copy(update={"cache_dir": str(scratch / "cache")})
        )
        weights = MovedWeights(**vars(prepared.weights), trained=frozenset(prepared.trained))
        step_in = partial(expected_step, prepared, weights, hardware.devices[0], hardware.runtime.dtype)
        precision, rounded = hardware.runtime.precision, None
        if precision == "fp32":
            expected = step_in("fp32")
        else:
            with SameChoices() as choices:  # Another expert would be a far larger error than rounding is.
                expected = step_in("fp32")
                choices.replay()
                rounded = step_in(precision)
        if not any(gradient.any() for gradient in expected.gradients.values()):
            raise NemoLiteError("The first step's rows give no gradient, so there is nothing to compare.")
        allowed = tolerances(expected, rounded, prepared.task.needs_reference)
        save_file(expected.gradients, path := scratch / f"{uuid.uuid4().hex}.safetensors")
        return cls(prepared, hardware, weights, expected.loss, path, expected.choices, allowed)

    def __call__(self, *callbacks: lightning.Callback) -> Report:
        from nemo_lite.training.datamodule import DataModule
        from nemo_lite.training.module import GPTModule
        from nemo_lite.training.strategy import strategy_of
        from nemo_lite.training.trainer import build_trainer

        compare = _Compare(self)
        trainer = build_trainer(
            self.prepared.settings,
            self.hardware,
            max_steps=1,
            limit_val_batches=0,
            callbacks=[*callbacks, compare],
        )
        trainer.fit(GPTModule(self.prepared), datamodule=DataModule(self.prepared))
        strategy_of(trainer).close()
        return compare.report


def _gradient(shard: Any) -> dict[str, Any]:
    return {"": shard.grad} if shard.moments else {}  # Frozen values have no moments.


class _Compare(lightning.Callback):
    report: Report

    def __init__(self, check: Check) -> None:
        self._check = check

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        from nemo_lite.model.pieces import load_weights

        load_weights(module.engine.pieces, self._check.weights)
        if module.prepared.settings.task.generates:
            module.online.pending[0] = Experience(first_examples(module.prepared), {}, [])
        self._replay = Replay(module.engine, self._check.expected_choices)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        from nemo_lite.training.state import boxes

        expected = load_file(self._check.expected_gradients)
        table = torch.zeros(len(expected), 2, dtype=torch.float64)
        sums = dict(zip(expected, table, strict=True))
        for box in boxes(module.engine, _gradient, each_once=False):
            sums[box.key] += squares(box.values, box.within(expected[box.key]))
        dist.all_reduce(table, group=module.engine.groups.control)
        self._norm = norm_of(expected)
        self._errors = gradient_errors(sums, self._norm)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        loss, norm, check = outputs["metrics"]["loss"], outputs["metrics"]["grad_norm"], self._check
        loss_error = abs(loss - check.expected_loss) / max(abs(check.expected_loss), 1)
        errors = Errors(loss_error, abs(norm - self._norm) / self._norm, self._errors)
        self.report = Report(loss, check.expected_loss, errors, check.tolerances, self._replay.flips())

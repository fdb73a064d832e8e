"""Run a recipe's first step, and compare every rank's gradients with the expected ones."""

import datetime
import math
import uuid
import zlib
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from nemo_lite.config.schema import Settings
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.launch.hardware import Hardware
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.verify.expected import expected_step
from nemo_lite.verify.routing import Flips, Replay

# fp32 leaves room for the order of sums only. bf16 keeps 8 bits a value, and FP8 3 or 4.
TOLERANCES = {"fp32": 1e-5, "bf16": 5e-2, "fp8": 3e-1}


@dataclass(frozen=True)
class Report:
    loss: float
    expected_loss: float
    norm_error: float
    gradient_errors: dict[str, float]
    tolerance: float
    flips: Flips

    @property
    def loss_error(self) -> float:
        return abs(self.loss - self.expected_loss) / max(abs(self.expected_loss), 1)

    @property
    def worst(self) -> list[tuple[str, float]]:
        return sorted(
            self.gradient_errors.items(), key=lambda item: -math.inf if math.isnan(item[1]) else -item[1]
        )

    @property
    def passed(self) -> bool:
        errors = self.loss_error, self.norm_error, self.worst[0][1]
        return self.flips.passed and all(error <= self.tolerance for error in errors)


@dataclass(frozen=True)
class MovedWeights(InitialWeights):
    """As if trained a little. At the start, log-ratios and LoRA's B are zero, and would hide faults."""

    trained: Container[str] = ()

    @contextmanager
    def open(self, name: str, device: torch.device | str = "cpu") -> Iterator[Any]:
        with super().open(name) as stored:
            if name not in self.trained:
                yield stored
                return
            values = stored[()].float()
            noise = torch.randn(
                values.shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode()))
            )
            yield values + noise * 0.02 * (values.square().mean().sqrt() if values.any() else 0.5)


@dataclass(frozen=True)
class Check:
    prepared: PreparedRun
    hardware: Hardware
    weights: MovedWeights
    expected_loss: float
    expected_gradients: Path
    expected_choices: list[torch.Tensor]

    @classmethod
    def prepare(cls, settings: Settings, hardware: Hardware, scratch: Path) -> "Check":
        if hardware.launched is not None:
            raise NemoLiteError("verify starts its own ranks: run it without torchrun or srun.")
        prepared = PreparedRun.prepare(settings, datetime.date.today(), hardware.layout)
        # The reference pass is checked too, so it may not come from the cache.
        prepared = replace(
            prepared, settings=prepared.settings.model_copy(update={"cache_dir": str(scratch / "cache")})
        )
        weights = MovedWeights(**vars(prepared.weights), trained=frozenset(prepared.trained))
        expected = expected_step(prepared, weights, hardware.devices[0], hardware.runtime.dtype)
        if not any(gradient.any() for gradient in expected.gradients.values()):
            raise NemoLiteError("The first step's rows give no gradient, so there is nothing to compare.")
        save_file(expected.gradients, path := scratch / f"{uuid.uuid4().hex}.safetensors")
        return cls(prepared, hardware, weights, expected.loss, path, expected.choices)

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
    return {"": shard.master.grad} if shard.moments else {}  # Frozen values have no moments.


class _Compare(lightning.Callback):
    report: Report

    def __init__(self, check: Check) -> None:
        self._check = check

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        from nemo_lite.model.pieces import load_weights

        load_weights(module.engine.pieces, self._check.weights)
        self._replay = Replay(module.engine, self._check.expected_choices)

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        from nemo_lite.training.state import boxes

        expected = load_file(self._check.expected_gradients)
        numbers = {name: number for number, name in enumerate(expected)}
        squares = torch.zeros(len(expected), 2, dtype=torch.float64)  # of the differences, of the expected
        for box in boxes(module.engine, _gradient, each_once=False):
            wanted = box.within(expected[box.key]).double()
            squares[numbers[box.key]] += (
                torch.stack([box.values.cpu() - wanted, wanted]).view(2, -1).square().sum(1)
            )
        dist.all_reduce(squares, group=module.engine.groups.control)
        self._norm = math.hypot(*(gradient.double().norm() for gradient in expected.values()))
        # A gradient that is nothing beside the whole has no digits to compare.
        sizes, nothing = squares[:, 1].sqrt(), 1e-6 * self._norm
        for name, number in numbers.items():
            # The softmax cancels a bias on the keys, which leaves only rounding, of the size of its weight's.
            if sizes[number] < nothing and (weight := name.removesuffix("bias") + "weight") in numbers:
                sizes[number] = sizes[numbers[weight]]
        errors = squares[:, 0].sqrt() / sizes.clamp(min=nothing)
        self._errors = dict(zip(expected, errors.tolist(), strict=True))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        metrics, check = outputs["metrics"], self._check
        norm_error = abs(metrics["grad_norm"] - self._norm) / self._norm
        tolerance = TOLERANCES[check.hardware.runtime.precision]
        self.report = Report(
            metrics["loss"], check.expected_loss, norm_error, self._errors, tolerance, self._replay.flips()
        )

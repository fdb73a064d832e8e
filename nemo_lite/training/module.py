"""The one LightningModule. Its step is one optimizer step, for every task."""

import datetime
import gc
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import batched
from operator import itemgetter
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback
from omegaconf import DictConfig
from torch import Tensor

from nemo_lite.batching.micro_batch import send
from nemo_lite.batching.step import Step
from nemo_lite.checkpoint.direction import check_mode
from nemo_lite.checkpoint.io import OUR_STATE
from nemo_lite.checkpoint.manifest import Manifest
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import GenerateSettings
from nemo_lite.engine.average import WeightAverage
from nemo_lite.engine.engine import Engine, OutOfMemory
from nemo_lite.engine.reference import Reference
from nemo_lite.engine.schedule import Schedule
from nemo_lite.engine.teacher import Teacher
from nemo_lite.generation.completions import complete
from nemo_lite.generation.live import live_generator
from nemo_lite.hf.export import write_export
from nemo_lite.hf.model_card import write_model_card
from nemo_lite.parallel.collectives import consume_on_first_rank
from nemo_lite.rollouts.experience import for_distillation, lines_of
from nemo_lite.support import console
from nemo_lite.support.errors import Diverged, NemoLiteError
from nemo_lite.tasks import Scored
from nemo_lite.tasks.distill import DistillTask
from nemo_lite.training import lightning_private, state
from nemo_lite.training.datamodule import DataModule
from nemo_lite.training.online import Online, reply_metrics
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.provenance import Provenance
from nemo_lite.training.scoring import Functions
from nemo_lite.training.strategy import strategy_of

_STEPS_TO_WARM_UP_FOR = 32


class GPTModule(lightning.LightningModule):
    """Megatron's GPT with a task. It needs a `MegatronStrategy` and a `DataModule` of the same config."""

    engine: Engine
    provenance: Provenance

    def __init__(self, prepared: PreparedRun) -> None:
        super().__init__()
        self.prepared, self.task = prepared, prepared.task
        self.reference: Reference | None = None
        self.teacher: Teacher | None = None
        self.rollouts: list[dict[str, Any]] = []  # What the model wrote for the latest step.
        self.replies: list[dict[str, Any]] = []  # What it wrote in the latest validation or test.
        self.average: WeightAverage | None = None  # A WeightAveraging callback sets this for its fit.
        self.evaluation_metrics: dict[str, float] = {}
        self.newly_logged: set[str] = set()  # The callback that writes metrics.jsonl empties this.
        self.divergence: str | None = None  # If the last update ruined the model, this says how it shows.
        self._last_update: Step | None = None  # It is kept until the new weights prove to be finite.
        self._evaluated: list[Scored] = []
        self._evaluated_rows: list[int] = []
        self._must_check_rows = prepared.may_resume

    @classmethod
    def from_config(
        cls,
        config: DictConfig,
        rewards: Sequence[Callable[..., Any]] = (),
        tools: Sequence[Callable[..., Any]] = (),
        environment: Any = None,
    ) -> "GPTModule":
        settings, functions = parse(config), Functions(rewards, tools, environment)
        return cls(PreparedRun.prepare(settings, datetime.date.today(), may_resume=True, functions=functions))

    # One training step, in the order in which it runs

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        number = self.global_step + 1
        super().optimizer_step(*args, **kwargs)  # Lightning calls `training_step`, and then the optimizer.
        # The device is still busy with the update, so the host computes the task's metrics meanwhile.
        self._step_metrics.update(self.task.metrics(self._step_scores))
        self._log(self._step_metrics, number)

    def training_step(self, step: Step, batch_idx: int) -> dict[str, Any]:
        started, optimizer = time.perf_counter(), self.engine.prepare_to_train()

        # In GRPO and on-policy distillation, the model first writes the answers that it will train on.
        tokens, experience = step.tokens, None
        if self.prepared.settings.task.generates:
            step, experience = self.online.step(self.global_step, self._total_steps(), self._data.step_of)
            tokens, self.rollouts = step.tokens if self.teacher else experience.written, experience.lines

        # Gather all that the loss needs besides the model's outputs, such as the reference's scores.
        inputs = self._loss_inputs(step)
        on_device, totals = self._on_device(inputs), inputs.totals

        def loss_of(outputs: Tensor, rows: Tensor) -> Tensor:
            """A micro-batch's share of the loss. It is divided by the totals of the whole step."""
            of_these_rows = on_device.map(lambda field: field[rows])
            return self.task.loss(replace(of_these_rows, outputs=outputs), totals)

        # Run every micro-batch forward and backward. The host builds the next step while the device works.
        loader: Any = self.trainer.train_dataloader
        build_next_step = partial(loader.step, self.global_step + 1)
        result = self.engine.forward_backward(
            self._taught(step), loss_of, self.task.token_gradient(totals), build_next_step
        )
        strategy_of(self.trainer).check_collectives()

        # Check and clip the gradient. The optimizer applies it as soon as this method returns.
        if not (math.isfinite(result.loss) and math.isfinite(result.grad_norm)):
            raise NemoLiteError(
                f"Step {self.global_step + 1} has a loss of {result.loss} and a gradient norm of "
                f"{result.grad_norm}, so the run stops before the update. Check the weights and optim.lr."
            )
        optimizer.clip(result.grad_norm)

        self.divergence, self._last_update = None, step
        self._step_scores = replace(inputs, outputs=result.outputs).map(Tensor.cpu)
        self._step_metrics = {
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": optimizer.param_groups[0]["lr"],
            "tokens_per_s": tokens / (time.perf_counter() - started),
            **result.metrics,
            **(self.online.metrics(step, experience, result.log_probs) if experience else {}),
        }
        return {"loss": torch.tensor(result.loss), "metrics": self._step_metrics}

    def backward(self, *_: Any, **__: Any) -> None:
        """Megatron's schedule has run it already, a micro-batch at a time."""

    def _loss_inputs(self, step: Step) -> Scored:
        return self.task.prepare(step, self.engine.score, self.reference)  # type: ignore[arg-type]

    def _taught(self, step: Step) -> Step:
        return step if self.teacher is None else self.teacher.annotated(step)

    def _on_device(self, scored: Scored) -> Scored:
        return scored.map(lambda field: send(field, self.engine.device) if field.is_cpu else field)

    def log(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Note each name, as Lightning keeps a value for the epoch and does not tell which step logged it."""
        super().log(name, *args, **kwargs)
        self.newly_logged.add(name)

    def _log(self, metrics: dict[str, float], step: int) -> None:
        # Lightning leaves tensors on the host. All ranks hold the same values; "step" is the loggers' x axis.
        values = {name: torch.tensor(float(value)) for name, value in (metrics | {"step": step}).items()}
        self.log_dict(values, batch_size=1, reduce_fx="max", sync_dist=not self.trainer.training)

    # Validation, testing and prediction

    def _score(self, step: Step) -> Scored:
        return replace(self._loss_inputs(step), outputs=self.engine.score(self._taught(step)))

    def predict_step(self, step: Step, batch_idx: int) -> Scored:
        return self._score(step).map(Tensor.cpu)

    def validation_step(self, step: Step, batch_idx: int) -> None:
        self._evaluated_rows += step.source_rows
        if self.prepared.settings.task.spec.rows != "prompt":
            self._evaluated.append(self._score(step))

    test_step = validation_step

    def evaluate(self, parts: list[Scored], prefix: str, source_rows: Sequence[int] = ()) -> dict[str, float]:
        """The metrics are taken over all rows at once, so they do not depend on how rows were batched."""
        whole = Scored.join([part.map(Tensor.cpu) for part in parts])
        strategy_of(self.trainer).check_collectives()
        metrics = {f"{prefix}_{name}": value for name, value in self._metrics_of(whole).items()}
        for source, rows in self._rows_by_source(prefix).items():
            # The rows are scored in their order, so a limit on the batches leaves out the last ones.
            sources = source_rows or getattr(self.prepared.data, prefix).source_rows[: len(whole.outputs)]
            if scored_rows := [index for index, row in enumerate(sources) if row in rows]:
                theirs = self._metrics_of(whole.map(itemgetter(scored_rows)))
                metrics |= {f"{prefix}_{name}/{source}": value for name, value in theirs.items()}
            elif not self.trainer.sanity_checking:
                limit = f", because of trainer.limit_{prefix}_batches" if len(rows) else ""
                console.warn(f"No {prefix}_ metric covers a row of {source}{limit}.")
        return metrics

    def _rows_by_source(self, prefix: str) -> dict[str, set[int]]:
        split = getattr(self.prepared.data, prefix)
        return {source: set(split.source_rows[each].tolist()) for source, each in split.by_source.items()}

    def _metrics_of(self, scored: Scored) -> dict[str, float]:
        return {
            "loss": self.task.loss(self._on_device(scored), scored.totals).item(),
            **self.task.metrics(scored),
        }

    def on_validation_epoch_end(self) -> None:
        try:
            self._end_evaluation("val")
        finally:  # The averaging callback's own hook comes before this one, which still generates.
            if self.average is not None and self.trainer.state.fn == "fit":
                self.average.use(False)

    def on_test_epoch_end(self) -> None:
        self._end_evaluation("test")

    def _end_evaluation(self, prefix: str) -> None:
        (parts, rows), self._evaluated, self._evaluated_rows = (self._evaluated, self._evaluated_rows), [], []
        of_replies, has_answers = {}, bool(parts)
        if self.prepared.scoring.rewards or not has_answers:
            sampled = self.online.replies(prefix, rows, self.global_step, self._total_steps())
            of_replies = reply_metrics(sampled, prefix, self._rows_by_source(prefix))
            self.replies = lines_of(sampled, range(len(sampled.groups)))
            if self.teacher is not None and not has_answers:  # The teacher then judges the student's replies.
                examples = for_distillation(sampled)
                batches = batched(examples, self.prepared.settings.data.global_batch_size)
                parts = [self._score(self._data.step_of(batch)) for batch in batches]
                rows = [example.source_row for example in examples]
        self.evaluation_metrics = (self.evaluate(parts, prefix, rows) if parts else {}) | of_replies
        self._log(self.evaluation_metrics, self.global_step)
        if prefix == "val":  # A model whose outputs are not finite could not have replied.
            loss, self._last_update = self.evaluation_metrics.get("val_loss", 0.0), None
            self.divergence = None if math.isfinite(loss) else f"its val_loss is {loss}"
            if self.divergence and self.trainer.sanity_checking:
                raise NemoLiteError(f"The model's val_loss is {loss} before any step. Check its weights.")

    # Generation

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, with the run's new tokens."""
        return self.prepared.prompter.tokenizer.pretrained

    @cached_property
    def online(self) -> Online:
        return Online(self.prepared, self.engine)

    def generate(self, prompts: Sequence[Any], **options: Any) -> list[Any]:
        """A `Completion` for each prompt, or a list of them with `samples`. Every rank must call it alike."""
        if self.task.has_head:
            raise NemoLiteError("A model with a head gives scores, and cannot generate.")
        if isinstance(prompts, str) or not all(isinstance(each, str | list) for each in prompts):
            raise NemoLiteError("generate takes a list of prompts, each a conversation, a text or token ids.")
        settings, seed = GenerateSettings.of(options), (self.prepared.settings.seed, self.global_step)
        with live_generator(self.engine) as generator:
            drawn = complete(generator, prompts, self.prepared.prompter, settings, seed)
        return drawn if settings.samples > 1 else [only for (only,) in drawn]

    # Before the first step

    def build(self) -> None:
        """The strategy calls this once the ranks are joined, so a callback's `setup` finds the model."""
        strategy = strategy_of(self.trainer)
        groups, device, prepared = strategy.groups, strategy.root_device, self.prepared
        if self._data.prepared.data_identity != self.prepared.data_identity:
            raise NemoLiteError("The GPTModule and the DataModule must be made from the same config.")
        if not hasattr(self, "engine"):
            _ = prepared.scoring  # This refuses a wrong reward before the model loads.
            self.engine = _engine_of(prepared, groups, device)
            if prepared.teacher is not None and isinstance(self.task, DistillTask):
                frozen = _engine_of(prepared.teacher, groups, device)
                self.teacher = Teacher(frozen, self.engine, self.task.beta, self.task.terms.temperature)
            if self.task.needs_reference:
                self.engine.mark_weights_as_initial()
            self.engine.report()
            self.provenance = Provenance(prepared, self.engine.runtime)
            self.model = self.engine.gpt
            lightning_private.set_device(self, device)
            self.task.to(device)
            self._built_for = groups.layout, device
        elif self._built_for != (groups.layout, device):
            raise NemoLiteError("This GPTModule was built in another layout. Make a new one for each.")

    @property
    def engines(self) -> list[Engine]:
        """Those that run the steps' micro-batches."""
        return [self.engine] if self.teacher is None else [self.engine, self.teacher.engine]

    def setup(self, stage: str) -> None:
        self.build()
        if stage == "fit" and not self.global_step and "online" in vars(self):
            self.online.pending = {}  # They were an earlier Trainer's.
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            monitor, mode = getattr(callback, "monitor", None), getattr(callback, "mode", None)
            check_mode(f"{type(callback).__name__}.mode", monitor, mode, self.prepared.settings.task.spec)

    def configure_optimizers(self) -> Any:
        self.average = None  # An earlier fit's average has become the weights.
        optimizer = self.engine.prepare_to_train()
        schedule = Schedule(optimizer, self.prepared.settings.optim, self._total_steps())
        schedule.load_state_dict({"step": self.global_step})  # A Trainer that fits again goes on from here.
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_fit_start(self) -> None:
        """Try the largest micro-batch first, so that a long row cannot end the run hours in.

        Its gradients are dropped. They also give delayed FP8 scaling its first scales, after a resume too.
        """
        for model in self.prepared.reward_models:  # The trial must find their memory taken.
            model.load(self.engine.groups.control, self.engine.device)
        while True:
            try:
                if not self._data.grow_micro_batches(self._try_largest_step()):
                    return
            except OutOfMemory:
                if not self._data.shrink_micro_batches():
                    raise
            gc.collect()  # The failed pass holds its activations in reference cycles.

    def _try_largest_step(self) -> Step:
        if self.engine.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        step = self._data.largest_step(self._total_steps())
        if self.task.needs_token_reference:  # It takes its memory at its first pass.
            self.online.reference.score_tokens(step)  # type: ignore[union-attr]
        if not self.prepared.settings.task.generates:
            upcoming = range(min(self._total_steps(), _STEPS_TO_WARM_UP_FOR))
            self.engine.warm_up(map(self._data.train_dataloader().step, upcoming))
        step = self._taught(step)
        totals = Scored.without_outputs(step).totals
        gradient = self.task.token_gradient(totals)
        self.engine.forward_backward(step, lambda outputs, _: outputs.sum() * 0.1 / totals.rows, gradient)
        return step

    def _before_the_first_batch(self) -> None:
        if self._must_check_rows:  # No checkpoint was loaded, so a new run's checks of the rows apply.
            _ = PreparedRun.prepare(
                self.prepared.settings, self.prepared.date, source=self.prepared.source
            ).model
            self._must_check_rows = False
        self.score_reference()

    on_validation_start = on_test_start = on_predict_start = _before_the_first_batch

    def on_train_start(self) -> None:
        self._before_the_first_batch()
        watchers = self, *self.trainer.callbacks  # type: ignore[attr-defined]
        # The ranks must gather alike, also where only one of them has such a callback.
        may_wait = not any(map(_may_read_weights, watchers))
        may_wait = strategy_of(self.trainer).reduce_boolean_decision(may_wait)
        self.engine.prepare_to_train().replicas.gather_in_forward(may_wait)

    def on_train_end(self) -> None:
        self.engine.prepare_to_train().replicas.gather_in_forward(False)

    def score_reference(self) -> None:
        """The reference is scored once, before a checkpoint or an update replaces the initial weights."""
        if self.task.needs_reference and self.reference is None:
            prepared, steps = self.prepared, self._data.steps_in_use(self._total_steps())
            shape = 1 + prepared.has_pairs, prepared.output_width
            reference = prepared.reference_weights, prepared.reference_fingerprint
            self.reference = Reference(self.engine, *reference, shape, *steps)

    @property
    def _data(self) -> DataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, DataModule):
            raise NemoLiteError("GPTModule needs datamodule=nemo_lite.DataModule.from_config(config).")
        return data

    def _total_steps(self) -> int:
        trainer, epoch = self.trainer, self.prepared.order.steps_per_epoch
        limits = [limit for limit in (trainer.max_steps, (trainer.max_epochs or 0) * epoch) if limit > 0]
        if not limits and trainer.state.fn == "fit":
            raise NemoLiteError(
                "Set the Trainer's max_steps or max_epochs: the schedule needs the run's length."
            )
        return min(limits, default=epoch)

    # Exporting, saving and restoring

    def export_hf(self, folder: str | Path) -> None:
        """Write the current weights as a Hugging Face folder. Every rank must call it."""
        state.refuse_lost_edits(self.engine)
        if self.has_diverged():
            raise Diverged(self.global_step, self.divergence)

        def write(trained: Iterator[tuple[str, Tensor]]) -> None:
            plan, invariants = self.provenance.export_plan(), self.provenance.resume_invariants
            write_export(
                Path(folder), plan, trained, self.prepared.settings.cache_path, device=self.engine.device
            )
            write_model_card(Path(folder).expanduser(), plan.base.path, invariants, self.global_step, {})

        consume_on_first_rank(write, state.gather_weights(self.engine), self.engine.groups.control)

    def has_diverged(self) -> bool:
        """A step's loss comes before its update, so only a further pass can tell. Every rank must call it."""
        step, self._last_update = self._last_update, None
        if step is not None and not self.engine.score(step).isfinite().all():
            self.divergence = "its outputs are not finite"
        return self.divergence is not None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["divergence"] = self.divergence
        if self.prepared.settings.task.steps_per_generation > 1:
            checkpoint["rollouts"] = self.online.state_dict(self.global_step)
        checkpoint[OUR_STATE] = state.snapshot(
            self.engine, self.provenance, self.global_step, "optimizer_states" in checkpoint, self.average
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint[OUR_STATE]
        self.divergence, self._last_update = checkpoint.get("divergence"), None
        self._must_check_rows = False
        self._prepare_as_stored(stored.manifest)
        resuming = self.trainer.state.fn == "fit"
        invariants = self.provenance.resume_invariants
        if not resuming:
            stored.check_loadable(invariants)
        else:
            if corrected := stored.check_resumable(invariants, self.prepared.data):
                console.warn(
                    "This version of nemo-lite corrects the tokens of some kinds of rows, and those of "
                    f"{' and '.join(corrected)} differ from the checkpoint's. "
                    "The run goes on with the right ones."
                )
                if "data.val" in corrected or invariants["data.val"] is None:
                    _forget_best_values(checkpoint.get("callbacks", {}))
            checkpoint["loops"]["fit_loop"] = lightning_private.loop_progress(
                self.trainer, stored.manifest.step, self.prepared.order.steps_per_epoch
            )
        self.score_reference()
        if resuming:
            state.resume(self.engine, stored, self.average)
            if self.prepared.settings.task.generates:
                self.online.load_state_dict(checkpoint.get("rollouts", {}))
        else:
            state.load_weights(self.engine, stored)

    def _prepare_as_stored(self, manifest: Manifest) -> None:
        """Take the checkpoint's date, which a chat template may print, and its trained token rows."""
        old, plan = self.prepared, manifest.export
        if manifest.date == old.date and (old.resumed is not None or not plan.needs_base):
            return
        new = PreparedRun.prepare(
            old.settings, manifest.date, source=old.source, resumed=plan, functions=old.functions
        )
        vars(self).pop("online", None)
        self.prepared = self._data.prepared = new
        self.provenance = Provenance(new, self.engine.runtime)
        if (new.trained, new.settings.peft.alpha) != (old.trained, old.settings.peft.alpha):
            del self.engine
            self.build()
            if self.trainer.state.fn == "fit":
                self.trainer.strategy.setup_optimizers(self.trainer)


def _engine_of(run: PreparedRun, groups: Any, device: torch.device) -> Engine:
    return Engine(
        run.settings, run.model, run.weights, groups, device, run.source, only_scores=run.is_teacher
    )


def _may_read_weights(watcher: Any) -> bool:
    """A user's hook must find all weights up to date, which an overlapped gather leaves for later."""
    packages = {kind.__module__.partition(".")[0] for kind in type(watcher).__mro__}
    known = {"nemo_lite", "lightning", "torch", *sys.stdlib_module_names}
    return isinstance(watcher, LambdaCallback) or not packages <= known


def _forget_best_values(callback_states: dict[str, Any]) -> None:
    """The best values were measured on other tokens, so no later validation can be compared with them."""
    for key in list(callback_states):
        if key == "Checkpoints":  # Its best step stays until the next validation replaces it.
            callback_states[key]["best_value"] = math.inf
        elif key.startswith(("EarlyStopping", "ModelCheckpoint")):
            del callback_states[key]

"""Every use of a private name of Lightning's. A release that drops one fails here, and at once."""

import signal
from typing import Any

import lightning
from lightning.pytorch.callbacks import SpikeDetection
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector


def _replace(owner: Any, name: str, value: Any) -> None:
    """Plain assignment would quietly create an attribute that Lightning no longer reads."""
    getattr(owner, name)
    setattr(owner, name, value)


class DDPStrategyWithoutIdleLauncher(DDPStrategy):
    """Lightning's launcher leaves LOCAL_RANK set, so a later child process waits for absent ranks."""

    _configure_ddp_launcher = DDPStrategy._configure_launcher

    def _configure_launcher(self) -> None:
        if max(self.world_size, self.num_processes * self.num_nodes) > 1:
            self._configure_ddp_launcher()


class _NoSigtermHandler(_SignalConnector):
    def register_signal_handlers(self) -> None:
        # Lightning changes the handler of Ctrl-C when one comes, and later restores what is noted here.
        _replace(self, "_original_handlers", {signal.SIGINT: signal.getsignal(signal.SIGINT)})


def disable_sigterm_handling(trainer: lightning.Trainer) -> None:
    """Lightning's handler would start a collective at whatever moment the signal comes, and exit with 0."""
    _replace(trainer, "_signal_connector", _NoSigtermHandler(trainer))
    # The handler's other half waits for the device before every step, and swallows a time-out.
    _replace(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)


def validation_follows(trainer: lightning.Trainer) -> bool:
    """Whether Lightning will call the validation hooks after the step that has just ended."""
    loop: Any = trainer.fit_loop
    return loop.epoch_loop._should_check_val_fx(loop._data_fetcher) and not loop.epoch_loop.val_loop.skip


def validate_before_training(trainer: lightning.Trainer) -> None:
    """A real validation takes the place of the sanity check, which a resumed run skips."""

    def validate() -> None:
        trainer.fit_loop.setup_data()
        if trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    _replace(trainer, "_run_sanity_check", validate)


def set_device(module: lightning.LightningModule, device: Any) -> None:
    """Set `module.device` without `module.to`, which would take the weights out of Megatron's buffers."""
    _replace(module, "_device", device)


def omit_wandb_anonymous(logger: Any) -> None:
    """Lightning always passes this argument, and wandb warns that it is deprecated."""
    logger._wandb_init.pop("anonymous", None)


def averaging_options(callback: Any) -> dict[str, Any]:
    """The arguments that a WeightAveraging would hand to torch's AveragedModel, but for `use_buffers`."""
    return {"device": callback._device, **callback._kwargs}


def fix_spike_detection_loading(callback: Any) -> None:
    """Lightning's SpikeDetection loads its state into an attribute that it does not have."""
    if isinstance(callback, SpikeDetection):
        vars(callback).setdefault("running", callback.running_mean)


def loop_progress(trainer: lightning.Trainer, step: int, steps_per_epoch: int) -> dict[str, Any]:
    """The fit loop's counters just after `step`, whichever hook the checkpoint was saved in."""
    _replace(trainer.fit_loop.epoch_loop, "_batches_that_stepped", step)
    state = trainer.fit_loop.state_dict()
    epochs, batches = divmod(step, steps_per_epoch)
    started = epochs + (batches > 0)
    for progress in (
        state["epoch_loop.batch_progress"],
        state["epoch_loop.scheduler_progress"],
        *state["epoch_loop.automatic_optimization.optim_progress"]["optimizer"].values(),
    ):
        progress["total"] = dict.fromkeys(progress["total"], step)
        progress["current"] = dict.fromkeys(progress["current"], batches)
    for span in ("total", "current"):
        state["epoch_progress"][span].update(
            ready=started, started=started, processed=epochs, completed=epochs
        )
    return state


def current_metrics(trainer: lightning.Trainer) -> dict[str, Any]:
    """What has been logged in the running loop. `callback_metrics` also holds every earlier loop's."""
    return dict(trainer._logger_connector.metrics["callback"])

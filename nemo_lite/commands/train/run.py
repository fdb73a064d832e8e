"""A training run as its supervising process sees it: check the inputs, claim the folder, start the ranks."""

import errno
import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig

from nemo_lite.checkpoint.direction import check_mode
from nemo_lite.checkpoint.invariants import DEPEND_ON_TOKENS, ORIGINS, check_same_invariants
from nemo_lite.checkpoint.run_folder import RunFolder, RunRecord, step_of
from nemo_lite.commands.coordinator import Coordinator
from nemo_lite.commands.disk import check_disk
from nemo_lite.commands.plan.auto import decide
from nemo_lite.commands.train.finished import check_best_is_kept, finish_ended_run
from nemo_lite.commands.train.job import Job, main_objects
from nemo_lite.commands.train.resume import Start, find_start, resumes_in
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import Settings
from nemo_lite.data.prepare import PreparedData
from nemo_lite.hf.adapter import adapter_in
from nemo_lite.support import console, files
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun
from nemo_lite.training.provenance import Provenance
from nemo_lite.training.scoring import Functions


def launch(
    config: DictConfig, settings: Settings, callbacks: list[Any], functions: Functions
) -> tuple[RunFolder, dict[str, float]]:
    settings = decide(config, settings)
    with Coordinator.start(settings) as ranks, _plain_full_disk():
        hardware = ranks.hardware
        folder = ranks.choose_folder(config, settings.output_dir, settings.task.name)
        settings = parse(config)  # Other keys may refer to output_dir, which is only now known.

        def choose_start() -> Start:
            if resumes_in(folder, settings.resume):  # A job that still runs may save again.
                ranks.lock(folder)
            return find_start(settings.resume, folder)

        start = ranks.once(choose_start)
        if start.checkpoint is None:  # A resumed run has to keep its mode.
            check_mode(
                "checkpoint.mode", settings.checkpoint.monitor, settings.checkpoint.mode, settings.task.spec
            )
        with ranks.without_timeout():
            resumed = start.checkpoint.manifest.export if start.checkpoint else None
            prepared = PreparedRun.prepare(
                settings, start.date, hardware.layout, resumed=resumed, functions=functions
            )
            _ = prepared.scoring  # This imports and checks the rewards and the tools.
            prepared.report()
            if prepared.source.adapter and settings.peft.is_lora:
                # The saved config names the settings that the run took from the adapter.
                config.peft.update(prepared.settings.peft.model_dump())
                config.model.quantize = prepared.settings.model.quantize
            # Version 0.1 accepted a minimum beyond the run's length, and such a run must still resume.
            unchecked = {"min_steps": None, "min_epochs": None} if start.checkpoint else {}
            total_steps = prepared.order.total_steps(settings.trainer.model_copy(update=unchecked))
            # This fetches and checks the weights before any rank starts.
            _ = prepared.weights, prepared.teacher and prepared.teacher.weights
            provenance = Provenance(prepared, hardware.runtime)
            invariants = provenance.resume_invariants
        ranks.check_same_inputs(settings, provenance.fingerprints)
        _check_start(start, invariants, prepared.data, total_steps, folder)

        def claim() -> RunRecord | None:
            """Make the folder ready for this job. None means that its run has finished already."""
            if start.record is None:
                ranks.lock(folder)
                folder.check_free_to_train()
            elif finish_ended_run(start, folder, total_steps, settings):
                return None
            check_best_is_kept(start, folder, settings.checkpoint.monitor)
            files.discard_leftovers(folder.path / "checkpoints")
            files.discard_draft(folder.hf)
            check_disk(prepared, hardware.runtime, folder, total_steps - start.step)
            record = RunRecord(date=start.date, resume_invariants=invariants)
            return _begin(start, folder, record, config)

        if (record := ranks.once(claim)) is not None:
            if hardware.launched is not None and settings.checkpoint.keep_last:
                _check_folder_is_shared(folder, record)
            rows, parameters = len(prepared.data.train.row_starts), prepared.model.updated_values()
            console.info(
                f"Training {settings.task.name} on {rows:,} rows for {total_steps:,} steps, "
                f"with {parameters:,} trained parameters."
            )
            checkpoint = start.checkpoint.folder if start.checkpoint else None
            from_main = main_objects(settings.model_dump())
            job = Job(prepared, hardware, folder, record, total_steps, checkpoint, callbacks, from_main)
            states = ranks.run("nemo_lite.commands.train.fit:fit", job)
            if hardware.launched is None and hardware.layout.world_size > 1:
                job.restore_callback_states(states)
            ranks.once(lambda: _set_older_adapter_aside(folder, settings))
        ranks.once(folder.link_adapter)
        ranks.once(lambda: _report_ending(folder, settings))
        return folder, ranks.once(folder.exported_metrics)


@contextmanager
def _plain_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise NemoLiteError(
            f"The run cannot write its files: {error}. Free some space; resume=auto then goes on."
        ) from None


def _check_folder_is_shared(folder: RunFolder, record: RunRecord) -> None:
    missing = torch.tensor(int(folder.record() != record))
    dist.all_reduce(missing)
    if missing:
        raise NemoLiteError(
            f"{missing.item()} rank(s) do not see the first node's output_dir {folder.path}. Every rank "
            "writes a part of a checkpoint, so the folder must be on a shared file system."
        )


def _check_start(
    start: Start, invariants: dict[str, Any], data: PreparedData, total_steps: int, folder: RunFolder
) -> None:
    if start.checkpoint is not None and start.is_over(total_steps):  # This needs no optimizer.
        start.checkpoint.check_same_run(invariants, data)
    elif start.checkpoint is not None:
        start.checkpoint.check_resumable(invariants, data)
    elif start.record is not None:
        # An earlier release's tokens may have been corrected since, and the run starts again anyway.
        before = start.record.resume_invariants
        check_same_invariants(
            before, invariants, folder.path, but=() if ORIGINS in before else DEPEND_ON_TOKENS
        )
    if start.step > total_steps:
        raise NemoLiteError(f"The checkpoint is of step {start.step}, past this run's {total_steps} steps.")


def _set_older_adapter_aside(folder: RunFolder, settings: Settings) -> None:
    """A copy of a run's folder may hold a copy of the adapter, in the place of the link to it."""
    if not folder.has_other_adapter():
        return
    if Path(settings.model.path or "").expanduser().resolve() == folder.adapter.resolve():
        console.warn(f"{folder.adapter} is what the run started from. Its result is in {folder.hf}.")
    else:
        folder.set_aside(folder.adapter)


def _begin(start: Start, folder: RunFolder, record: RunRecord, config: DictConfig) -> RunRecord:
    if start.record is not None:
        record = start.record.model_copy(
            update={"ending": None, "resume_invariants": record.resume_invariants}
        )
    for path in folder.checkpoints():
        if step_of(path) > start.step:  # It is damaged, and a new one will take its name.
            folder.set_aside(path)
    folder.write_record(record)
    folder.write_config(config)
    earlier = RunFolder.holding(start.checkpoint.folder) if start.checkpoint else folder
    folder.inherit_metrics(earlier, start.step)
    if start.checkpoint is not None:
        console.info(f"Resuming from {start.checkpoint.folder}, after step {start.step}.")
    elif start.record is not None:
        console.info(f"{folder.path} has no whole checkpoint, so the run starts again.")
    return record


def _report_ending(folder: RunFolder, settings: Settings) -> None:
    record = folder.record()
    assert record is not None and record.ending is not None
    last_step, exported_step = record.ending.step, record.ending.exported_step
    shown = {
        name: value
        for name, value in folder.metrics_at(exported_step).items()
        if name.endswith(("reward",) if settings.task.name == "grpo" else ("loss", "accuracy", "_reward"))
        or name == settings.checkpoint.monitor
    }
    done = f"Done after {last_step:,} steps"
    if exported_step != last_step:
        done += f". The model is that of step {exported_step:,}"
    console.info(f"{done}: {console.describe(shown)}." if shown else f"{done}.")
    console.info(f"The model is in {folder.hf}")
    if (adapter := adapter_in(folder.hf)) and adapter.config.modules_to_save:
        console.info("vLLM refuses its adapter, which holds whole modules. Serve that merged model instead.")
    if not settings.task.spec.has_head:
        console.info(f"To talk to it: nemo-lite chat {shlex.quote(str(folder.path))}")
    model = shlex.quote(_override("model.path", str(folder.hf)))
    console.info(f"To run it on a file of rows: nemo-lite predict {model} data.test=FILE")


def _override(key: str, path: str) -> str:
    """Hydra reads a value with a comma, a bracket or the like only between quotes."""
    is_plain = re.fullmatch(r"[\w/.+-]+", path, re.ASCII)
    return f"{key}={path if is_plain else json.dumps(path, ensure_ascii=False)}"

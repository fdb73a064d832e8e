"""What the supervisor hands to every rank of a training run."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_lite.checkpoint.run_folder import RunFolder, RunRecord
from nemo_lite.launch.hardware import Hardware
from nemo_lite.training.prepared_run import PreparedRun


@dataclass(frozen=True)
class Job:
    prepared: PreparedRun
    hardware: Hardware
    folder: RunFolder
    record: RunRecord
    total_steps: int
    resume_from: Path | None
    callbacks: list[Any]
    main_objects: dict[str, Any]  # A new rank has another __main__, so these are sent along.

    def restore_callback_states(self, states: list[dict[str, Any]]) -> None:
        """The ranks had copies of the caller's callbacks, so the originals get the first rank's states."""
        for callback, state in zip(self.callbacks, states, strict=True):
            if state:
                # Lightning is slow to import, and a supervisor with no such callback never needs it.
                from nemo_lite.training.lightning_private import fix_spike_detection_loading

                fix_spike_detection_loading(callback)
                callback.load_state_dict(state)


def main_objects(config: Any) -> dict[str, Any]:
    """The objects of the caller's script that a config names as `__main__.X`."""
    if isinstance(config, dict | list):
        parts = config.values() if isinstance(config, dict) else config
        return {name: found for part in parts for name, found in main_objects(part).items()}
    name = config.split(".")[1] if isinstance(config, str) and config.startswith("__main__.") else ""
    return {name: vars(sys.modules["__main__"])[name]} if name in vars(sys.modules["__main__"]) else {}

"""How the ranks that a launcher has started act as one command: one `output_dir`, and the same inputs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig

from nemo_lite.backends.runtime import Runtime
from nemo_lite.checkpoint.run_folder import RunFolder, dated_folder
from nemo_lite.config.instantiate import escaped
from nemo_lite.config.one_file import flattened
from nemo_lite.config.schema import Settings
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.joining import joined
from nemo_lite.parallel.collectives import gather_objects, on_first_rank, without_timeout
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun

# These settings say where something lies, or concern one node alone. What the files hold is compared instead.
_OF_ONE_NODE = (
    *("model.path", "model.revision", "model.reference", "data.train", "data.val", "data.test"),
    *("data.chat_template", "data.num_workers", "cache_dir", "output_dir", "resume"),
    *("trainer.devices", "trainer.enable_progress_bar", "trainer.profiler", "logger"),
)


@dataclass(frozen=True)
class Once:
    """Calls an action once for the run. Under a launcher every rank is here, and the first acts for all."""

    group: Any  # It is set only under a launcher.
    held: ExitStack  # What an action enters here is left when the run ends.

    def __call__[T](self, action: Callable[[], T]) -> T:
        return action() if self.group is None else on_first_rank(action, self.group)

    def take_unused(self, folder: RunFolder) -> None:
        """An action that locks the folder. Another run may have taken it since it was first checked."""
        self.held.enter_context(folder.locked())
        folder.check_unused()

    def preparing(self) -> AbstractContextManager[None]:
        """For what each rank does by itself, such as a download. One node may take far longer."""
        return nullcontext() if self.group is None else without_timeout(self.group)

    def check_alike(self, settings: Settings, contents: Callable[[], dict[str, Any]]) -> None:
        """Refuse ranks whose settings or `contents()` differ, as each node reads its own files."""
        if self.group is None:
            return
        with self.preparing():
            ours = _shared_settings(settings) | contents()
        first, *others = gather_objects(ours, self.group)
        for rank, theirs in enumerate(others, start=1):
            if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
                raise NemoLiteError(
                    f"Rank {rank} and rank 0 differ in {', '.join(keys)}. Every node needs the same "
                    "settings, and the same content in the files of the model, the tokenizer and the rows."
                )


@contextmanager
def supervising(hardware: Hardware, timeout: timedelta) -> Iterator[Once]:
    with ExitStack() as held:
        group = None
        if hardware.launched is not None:
            held.enter_context(joined(hardware, timeout))
            group = dist.new_group(backend="gloo", timeout=timeout)
        yield Once(group, held)


def contents_of(prepared: PreparedRun, runtime: Runtime) -> dict[str, Any]:
    """By config key, the fingerprints of a rank's model and rows, and what its `auto` settings came to."""
    splits = {"data.val": prepared.data.val, "data.test": prepared.data.test}
    rows = {key: None if split is None else split.fingerprint for key, split in splits.items()}
    return prepared.resume_invariants(runtime) | rows | {"model.backend": runtime.backend}


def _shared_settings(settings: Settings) -> dict[str, Any]:
    values = dict(flattened(settings.model_dump(mode="json")))
    return {
        key: value
        for key, value in values.items()
        if not any(key == own or key.startswith(f"{own}.") for own in _OF_ONE_NODE)
    }


def choose_folder(config: DictConfig, settings: Settings, name: str, once: Once) -> RunFolder:
    given = settings.output_dir
    path = once(lambda: Path(given).expanduser() if given else once.held.enter_context(dated_folder(name)))
    config.output_dir = escaped(str(path))
    return RunFolder(path)

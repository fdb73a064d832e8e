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


@dataclass
class Once:
    """Calls an action once for the run. Under a launcher every rank is here, and the first acts for all."""

    hardware: Hardware
    timeout: timedelta
    held: ExitStack  # What an action enters here is left when the run ends.
    _world: ExitStack
    _group: Any = None  # It is set only under a launcher.

    def __call__[T](self, action: Callable[[], T]) -> T:
        return action() if self._group is None else on_first_rank(action, self._group)

    def take_unused(self, folder: RunFolder) -> None:
        """An action that locks the folder. Another run may have taken it since it was first checked."""
        self.held.enter_context(folder.locked())
        folder.check_unused()

    def preparing(self) -> AbstractContextManager[None]:
        """For what each rank does by itself, such as a download. One node may take far longer."""
        return nullcontext() if self._group is None else without_timeout(self._group)

    def join(self, settings: Settings, contents: Callable[[], dict[str, Any]]) -> None:
        """Refuse ranks whose settings or `contents()` differ, and then join their devices.

        Until now the ranks have had only gloo, as the tokenizer's workers must not be forked beside NCCL.
        """
        if self._group is None:
            return
        with self.preparing():
            ours = _shared_settings(settings) | contents()
        _check_alike(gather_objects(ours, self._group))
        store = dist.PrefixStore("devices", self._group.get_group_store())
        self._world.close()
        self._enter(joined(self.hardware, self.timeout, store))

    def _enter(self, world: AbstractContextManager[None]) -> None:
        self._world.enter_context(world)
        self._group = dist.new_group(backend="gloo", timeout=self.timeout)


@contextmanager
def supervising(hardware: Hardware, timeout: timedelta) -> Iterator[Once]:
    with ExitStack() as world, ExitStack() as held:
        once = Once(hardware, timeout, held, world)
        if hardware.launched is not None:
            once._enter(joined(hardware, timeout))
        yield once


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


def _check_alike(of_ranks: list[dict[str, Any]]) -> None:
    first = of_ranks[0]
    for rank, theirs in enumerate(of_ranks):
        if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
            raise NemoLiteError(
                f"Rank {rank} and rank 0 differ in {', '.join(keys)}. Every node needs the same settings, "
                "and the same content in the files of the model, the tokenizer and the rows."
            )


def choose_folder(config: DictConfig, settings: Settings, name: str, once: Once) -> RunFolder:
    given = settings.output_dir
    path = once(lambda: Path(given).expanduser() if given else once.held.enter_context(dated_folder(name)))
    config.output_dir = escaped(str(path))
    return RunFolder(path)

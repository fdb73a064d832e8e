"""Under torchrun or srun every rank runs the whole command. A `Coordinator` makes them act as one."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder, dated_folder
from nemo_lite.config.instantiate import escaped
from nemo_lite.config.run_file import flattened
from nemo_lite.config.schema import Settings
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.joining import joined
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.parallel.collectives import gather_objects, on_first_rank, without_timeout
from nemo_lite.support.errors import NemoLiteError

# These keys hold paths or concern a single node, so nodes may differ in them. The files' content is compared.
_MAY_DIFFER = (
    *("model.path", "model.revision", "model.reference", "data.train", "data.val", "data.test"),
    *("data.chat_template", "data.num_workers", "cache_dir", "output_dir", "resume"),
    *("trainer.devices", "trainer.enable_progress_bar", "trainer.profiler", "logger"),
)


@dataclass(frozen=True)
class Coordinator:
    hardware: Hardware
    timeout: timedelta
    group: Any  # Without a launcher this is None, and the command runs in this process alone.
    held: ExitStack  # It releases locks and temporary folders when the command ends.

    @classmethod
    @contextmanager
    def start(cls, settings: Settings) -> Iterator["Coordinator"]:
        hardware, timeout, group = Hardware.resolve(settings), settings.parallel.timeout, None
        with ExitStack() as held:
            if hardware.launched is not None:
                held.enter_context(joined(hardware, timeout))
                group = dist.new_group(backend="gloo", timeout=timeout)
            yield cls(hardware, timeout, group, held)

    def once[T](self, action: Callable[[], T]) -> T:
        """The first rank runs the action, and every rank gets its result or its error."""
        return action() if self.group is None else on_first_rank(action, self.group)

    def run(self, name: str, *arguments: Any) -> Any:
        """Call "module:function" on every rank. Only the ranks import it, as Lightning is slow to import."""
        return run_on_ranks(lambda: pkgutil.resolve_name(name)(*arguments), self.hardware, self.timeout)

    def without_timeout(self) -> AbstractContextManager[None]:
        """Wrap what each rank does by itself, such as a download, which may take one node far longer."""
        return nullcontext() if self.group is None else without_timeout(self.group)

    def choose_folder(self, config: DictConfig, given: str | None, name: str) -> RunFolder:
        """Take the given `output_dir` or make a dated one, and write it into the config."""
        path = self.once(
            lambda: Path(given).expanduser() if given else self.held.enter_context(dated_folder(name))
        )
        config.output_dir = escaped(str(path))
        return RunFolder(path)

    def lock(self, folder: RunFolder) -> None:
        """Call this inside `once`. Check the folder again afterwards, as another run may have used it."""
        self.held.enter_context(folder.locked())

    def check_same_inputs(self, settings: Settings, fingerprints: Callable[[], dict[str, Any]]) -> None:
        """Each node reads its own files, so refuse ranks whose settings or fingerprints differ."""
        if self.group is None:
            return
        shared = {
            key: value
            for key, value in flattened(settings.model_dump(mode="json"))
            if not any(f"{key}.".startswith(f"{own}.") for own in _MAY_DIFFER)
        }
        with self.without_timeout():
            ours = shared | fingerprints()
        first, *others = gather_objects(ours, self.group)
        for rank, theirs in enumerate(others, start=1):
            if keys := [key for key in first | theirs if first.get(key) != theirs.get(key)]:
                raise NemoLiteError(
                    f"Rank {rank} and rank 0 differ in {', '.join(keys)}. Every node needs the same "
                    "settings, and the same content in the files of the model, the tokenizer and the rows."
                )

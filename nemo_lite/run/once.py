"""What a command does only once, however many ranks a launcher has started: it takes its `output_dir`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder, dated_folder
from nemo_lite.config.instantiate import escaped
from nemo_lite.config.schema import Settings
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.joining import joined
from nemo_lite.parallel.collectives import on_first_rank


@dataclass(frozen=True)
class Once:
    """Calls an action once for the run. Under a launcher every rank is here, and the first acts for all."""

    group: Any
    held: ExitStack  # What an action enters here is left when the run ends.

    def __call__[T](self, action: Callable[[], T]) -> T:
        return action() if self.group is None else on_first_rank(action, self.group)

    def take_unused(self, folder: RunFolder) -> None:
        """An action that locks the folder. Another run may have taken it since it was first checked."""
        self.held.enter_context(folder.locked())
        folder.check_unused()


@contextmanager
def supervising(hardware: Hardware, timeout: timedelta) -> Iterator[Once]:
    with ExitStack() as held:
        group = None
        if hardware.launched is not None:
            held.enter_context(joined(hardware, timeout))
            group = dist.new_group(backend="gloo", timeout=timeout)
        yield Once(group, held)


def choose_folder(config: DictConfig, settings: Settings, name: str, once: Once) -> RunFolder:
    given = settings.output_dir
    path = once(lambda: Path(given).expanduser() if given else once.held.enter_context(dated_folder(name)))
    config.output_dir = escaped(str(path))
    return RunFolder(path)

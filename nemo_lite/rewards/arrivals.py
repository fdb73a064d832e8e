"""Run the generation on a thread of its own, and hand this rank the groups that it scores."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from nemo_lite.parallel.collectives import without_timeout
from nemo_lite.rewards.groups import Group

_MOST_IN_A_CALL = 128  # Completions. Behind a slow reward, calls would otherwise grow until they time out.
_SECONDS_TO_STOP = 10


class Arrivals:
    """The block ends once the generation has ended and all ranks have left it. Errors are passed on."""

    def __init__(
        self,
        finished: Iterator[tuple[int, Group]],
        control: dist.ProcessGroup,
        device: torch.device,
        keeps_all: bool,
    ) -> None:
        self.sizes: dict[int, int] = {}  # Of all ranks' groups.
        self.groups: dict[int, Group] = {}  # With `keeps_all`, all ranks' groups.
        self._finished, self._control, self._device, self._keeps_all = finished, control, device, keeps_all
        self._ours: SimpleQueue[tuple[int, Group] | None] = SimpleQueue()
        self._has_scored, self._is_abandoned = threading.Event(), False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._generate, daemon=True)

    def __enter__(self) -> "Arrivals":
        self._thread.start()
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._is_abandoned = kind is not None
        self._has_scored.set()
        self._thread.join(_SECONDS_TO_STOP if self._is_abandoned else None)
        if self._error is not None and kind is None:
            raise self._error

    def __iter__(self) -> Iterator[dict[int, Group]]:
        """Each batch has the groups that are waiting."""
        batch: dict[int, Group] = {}
        while (arrived := self._ours.get()) and self._error is None:
            batch[arrived[0]] = arrived[1]
            if self._ours.empty() or sum(self.sizes[index] for index in batch) >= _MOST_IN_A_CALL:
                yield batch
                batch = {}
        if batch and self._error is None:
            yield batch

    def _generate(self) -> None:
        control = self._control
        try:
            if self._device.type == "cuda":  # Each thread has a current device of its own.
                torch.cuda.set_device(self._device)
            for index, group in self._finished:
                self.sizes[index] = len(group.completions)
                if self._keeps_all:
                    self.groups[index] = group
                if index % control.size() == control.rank():
                    self._ours.put((index, group))
                if self._is_abandoned:
                    return
            self._ours.put(None)
            # One rank's rewards may take longer than a collective waits.
            with without_timeout(control) if control.size() > 1 else nullcontext():
                self._has_scored.wait()
        except BaseException as error:
            self._error = error
            self._ours.put(None)

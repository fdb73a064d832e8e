"""The reference model. For the rows that a run knows beforehand it is only numbers, and takes no memory.

They are found by a hash of the row's tokens, so the cache serves any run with the same weights and precision.
"""

import bisect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from nemo_lite.batching.step import Step
from nemo_lite.engine.engine import Engine
from nemo_lite.hf.weights import InitialWeights
from nemo_lite.model.pieces import load_weights
from nemo_lite.parallel.collectives import on_first_rank
from nemo_lite.support import console
from nemo_lite.support.cache import cached, entries, hash_of
from nemo_lite.support.errors import NemoLiteError

_ROWS = "rows.npy"


class LiveReference:
    """It scores rows that become known only while the weights train, and takes its memory at the first."""

    def __init__(self, engine: Engine, other: InitialWeights | None) -> None:
        """The reference is `other`, or else the engine's model as it started."""
        self._engine, self._other = engine, other

    def __call__(self, step: Step) -> Tensor:
        with self._running() as engine:
            return engine.score(step)

    def score_tokens(self, step: Step) -> Tensor:
        """The reference chooses its own experts."""
        batches = [replace(batch, routes=None) for batch in step.micro_batches]
        with self._running() as engine:
            return engine.score_tokens(replace(step, micro_batches=batches))

    @contextmanager
    def _running(self) -> Iterator[Engine]:
        if self._other is not None or not self._engine.settings.peft.is_lora:
            yield self._frozen_engine
            return
        # LoRA leaves the base as it was, so only the trained values need a second copy.
        with self._engine.holding(self._initial_values):
            yield self._engine

    @cached_property
    def _frozen_engine(self) -> Engine:
        return self._engine.frozen_copy(self._other)

    @cached_property
    def _initial_values(self) -> dict[Any, Tensor]:
        engine = self._engine
        trained = {
            parameter: pieces
            for parameter, pieces in engine.pieces.items()
            if any(engine.model.has_updates(piece.name) for piece in pieces)
        }
        values = {parameter: torch.empty_like(parameter.data) for parameter in trained}
        with engine.holding(values):
            load_weights(trained, engine.weights)
        return values


class Reference:
    def __init__(
        self,
        engine: Engine,
        other: InitialWeights | None,
        fingerprint: str,
        shape: tuple[int, int],
        steps: Iterable[Step],
        count: int,
    ) -> None:
        """Score what the cache lacks of these steps, under `other` or else the initial weights.

        `shape` is that of one row's outputs, and `count` is the number of steps.
        """
        runtime, self._live = engine.runtime, LiveReference(engine, other)
        self._row = np.dtype([("key", np.uint64), ("sums", np.float32, shape)])
        kind = [fingerprint, runtime.backend, runtime.precision, runtime.scaling, *shape]
        if any(windows := engine.model.architecture.windows):  # The fingerprint leaves them out.
            kind.append(hash_of(windows))
        folder = engine.settings.cache_path / "reference" / "-".join(map(str, kind))
        caches = runtime.scaling != "delayed"  # Delayed scales depend on the batches that ran before.
        self._table = self._indexed(
            on_first_rank(lambda: _read(folder) if caches else [], engine.groups.control)
        )

        # Nothing is read back until the end, so the host builds a step while the device runs the last.
        keys, sums = [], []
        with engine.initial_weights(other):
            for step in console.track(steps, count, "Getting the reference log-probabilities"):
                for part in step.parts:
                    if self._find(part.keys) is None:
                        keys.append(part.keys)
                        sums.append(engine.score(part))
        if not keys:
            console.info("They all came from the cache.")
            return
        new = np.empty(sum(map(len, keys)), self._row)
        new["key"], new["sums"] = np.concatenate(keys), torch.cat(sums).cpu().numpy()
        self._table = self._indexed([new, self._table])
        if caches and engine.groups.control.rank() == 0 and np.isfinite(new["sums"]).all():
            _write(folder, new)

    def __call__(self, step: Step) -> Tensor:
        places = self._find(step.keys)
        return self._live(step) if places is None else torch.from_numpy(self._table["sums"][places])

    def _find(self, keys: np.ndarray) -> np.ndarray | None:
        known = self._table["key"]
        places = np.array([bisect.bisect_left(known, key) for key in keys])
        return places if places.max() < len(known) and (known[places] == keys).all() else None

    def _indexed(self, parts: list[np.ndarray]) -> np.ndarray:
        rows = np.concatenate([np.empty(0, self._row), *parts])
        return rows[np.unique(rows["key"], return_index=True)[1]]


def _read(folder: Path) -> list[np.ndarray]:
    return [np.load(entry.folder / _ROWS) for entry in entries(folder)]


def _write(folder: Path, rows: np.ndarray) -> None:
    try:
        cached(folder, xxhash.xxh3_128_hexdigest(rows.tobytes()), lambda draft: np.save(draft / _ROWS, rows))
    except NemoLiteError as error:
        console.warn(f"The reference log-probabilities are not cached. {error}")

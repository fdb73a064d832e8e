"""The reference model, as numbers: each row's log-probabilities under the initial weights.

They are found by a hash of the row's tokens, so the cache serves any run with the same weights and precision.
"""

import bisect
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from nemo_lite.batching.step import Step
from nemo_lite.engine.engine import Engine
from nemo_lite.parallel.collectives import on_first_rank
from nemo_lite.support import console, files
from nemo_lite.support.errors import NemoLiteError


class Reference:
    def __init__(self, engine: Engine, steps: Iterable[Step], count: int) -> None:
        """Score what the cache lacks. The engine must still hold the initial weights."""
        prepared, runtime = engine.prepared, engine.runtime
        shape = prepared.data.train.lengths.shape[1], prepared.output_width
        self._row = np.dtype([("key", np.uint64), ("sums", np.float32, shape)])
        kind = [prepared.fingerprint, runtime.backend, runtime.precision, runtime.scaling, *shape]
        folder = prepared.settings.cache_path / "reference" / "-".join(map(str, kind))
        caches = runtime.scaling != "delayed"  # whose numbers depend on the batches that ran before
        self._table = on_first_rank(
            lambda: self._read(folder) if caches else self._indexed([]), engine.groups.control
        )

        # Nothing is read back until the end, so the host builds a step while the device runs the last.
        keys, sums = [], []
        for step in console.track(steps, count, "Getting the reference log-probabilities"):
            for part in filter(None, (step, step.mismatched)):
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

    def __getitem__(self, step: Step) -> Tensor:
        if (places := self._find(step.keys)) is None:
            raise NemoLiteError(
                "These rows were not scored before training changed the weights. "
                "Use a new GPTModule for each run."
            )
        return torch.from_numpy(self._table["sums"][places])

    def _find(self, keys: np.ndarray) -> np.ndarray | None:
        known = self._table["key"]
        places = np.array([bisect.bisect_left(known, key) for key in keys])
        return places if places.max() < len(known) and (known[places] == keys).all() else None

    def _indexed(self, parts: list[np.ndarray]) -> np.ndarray:
        rows = np.concatenate([np.empty(0, self._row), *parts])
        return rows[np.unique(rows["key"], return_index=True)[1]]

    def _read(self, folder: Path) -> np.ndarray:
        parts = []
        for path in sorted(folder.glob("*.npy")):
            try:
                parts.append(np.load(path).astype(self._row, casting="no"))
            except (ValueError, TypeError, EOFError):
                console.warn(f"The cache file {path} is damaged, so its rows are scored again.")
                path.unlink()
        return self._indexed(parts)


def _write(folder: Path, rows: np.ndarray) -> None:
    path = folder / f"{time.time_ns()}-{uuid.uuid4().hex}.npy"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with files.whole_file(path) as draft, draft.open("wb") as file:
            np.save(file, rows)
    except OSError as error:
        console.warn(f"The reference log-probabilities are not cached: {error}.")

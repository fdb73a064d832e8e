"""`nemo-lite bench rank`: time a job of many GPUs on one, before a cluster is booked."""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

import nemo_lite
from nemo_lite.bench.lone_rank import SimulatedLinks
from nemo_lite.bench.measure import Measured
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import Settings
from nemo_lite.support.errors import NemoLiteError

_STEPS, _WARM_UP = 8, 2
# A rank's sums lack the other ranks' shares, so it must hardly learn, and nothing of it may be kept.
_ONLY_TIMING = [
    *("trainer.devices=1", "trainer.num_nodes=1", f"trainer.max_steps={_STEPS}", "model.random_init=true"),
    *("optim.lr=1e-7", "logger=none", "resume=null", "checkpoint.keep_last=0"),
    *(f"checkpoint.{key}=null" for key in ("every_n_steps", "every_n_epochs", "every_minutes", "monitor")),
    *(f"checkpoint.{key}=false" for key in ("background", "weights_only")),
]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "bench rank", description="Run a job's first rank alone with simulated links, and print tokens/s."
    )
    parser.add_argument("overrides", nargs="+", metavar="KEY=VALUE", help="those of nemo-lite train")
    overrides = parser.parse_args(argv).overrides
    settings = parse(nemo_lite.load_config(overrides))
    node_size = _checked_node_size(settings)
    links = SimulatedLinks(node_size)
    links.replace_torchs(node_size * settings.trainer.num_nodes)
    with tempfile.TemporaryDirectory() as scratch, suppress(Measured):
        folders = [f"output_dir={Path(scratch) / 'run'}", f"cache_dir={Path(scratch) / 'cache'}"]
        nemo_lite.train(nemo_lite.load_config(overrides + _ONLY_TIMING + folders), callbacks=[_Clock(links)])


def _checked_node_size(settings: Settings) -> int:
    parallel, devices = settings.parallel, settings.trainer.devices
    if not isinstance(devices, int) or devices * settings.trainer.num_nodes < 2:
        raise NemoLiteError("Give the job's size, such as trainer.devices=8 trainer.num_nodes=2.")
    if settings.is_undecided:
        raise NemoLiteError("In place of auto, give the overrides that `nemo-lite plan` prints.")
    not_simulated = {
        "a pipeline": parallel.pp > 1,
        "CP, except with model.backend=torch": parallel.cp > 1 and settings.model.backend != "torch",
        "parallel.all_reduce=custom": parallel.all_reduce == "custom",
        "a task that generates": settings.task.generates,
    }
    for name, is_asked in not_simulated.items():
        if is_asked:
            raise NemoLiteError(f"One rank cannot simulate {name}.")
    return devices


class _Clock(lightning.Callback):
    """Steps take turns between links that take their time and links that are free."""

    def __init__(self, links: SimulatedLinks) -> None:
        self._links, self._start = links, 0.0
        self._rates: dict[bool, list[float]] = {False: [], True: []}
        self._link_seconds: list[float] = []

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """A token that another TP rank embeds would stay zero here, and all such would meet one expert."""
        if module.prepared.settings.parallel.tp > 1:
            embedding = module.engine.gpt.embedding.word_embeddings
            own = embedding.num_embeddings_per_partition
            embedding.register_forward_pre_hook(lambda _, inputs: inputs[0] % own)

    def on_train_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self._links.are_free, self._links.seconds = trainer.global_step % 2 == 0, 0.0
        self._start = _now(module.device)

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        seconds, prepared = _now(module.device) - self._start, module.prepared
        if trainer.global_step > _WARM_UP:
            tokens = prepared.data.train.lengths[prepared.order.batch(trainer.global_step - 1)].sum()
            self._rates[self._links.are_free].append(tokens / trainer.world_size / seconds)
            self._link_seconds.append(self._links.seconds)
        if trainer.global_step == _STEPS:
            linked, free = (np.median(self._rates[are_free]) for are_free in (False, True))
            on_gpu = module.device.type == "cuda"
            peak = f"; peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if on_gpu else ""
            print(
                f"RESULT simulated rank of {trainer.world_size}: {linked:,.0f} tokens/s a GPU, "
                f"or {free:,.0f} with free links; "
                f"a step's links take {np.median(self._link_seconds):.3g} s{peak}",
                flush=True,
            )
            raise Measured


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()

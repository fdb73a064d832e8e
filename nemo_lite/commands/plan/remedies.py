"""Overrides that make a run fit: the mildest of each kind."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice, product
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from nemo_lite.commands.plan.machine import Machine
from nemo_lite.commands.plan.run import PlannedRun
from nemo_lite.config.conf_folder import CONF_DIR
from nemo_lite.config.parse import parse
from nemo_lite.config.schema import PeftSettings
from nemo_lite.memory.budget import LEAST_TOKENS
from nemo_lite.support.errors import NemoLiteError

Overrides = dict[str, Any]

_NODE_SIZE = 8
_MOST_GPUS = 64
_DOUBLINGS = 2  # This many doublings are tried even beyond _MOST_GPUS.
_MOST_CP = 16
# Beyond this, a rank has so few experts that an uneven load fills it. A pipeline is then tried first.
_USUAL_EP = 64
_RECOMPUTE = ("none", "selective", "full")


@dataclass(frozen=True)
class Remedy:
    kind: str
    overrides: list[str]
    total: int  # bytes


class Search:
    def __init__(self, run: PlannedRun, machine: Machine) -> None:
        self._run, self._machine, self._settings = run, machine, run.prepared.settings
        order = run.prepared.order
        used = np.concatenate(order.covering_batches(run.steps))
        self._longest_row = 0 if run.at_max_length else int(used[run.row_tokens[used].argmax()])
        self._lora = PeftSettings(**OmegaConf.load(CONF_DIR / "peft" / "lora.yaml"))  # type: ignore[arg-type]
        self._sizes = list(self._machine_sizes())
        self.most_gpus = self._sizes[-1][0] * self._sizes[-1][1]

    def remedies(self) -> list[Remedy]:
        here, *larger = self._sizes
        kinds: dict[str, Iterable[Overrides]] = {
            "In this layout": [{}],
            "In another layout": filter(None, self._layouts([here])),
            "On more GPUs": self._layouts(larger),
        }
        if not self._settings.peft.is_lora:
            kinds["With LoRA, which changes the maths"] = (
                {"peft": "lora"} | layout for layout in chain([{}], self._layouts(self._sizes))
            )
        if not self._settings.model.quantize and self._run.runtime.precision != "fp8":
            lora = {} if self._settings.peft.is_lora else {"peft": "lora"}
            kinds["With QLoRA, which changes the maths"] = (
                lora | {"model.quantize": "nf4"} | layout
                for layout in chain([{}], self._layouts(self._sizes))
            )
        firsts = (next(self._fitting(kind, starts), None) for kind, starts in kinds.items())
        return [remedy for remedy in firsts if remedy is not None]

    def _fitting(self, kind: str, starts: Iterable[Overrides]) -> Iterator[Remedy]:
        for start in starts:
            with suppress(NemoLiteError):  # a layout that the model or another key rules out
                # No setting needs less than this, and it is far quicker to work out.
                least = self._changed(start | {"model.recompute": "full"}, plans_budget=False)
                if not self._machine.holds(least.resting_bytes):
                    continue
                if not self._machine.holds((least.at_max_length or least).peak_on([self._longest_row]).total):
                    continue
                dump = partial(least.prepared.settings.model_dump, mode="json")
                parse(OmegaConf.create(dump(exclude_unset=True) | dump(include={"data"})))
                for saving in self._savings():
                    if self._machine.holds(total := self._changed(start | saving).fullest.peak.total):
                        yield Remedy(
                            kind, [f"{key}={value}" for key, value in (start | saving).items()], total
                        )

    def _machine_sizes(self) -> Iterator[tuple[int, int]]:
        """(GPUs on each node, nodes), from this machine upwards."""
        devices, nodes = self._machine.devices, self._settings.trainer.num_nodes
        most = max(_MOST_GPUS, devices * nodes * 2**_DOUBLINGS)
        while devices * nodes <= most:
            yield devices, nodes
            if nodes == 1 and devices < _NODE_SIZE:
                devices = 2 ** devices.bit_length()
            else:
                nodes *= 2

    def _layouts(self, sizes: list[tuple[int, int]]) -> Iterator[Overrides]:
        """On the fewest GPUs first, and there with the fewest that share a replica."""
        now = {f"parallel.{axis}": degree for axis, degree in self._run.layout.degrees.items()}
        now |= {
            "parallel.ep": self._run.layout.ep,
            "parallel.vpp": self._run.layout.vpp,
            "trainer.devices": self._machine.devices,
            "trainer.num_nodes": self._settings.trainer.num_nodes,
        }
        experts, expert_tp = self._run.prepared.architecture.experts, self._run.layout.expert_tp
        for devices, nodes in sizes:
            world = devices * nodes
            divisors = [degree for degree in range(1, world + 1) if world % degree == 0]
            found = []
            tps = [degree for degree in divisors if devices % degree == 0]  # TP stays within a node
            cps = [degree for degree in divisors if degree <= max(_MOST_CP, self._run.layout.cp)]
            for tp, pp, gtp, cp in product(tps, divisors, divisors, cps):
                if world % (replica := tp * pp * gtp * cp) == 0:
                    degrees = {"parallel.tp": tp, "parallel.pp": pp, "parallel.gtp": gtp, "parallel.cp": cp}
                    if pp == 1 or pp * self._run.layout.vpp > self._run.prepared.architecture.depth:
                        degrees["parallel.vpp"] = 1
                    if experts:  # Splitting them never costs memory.
                        degrees["parallel.ep"] = math.gcd(experts.count, world // pp // expert_tp)
                    values = {"trainer.devices": devices, "trainer.num_nodes": nodes} | degrees
                    changes = {key: value for key, value in values.items() if value != now[key]}
                    found.append(((degrees.get("parallel.ep", 1) > _USUAL_EP, replica, cp, gtp, pp), changes))
            yield from (changes for _, changes in sorted(found, key=lambda entry: entry[0]))

    def _savings(self) -> list[Overrides]:
        """Smaller micro-batches and more recomputation, from none to the most."""
        run = self._run.at_max_length or self._run
        by_rows = run.packing.row_budget is not None
        key = "data.micro_batch_size" if by_rows else "data.micro_batch_tokens"
        budget = run.packing.row_budget or run.packing.token_budget
        floor = 1 if by_rows else int(run.row_tokens[self._longest_row])  # a row is never split
        large: list[Overrides] = [{}]
        small: list[Overrides] = []
        while budget > floor:
            budget //= 2
            (large if by_rows or budget >= LEAST_TOKENS else small).append({key: budget})
        stronger = islice(_RECOMPUTE, _RECOMPUTE.index(self._settings.model.recompute) + 1, None)
        modes: list[Overrides] = [{}, *({"model.recompute": mode} for mode in stronger)]
        return [size | mode for sizes in (large, small) for mode in modes for size in sizes]

    @cached_property
    def _with_lora(self) -> PlannedRun:
        """The runs with LoRA derive from this one, and so share its table of tensors."""
        settings = self._settings.model_copy(update={"peft": self._lora})
        return self._run.with_settings(settings, self._machine.devices, None)

    def _changed(self, overrides: Overrides, plans_budget: bool = True) -> PlannedRun:
        settings, run = self._settings, self._with_lora if "peft" in overrides else self._run
        for key, value in overrides.items():
            group, _, name = key.partition(".")
            section = (
                self._lora if key == "peft" else getattr(settings, group).model_copy(update={name: value})
            )
            settings = settings.model_copy(update={group: section})
        devices = overrides.get("trainer.devices", self._machine.devices)
        return run.with_settings(settings, devices, self._machine.memory if plans_budget else None)

"""Overrides that make a run fit: the mildest of each kind."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from omegaconf import OmegaConf

from nemo_lite.commands.plan.machine import Machine
from nemo_lite.commands.plan.ranking import AXES, MOST_CP, USUAL_EP, Choice, splits
from nemo_lite.commands.plan.run import Overrides, PlannedRun
from nemo_lite.config.conf_folder import CONF_DIR
from nemo_lite.config.schema import PeftSettings
from nemo_lite.memory.budget import LEAST_TOKENS
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

_ANOTHER = "In another layout"
_NODE_SIZE = 8
_MOST_GPUS = 64
_DOUBLINGS = 2  # This many doublings are tried even beyond _MOST_GPUS.
_STRONGER: dict[str | int, list[str]] = {"none": ["selective", "full"], "full": []}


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

    def remedies(self, fastest: Choice | None = None) -> list[Remedy]:
        """`fastest` is of the layouts that fit these GPUs. A tighter fit is looked for only without it."""
        here, *larger = self._sizes
        kinds: dict[str, Iterable[Overrides]] = {
            "In this layout": [{}],
            _ANOTHER: filter(None, self._layouts([here])),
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
        known = {}
        if fastest and any(getattr(self._run.layout, axis) != fastest.degree(axis) for axis in AXES):
            known[_ANOTHER] = Remedy(_ANOTHER, fastest.words(self._settings), fastest.peak)
        firsts = (known.get(kind) or next(self._fitting(kind, each), None) for kind, each in kinds.items())
        return [remedy for remedy in firsts if remedy is not None]

    def _fitting(self, kind: str, starts: Iterable[Overrides]) -> Iterator[Remedy]:
        for start in starts:
            with suppress(NemoLiteError):  # a layout that the model or another key rules out
                # No setting needs less than this, and it is far quicker to work out.
                if not self._machine.holds(self._resting(start)):
                    continue
                least = self._changed(start | {"model.recompute": "full"}, plans_budget=False)
                if not self._machine.holds((least.at_max_length or least).peak_on([self._longest_row]).total):
                    continue
                least.check_keys()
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
        """On the fewest GPUs first, and there with a usual EP and the fewest that share a replica."""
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
            found = []
            for split in splits(world, devices, max(MOST_CP, self._run.layout.cp)):
                tp, pp, gtp, cp = split.values()
                degrees = {f"parallel.{axis}": degree for axis, degree in split.items()}
                if pp == 1 or pp * self._run.layout.vpp > self._run.prepared.architecture.depth:
                    degrees["parallel.vpp"] = 1
                if experts:  # Splitting them never costs memory.
                    degrees["parallel.ep"] = math.gcd(experts.count, world // pp // expert_tp)
                values = {"trainer.devices": devices, "trainer.num_nodes": nodes} | degrees
                changes = {key: value for key, value in values.items() if value != now[key]}
                place = (degrees.get("parallel.ep", 1) > USUAL_EP, tp * pp * gtp * cp, cp, gtp, pp)
                found.append((place, changes))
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
        stronger = _STRONGER.get(self._settings.model.recompute, ["full"])
        modes: list[Overrides] = [{}, *({"model.recompute": mode} for mode in stronger)]
        return [size | mode for sizes in (large, small) for mode in modes for size in sizes]

    @cached_property
    def _with_lora(self) -> PlannedRun:
        """The runs with LoRA derive from this one, and so share its table of tensors."""
        return self._run.with_settings({"peft": self._lora})

    @cached_property
    def _with_qlora(self) -> PlannedRun:
        lora = self._run if self._settings.peft.is_lora else self._with_lora
        return lora.with_settings({"model.quantize": "nf4"})

    def _start_of(self, overrides: Overrides) -> PlannedRun:
        if "model.quantize" in overrides:
            return self._with_qlora
        return self._with_lora if "peft" in overrides else self._run

    def _resting(self, overrides: Overrides) -> float:
        degrees = {
            key.removeprefix("parallel."): each for key, each in overrides.items() if "parallel." in key
        }
        world = overrides.get("trainer.devices", self._machine.devices)
        world *= overrides.get("trainer.num_nodes", self._settings.trainer.num_nodes)
        layout = Layout.resolve(self._settings.parallel.model_copy(update=degrees), world)
        return self._start_of(overrides).resting_in(layout)

    def _changed(self, overrides: Overrides, plans_budget: bool = True) -> PlannedRun:
        others = {key: value for key, value in overrides.items() if key != "peft"}
        return self._start_of(overrides).changed(others, self._machine.memory if plans_budget else None)

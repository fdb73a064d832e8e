"""The layouts that fit a machine, the fastest first."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product

import numpy as np

from nemo_lite.commands.plan.links import Links
from nemo_lite.commands.plan.machine import GIB, Machine
from nemo_lite.commands.plan.run import Overrides, PlannedRun
from nemo_lite.commands.plan.speed import Speed
from nemo_lite.config.schema import Settings
from nemo_lite.memory.activations import NotEstimated
from nemo_lite.memory.budget import LEAST_TOKENS, chooses_budget
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.numbers import round_up

AXES = ("tp", "cp", "gtp", "pp", "vpp", "ep")
MOST_CP = 16
# Beyond this, a rank has so few experts that an uneven load fills it.
USUAL_EP = 64
_CHUNKS = [1, 2, 4]
_WORTH_IT = 0.95  # Of the time. A smaller gain would be lost to the recomputation.
_WORKED_OUT, _MOST_TRIED = 8, 150  # Of the layouts in the order of a quick guess: those that fit, and all.


@dataclass(frozen=True)
class Choice:
    overrides: Overrides
    seconds: float  # Of one step.
    peak: int
    budget: int  # The tokens of a micro-batch.

    def degree(self, axis: str) -> int:
        return self.overrides[f"parallel.{axis}"]

    def words(self, settings: Settings) -> list[str]:
        """The overrides that turn a run of `settings` into this one. They name each degree above 1."""
        is_one = {f"parallel.{axis}" for axis in AXES if getattr(settings.parallel, axis) == 1}
        return [f"{key}={value}" for key, value in self.overrides.items() if key not in is_one or value > 1]


def splits(world: int, node_size: int, most_cp: int = MOST_CP) -> Iterator[dict[str, int]]:
    """Each way to split a model over the ranks, apart from its experts. TP stays within a node."""
    divisors = [degree for degree in range(1, world + 1) if world % degree == 0]
    for tp, pp, gtp, cp in product(divisors, repeat=4):
        if node_size % tp == 0 and cp <= most_cp and world % (tp * pp * gtp * cp) == 0:
            yield {"tp": tp, "pp": pp, "gtp": gtp, "cp": cp}


class Ranking:
    def __init__(self, run: PlannedRun, machine: Machine) -> None:
        if run.runtime.backend == "transformers":
            raise NotEstimated("transformers' layers")
        self._run, self._machine, self._one_step = run, machine, run.on_one_step()
        self._sample = run.at_max_length or self._one_step
        links = Links(machine.devices, tuple(run.prepared.settings.parallel.order))
        # The bundled sample says nothing of a job's rows, so their greatest length must do.
        self.is_at_max_length = run.prepared.settings.data.train is None and run.at_max_length is not None
        timed, steps = (self._sample, 1) if self.is_at_max_length else (run, run.steps)
        self.speed = Speed(timed.prepared, run.runtime, links, steps)

    def seconds(self, run: PlannedRun) -> float:
        run = (self.is_at_max_length and run.at_max_length) or run
        model, loads = run.prepared.settings.model, self.speed.loads(run.packing)
        free = max(self._room - run.resting_in(run.layout), GIB)
        return float(np.mean([self.speed.seconds(run.layout, load, model, free) for load in loads]))

    def choices(self, kept: dict[str, int], keeps_recompute: bool) -> list[Choice]:
        """All have the `kept` degrees. Each recomputes as few layers as fit, or as the run does."""
        guessed = sorted(self._layouts(kept), key=lambda layout: self._guess(layout, keeps_recompute))
        tried = (self._worked_out(self._sample, each, keeps_recompute) for each in guessed[:_MOST_TRIED])
        found = list(islice(filter(None, tried), _WORKED_OUT))
        found = found if keeps_recompute else list(map(self._with_larger_micro_batches, found))
        found.sort(key=lambda choice: choice.seconds)
        while found:  # A run may take the first, so that one must fit every step, and not only the sample.
            least = found[0].overrides.get("model.recompute", "none")
            tokens = found[0].overrides.get("data.micro_batch_tokens", 0)
            first = self._worked_out(self._run, self._layout_of(found[0]), keeps_recompute, least, tokens)
            if first is not None:
                return [first, *found[1:]]
            del found[0]
        return []

    def _with_larger_micro_batches(self, choice: Choice) -> Choice:
        """Where the device waits for the host, recomputing more layers to make room for them can pay."""
        run, layout = self._sample, self._layout_of(choice)
        if not chooses_budget(run.prepared.settings, run.runtime):
            return choice
        now = max(choice.budget // run.longest_row, 1) * run.longest_row
        tokens, model = round_up(2 * now, 1024), run.prepared.settings.model
        before, after = (
            self.speed.seconds(layout, self.speed.even_load(layout, each), model, GIB)
            for each in (now, tokens)
        )
        if after > _WORTH_IT * before:
            return choice
        larger = self._worked_out(run, layout, False, choice.overrides["model.recompute"], tokens)
        return larger if larger and larger.seconds < choice.seconds else choice

    def _layout_of(self, choice: Choice) -> Layout:
        return self._layout({axis: choice.degree(axis) for axis in AXES})

    def _layout(self, degrees: dict[str, int]) -> Layout:
        parallel = self._run.prepared.settings.parallel
        return Layout.resolve(parallel.model_copy(update=degrees), self._run.layout.world_size)

    def _layouts(self, kept: dict[str, int]) -> Iterator[Layout]:
        run, world = self._run, self._run.layout.world_size
        experts, depth = run.prepared.architecture.experts, run.prepared.architecture.depth
        eps = [ep for ep in range(1, USUAL_EP + 1) if experts.count % ep == 0] if experts else [1]
        chunks, eps = [kept["vpp"]] if "vpp" in kept else _CHUNKS, [kept["ep"]] if "ep" in kept else eps
        for split, vpp, ep in product(splits(world, self._machine.devices), chunks, eps):
            if all(kept.get(axis, degree) == degree for axis, degree in split.items()):
                with suppress(NemoLiteError):
                    layout = self._layout(split | {"vpp": vpp, "ep": ep})
                    if run.resting_in(layout) < self._room and layout.pp * vpp <= depth:
                        yield layout

    @property
    def _room(self) -> float:
        return self._machine.room(self._run.layout.world_size)

    def _guess(self, layout: Layout, keeps_recompute: bool) -> float:
        """The seconds of a step, with only a rough count of the activations."""
        run, model = self._run, self._run.prepared.settings.model
        depth, layer = run.prepared.architecture.depth, self.speed.layer
        per_token = 2 * depth * layer.values / (layout.tp * layout.cp)
        free = self._room - run.resting_in(layout)
        fitting = free / per_token
        least = max(self._sample.longest_row, run.prepared.settings.data.micro_batch_tokens or LEAST_TOKENS)
        budget = min(max(fitting, least), run.runtime.saturating_tokens(run.prepared.architecture, layout))
        if not keeps_recompute:
            model = model.model_copy(
                update={"recompute": math.ceil(max(1 - fitting / least, 0) * depth / layout.pp)}
            )
        return self.speed.seconds(layout, self.speed.even_load(layout, budget), model, free)

    def _worked_out(
        self,
        run: PlannedRun,
        layout: Layout,
        keeps_recompute: bool,
        least: str | int = "none",
        tokens: int = 0,
    ) -> Choice | None:
        """It recomputes the `least` layers or more. With `tokens`, its micro-batches have that size."""
        overrides: Overrides = {f"parallel.{axis}": getattr(layout, axis) for axis in AXES}
        overrides |= {"data.micro_batch_tokens": tokens} if tokens else {}
        smallest = chooses_budget(run.prepared.settings, run.runtime) and not tokens
        trial = overrides | ({"data.micro_batch_tokens": LEAST_TOKENS} if smallest else {})

        def fits(recompute: Overrides) -> bool:
            return run.changed(trial | recompute, None).fullest.peak.total <= self._room

        try:
            layers = math.ceil(run.prepared.architecture.depth / layout.pp)
            counts: list[Overrides] = [{}]
            if not keeps_recompute:
                values = ["none", *range(1, layers), "full"]
                counts = [{"model.recompute": value} for value in values[values.index(least) :]]
            if not fits(counts[0]):
                if len(counts) == 1 or not fits(counts[-1]):
                    return None
                counts = counts[bisect_left(counts, True, 1, len(counts) - 1, key=fits) :]
            planned = run.changed(overrides | counts[0], self._machine.memory)
            if planned.fullest.peak.total > self._room:  # A run's own budget leaves less free on a small GPU.
                overrides, planned = trial, run.changed(trial | counts[0], None)
            planned.check_keys()
        except NemoLiteError:  # The model or another key rules the layout out.
            return None
        timed = planned
        if run is self._run.at_max_length and not self.is_at_max_length:  # Real rows decide the budget.
            timed = self._one_step.changed(overrides | counts[0], self._machine.memory)
        return Choice(
            overrides | counts[0],
            self.seconds(timed),
            planned.fullest.peak.total,
            planned.packing.token_budget,
        )

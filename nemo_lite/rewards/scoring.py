"""A run's rewards, and how the ranks share their work."""

import asyncio
import inspect
import math
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from nemo_lite.config.rewards import BUILT_IN, reward_entries
from nemo_lite.config.schema import Settings
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.rewards.arrivals import Arrivals
from nemo_lite.rewards.built_in import BuiltIn
from nemo_lite.rewards.functions import Call, Function, environment_reward, name_of
from nemo_lite.rewards.groups import Group, RewardFailed, Scores
from nemo_lite.rewards.models import RewardModel
from nemo_lite.rewards.timeouts import TimedOut, event_loop, outcome_of, time_limit
from nemo_lite.support.errors import NemoLiteError, Preempted
from nemo_lite.support.threads import NO_CAPTURE

_MOST_AWAITED = 1024  # Completions that async functions work on at once, on each rank.


@dataclass(frozen=True)
class Rewards:
    """The supervising process makes and checks them. They then travel to the ranks."""

    weights: dict[str, float]
    functions: list[Function | BuiltIn]
    models: list[RewardModel]
    timeout: float
    columns: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Settings, functions: Sequence[Callable[..., Any]] = ()) -> "Rewards":
        if not isinstance(functions, list | tuple) or not all(map(callable, functions)):
            raise NemoLiteError("The argument `rewards` is a list of functions. Names go into the config.")
        entries = reward_entries(settings)
        weights = {entry.key: entry.weight for entry in entries}
        ours: list[Function | BuiltIn] = [
            BuiltIn.of(entry, settings)
            if entry.function in BUILT_IN
            else Function(entry.key, entry.function, entry.options)
            for entry in entries
            if entry.function
        ]
        for function in functions:
            ours.append(Function(_free_key(name_of(function), weights), function))
            weights[ours[-1].key] = 1.0
        for each in ours:
            each.missing_columns(())  # This imports the function, and checks its options.
        models = [RewardModel.of(entry, settings) for entry in entries if entry.model]
        return cls(weights, ours, models, settings.task.reward_timeout)

    def __bool__(self) -> bool:
        return bool(self.weights)

    def for_rows(self, key: str, rows: Iterable[dict[str, Any]]) -> "Rewards":
        """Check the columns of each row of the data `key`. A row that lacks one then gives None for it."""
        is_filled: dict[str, bool] = {}
        for row in rows:
            is_filled |= {name: is_filled.get(name) or value is not None for name, value in row.items()}
        columns = [name for name in is_filled if is_filled[name]]
        for function in self.functions:
            if missing := function.missing_columns(columns):
                what = "an answer, or a column named solution" if "solution" in missing else missing[0]
                hint = " +data.columns.response=COLUMN makes one the answer." * ("solution" in missing)
                raise NemoLiteError(
                    f"rewards.{function.key} ({function.label}) needs {what}, which no row of {key} has. "
                    f"The rows have {', '.join(columns) or 'only a prompt'}.{hint * bool(columns)}"
                )
        return replace(self, columns=tuple(dict.fromkeys([*self.columns, *is_filled])))

    def score(
        self,
        finished: Iterator[tuple[int, Group]],
        control: dist.ProcessGroup,
        device: torch.device,
        global_step: int = 0,
        max_steps: int = 0,
    ) -> Scores:
        """Every rank calls it. `finished` gives every rank each group once, and runs on another thread."""
        share = _Share(self, {"global_step": global_step, "max_steps": max_steps})
        with Arrivals(finished, control, device, keeps_all=bool(self.models)) as arrivals:
            share.score(arrivals)
        found = _Found.joined(gather_objects(share.found, control))
        if found.failure:
            raise RewardFailed(found.failure)
        for model in self.models:
            try:
                found.values[model.key] |= model.score(arrivals.groups, control, device)
            except NemoLiteError as error:  # All ranks read the same tokens and scores, so all get here.
                if isinstance(error, Preempted):
                    raise
                raise RewardFailed(f"The reward {model.key} ({model.label}) failed. {error}") from None
        weights = self.weights | dict.fromkeys(sorted(found.values.keys() - self.weights.keys()), 1.0)
        return found.as_scores(weights, dict(sorted(arrivals.sizes.items())))


@dataclass
class _Found:
    """What one rank's functions have given, or all ranks'."""

    values: dict[str, dict[int, list[float]]] = field(default_factory=partial(defaultdict, dict))
    metrics: list[tuple[str, float, int]] = field(default_factory=list)  # A call's mean, and its size.
    extras: dict[tuple[int, int], dict[str, Any]] = field(default_factory=partial(defaultdict, dict))
    failure: str | None = None

    def add(self, key: str, call: Call, result: Any) -> None:
        for (index, _), value in zip(call.samples, call.checked(result), strict=True):
            self.values[key].setdefault(index, []).append(value)
        for name, logged in call.metrics.items():
            if finite := list(filter(math.isfinite, logged)):
                self.metrics.append((name, math.fsum(finite) / len(finite), len(call.samples)))
        for column, values in call.extras.items():
            for sample, value in zip(call.samples, values, strict=True):
                self.extras[sample][column] = value

    @classmethod
    def joined(cls, parts: list["_Found"]) -> "_Found":
        whole = cls()
        for part in parts:
            for key, values in part.values.items():
                whole.values[key] |= values
            whole.metrics += part.metrics
            whole.extras |= part.extras
            whole.failure = whole.failure or part.failure
        return whole

    def as_scores(self, weights: dict[str, float], sizes: dict[int, int]) -> Scores:
        values = {index: np.full((size, len(weights)), np.nan) for index, size in sizes.items()}
        for column, key in enumerate(weights):
            for index, theirs in self.values[key].items():
                values[index][:, column] = theirs
        # A call counts for its completions, so that a mean does not depend on how they were batched.
        logged: dict[str, list[float]] = defaultdict(list)
        for name, mean, size in self.metrics:
            logged[name] += [mean] * size
        metrics = {name: math.fsum(means) / len(means) for name, means in sorted(logged.items())}
        extras = {index: [self.extras[index, each] for each in range(size)] for index, size in sizes.items()}
        return Scores(weights, values, metrics, extras)


class _Share:
    """This rank's calls. Plain functions run on this thread, as many set signal handlers."""

    def __init__(self, rewards: Rewards, state: dict[str, int]) -> None:
        self.rewards, self.state, self.found = rewards, state, _Found()
        self._awaited: deque[tuple[Function | BuiltIn, Call, Future[Any]]] = deque()

    def score(self, batches: Iterable[dict[int, Group]]) -> None:
        try:
            for groups in batches:
                functions = self.rewards.functions + self._of_environments(groups.values())
                for function in sorted(functions, key=lambda each: not each.is_async):
                    self._call(function, Call(groups, self.rewards.columns, self.state))
                self._await_all_but(_MOST_AWAITED)
            self._await_all_but(0)
        except RewardFailed as failure:
            self.found.failure = str(failure)
        finally:
            for _, _, future in self._awaited:
                future.cancel()

    def _of_environments(self, groups: Collection[Group]) -> list[Function | BuiltIn]:
        environments = [each for group in groups for each in group.environments or ()]
        kinds = dict.fromkeys(type(each.instance) for each in environments)
        threads = {id(each.instance): each.thread for each in environments}
        return [
            Function(_free_key(kind.__name__, self.rewards.weights), environment_reward(kind, threads))
            for kind in kinds
            if hasattr(kind, "get_reward")
        ]

    def _call(self, function: Function | BuiltIn, call: Call) -> None:
        timeout = self.rewards.timeout
        with self._blaming(function):
            # `math` has a limit for each answer, so that no model can stop a run with what it writes.
            if isinstance(function, BuiltIn):
                result = function(call)
            else:
                with NO_CAPTURE, time_limit(timeout):
                    result = function(call)
            if inspect.isawaitable(result):
                future = asyncio.run_coroutine_threadsafe(outcome_of(result, timeout), event_loop())
                self._awaited.append((function, call, future))
            else:
                self.found.add(function.key, call, result)

    def _await_all_but(self, completions: int) -> None:
        while self._awaited and (
            self._awaited[0][2].done() or sum(len(call.samples) for _, call, _ in self._awaited) > completions
        ):
            function, call, future = self._awaited[0]
            with self._blaming(function):
                try:  # A function that blocks the loop also blocks the loop's own timeout.
                    result = future.result(self.rewards.timeout)
                except TimeoutError:
                    raise TimedOut from None
                if isinstance(result, BaseException):
                    raise result
                self.found.add(function.key, call, result)
            self._awaited.popleft()

    @contextmanager
    def _blaming(self, function: Function | BuiltIn) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, Preempted):  # A signal's handler raises these, wherever this thread is.
            raise
        except BaseException as error:
            cause = _cause(error, self.rewards.timeout)
            raise RewardFailed(f"The reward {function.key} ({function.label}) failed. {cause}") from None


def _cause(error: BaseException, timeout: float) -> str:
    if isinstance(error, TimedOut):
        return f"A call took more than task.reward_timeout={timeout:g} seconds."
    if isinstance(error, NemoLiteError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if not Path(each.filename).is_relative_to(Path(__file__).parent)]
    theirs = [each for each in theirs if not each.filename.endswith("contextlib.py")]
    place = f" ({theirs[0].filename}, line {theirs[0].lineno})" if theirs else ""
    return f"It raised {type(error).__name__}: {error}{place}."


def _free_key(name: str, taken: Collection[str]) -> str:
    names = (f"{name}_{number}" if number > 1 else name for number in range(1, len(taken) + 2))
    return next(each for each in names if each not in taken)

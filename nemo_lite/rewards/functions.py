"""A user's reward function, called with the keywords that TRL gives it."""

import asyncio
import inspect
import json
import math
import re
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from nemo_lite.rewards.groups import Group
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.imports import imported
from nemo_lite.support.threads import OwnThread

_KEYWORDS = (
    *("prompts", "completions", "completion_ids", "environments"),
    *("trainer_state", "log_metric", "log_extra"),
)
_OUR_METRIC = re.compile(
    r"step|loss|lr|grad_norm|tokens_per_s|kl|entropy|reward|reward_std|frac_reward_zero_std|pass_at_k"
    r"|(rewards|completions|tools|sampling|clip_ratio)/.*"
)


@dataclass
class Call:
    """Whole groups that one reward scores at once, and what it logs meanwhile."""

    groups: dict[int, Group]
    columns: Collection[str]  # Those of all rows, as the rows of this call may lack some.
    state: dict[str, Any]
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    @cached_property
    def samples(self) -> list[tuple[int, int]]:
        """Each completion's group, and its place there."""
        return [(index, each) for index, group in self.groups.items() for each in range(len(group.is_cut))]

    def keywords(self) -> dict[str, Any]:
        """They are copies, as a function may edit what it is given."""
        samples = [(self.groups[index], sample) for index, sample in self.samples]
        names = dict.fromkeys([*self.columns, *(name for group, _ in samples for name in group.columns)])
        keywords: dict[str, Any] = {
            name: [deepcopy(group.columns.get(name)) for group, _ in samples] for name in names
        }
        if any(group.environments for group in self.groups.values()):
            keywords["environments"] = [
                group.environments[sample].instance if group.environments else None
                for group, sample in samples
            ]
        return keywords | {
            "prompts": [deepcopy(group.prompts[sample]) for group, sample in samples],
            "completions": [deepcopy(group.completions[sample]) for group, sample in samples],
            "completion_ids": [list(group.completion_ids[sample]) for group, sample in samples],
            "trainer_state": SimpleNamespace(**self.state),
            "log_metric": self.log_metric,
            "log_extra": self.log_extra,
        }

    def log_metric(self, name: str, value: float) -> None:
        name = f"logged/{name}" if _OUR_METRIC.fullmatch(str(name)) else str(name)
        self.metrics.setdefault(name, []).append(float(value))

    def log_extra(self, column: str, values: Any) -> None:
        """The values go to other ranks and into a JSON file, so they are made plain here."""
        plain = json.dumps(list(values), default=lambda each: getattr(each, "tolist", each.__str__)())
        self.extras.setdefault(str(column), []).extend(json.loads(plain))

    def checked(self, result: Any) -> list[float]:
        """The function's result as numbers, with NaN for None."""
        count = len(self.samples)
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple):
            raise NemoLiteError(f"It returned {result!r:.80}, and not a list of {count} numbers.")
        if len(result) != count:
            raise NemoLiteError(f"It returned {len(result)} values for {count} completions.")
        for value in result:
            if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
                raise NemoLiteError(f"It returned {value!r:.80}. A score is a finite number, or None.")
        for column, values in self.extras.items():
            if len(values) != count:
                raise NemoLiteError(f"It logged {len(values)} values of {column} for {count} completions.")
        return [math.nan if value is None else float(value) for value in result]


@dataclass
class Function:
    key: str
    target: str | Callable[..., Any]  # Each rank imports a path by itself, so what it names need not pickle.
    options: dict[str, Any] = field(default_factory=dict)

    def __reduce__(self) -> Any:
        return Function, (self.key, self.target, self.options)

    @property
    def label(self) -> str:
        return self.target if isinstance(self.target, str) else name_of(self.target)

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self._bound[0], type(self._bound[0]).__call__)))

    def missing_columns(self, columns: Collection[str]) -> list[str]:
        function, options = self._bound
        return [name for name in _required(function) if name not in (*_KEYWORDS, *options, *columns)]

    def __call__(self, call: Call) -> Any:
        function, options = self._bound
        keywords = call.keywords() | deepcopy(options)
        if (accepted := _accepted(function)) is not None:
            keywords = {name: value for name, value in keywords.items() if name in accepted}
        return function(**keywords)

    @cached_property
    def _bound(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """The function, and the options that each call passes to it."""
        function, options = self._imported(), self.options
        if taken := [name for name in options if name in _KEYWORDS]:
            raise NemoLiteError(f"rewards.{self.key}.{taken[0]} cannot be set, as each call passes it.")
        if (accepted := _accepted(function)) is not None:
            check_options(self.key, self.label, options, [name for name in accepted if name not in _KEYWORDS])
        if inspect.isclass(function) or (accepted is not None and not {*accepted} & {*_KEYWORDS}):
            # It takes no completions, so it makes the function, as TRL's `get_cosine_scaled_reward` does.
            try:
                function, options = function(**options), {}
            except Exception as error:
                raise self._refusal(
                    f"takes no `completions`, and cannot be called to make a function that does "
                    f"({type(error).__name__}: {error})"
                ) from None
        if not callable(function):
            raise self._refusal("takes no `completions`, and returns no function that does")
        if any(each.kind is each.POSITIONAL_ONLY for each in inspect.signature(function).parameters.values()):
            raise self._refusal("takes arguments by position, and a reward is called with keywords")
        return function, options

    def _imported(self) -> Any:
        function = imported(f"rewards.{self.key}", self.target, "module.function")
        if isinstance(function, nn.Module) and hasattr(function, "save_pretrained"):
            raise self._refusal(f"is a model. Name its folder: '+rewards.{self.key}={{model:FOLDER}}'")
        try:
            inspect.signature(function)
        except (TypeError, ValueError):
            raise self._refusal(f"is a {type(function).__name__}, not a Python function") from None
        return function

    def _refusal(self, problem: str) -> NemoLiteError:
        return NemoLiteError(f"rewards.{self.key}: {self.label} {problem}.")


def name_of(function: Any) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def check_options(key: str, label: str, options: Collection[str], accepted: Collection[str]) -> None:
    if unknown := [name for name in options if name not in accepted]:
        takes = ", ".join(accepted) or "no options"
        raise NemoLiteError(f"rewards.{key}.{unknown[0]} is not an option of {label}, which takes {takes}.")


def environment_reward(kind: Any, threads: dict[int, OwnThread]) -> Callable[..., Any]:
    """As in TRL, an environment's `get_reward` scores only the completions of its own class.

    `threads` has each environment's, by its id.
    """

    def get_reward(environments: list[Any]) -> list[Any]:
        calls = [
            threads[id(each)].submit(each.get_reward) if type(each) is kind else None for each in environments
        ]
        return [call and call.result() for call in calls]

    async def await_reward(environments: list[Any]) -> list[Any]:
        async def one(environment: Any) -> Any:
            return await environment.get_reward() if type(environment) is kind else None

        return await asyncio.gather(*map(one, environments))

    function = await_reward if inspect.iscoroutinefunction(kind.get_reward) else get_reward
    function.__name__ = f"{kind.__name__}.get_reward"
    return function


def _accepted(function: Any) -> list[str] | None:
    """The keywords that it takes, or None if it takes any."""
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL]


def _required(function: Any) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty]

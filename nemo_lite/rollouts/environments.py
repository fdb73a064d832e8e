"""A run's tools, and its environments: objects with a state, whose public methods are tools too."""

import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from nemo_lite.data.values import RowFault
from nemo_lite.rewards import Environment
from nemo_lite.rollouts.tools import schemas_of
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.imports import imported
from nemo_lite.support.threads import OwnThread

_COLUMN = "environment"  # With several environments, it names a row's.


@dataclass(frozen=True)
class Toolkit:
    """The supervising process makes and checks it. An environment's name is None if it is the only one."""

    tools: list[Any]  # Each rank imports a path by itself, so what it names need not pickle.
    environment: Any
    schemas: dict[str | None, list[dict[str, Any]]]  # By environment.
    has_reward: bool
    _idle: dict[str | None, list[Environment]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def of(cls, tools: Sequence[Any], environment: Any) -> "Toolkit | None":
        if not tools and environment is None:
            return None
        functions = [imported("task.tools", each) for each in tools]
        schemas: dict[str | None, Any] = {None: schemas_of("task.tools", functions)}
        kinds = {name: _class_of(factory) for name, factory in _factories(environment).items()}
        if kinds:
            methods = {
                name: [getattr(kind, each) for each in _tool_names(kind)] for name, kind in kinds.items()
            }
            schemas = {name: schemas_of("task.environment", functions + methods[name]) for name in kinds}
        has_reward = any(hasattr(kind, "get_reward") for kind in kinds.values())
        return cls(list(tools), environment, schemas, has_reward)

    def name_for(self, row: dict[str, Any]) -> str | None:
        if None in self.schemas:
            return None
        if (name := row.get(_COLUMN)) not in list(self.schemas):
            raise RowFault(
                f"its {_COLUMN} is {name!r}, and must be one of {', '.join(map(str, self.schemas))}"
            )
        return name

    def start(self, row: dict[str, Any], seed: tuple[int, ...], timeout: float) -> tuple[Environment, str]:
        """An environment that is reset for the row, and the text that it adds to the prompt."""
        name = self.name_for(row)
        if idle := self._idle[name]:
            environment = idle.pop()
        else:
            thread = OwnThread()
            environment = Environment(_result(thread, _factories(self.environment)[name], timeout), thread)
        columns = {key: deepcopy(row[key]) for key in row if name is None or key != _COLUMN}
        with _seeded(seed):
            text = _result(environment.thread, partial(environment.instance.reset, **columns), timeout)
        if not isinstance(text, str | None):
            raise TypeError(f"reset must return a text or None, not {type(text).__name__}")
        return environment, text or ""

    def give_back(self, environment: Environment, row: dict[str, Any]) -> None:
        self._idle[self.name_for(row)].append(environment)

    def functions(self, environment: Environment | None) -> list[Callable[..., Any]]:
        functions = [imported("task.tools", each) for each in self.tools]
        if environment is None:
            return functions
        return functions + [
            getattr(environment.instance, name) for name in _tool_names(type(environment.instance))
        ]


def _result(thread: OwnThread, call: Callable[[], Any], timeout: float) -> Any:
    if not wait([future := thread.submit(call)], timeout).done:
        raise TimeoutError(f"starting it took more than task.reward_timeout={timeout:g} seconds")
    return future.result()


def _factories(environment: Any) -> dict[str | None, Any]:
    found = imported("task.environment", environment)
    return {} if found is None else found if isinstance(found, dict) else {None: found}


def _class_of(factory: Any) -> type:
    try:
        kind = factory if isinstance(factory, type) else type(factory())
    except Exception as error:  # The factory's own code may raise anything.
        raise NemoLiteError(
            "task.environment must be a class or a function that makes an environment, or a dict of them. "
            f"Calling it raised {type(error).__name__}: {error}"
        ) from None
    if not callable(getattr(kind, "reset", None)) or inspect.iscoroutinefunction(kind.reset):  # type: ignore[attr-defined]
        raise NemoLiteError(f"task.environment: {kind.__name__} needs a plain method reset(self, **row).")
    return kind


def _tool_names(kind: type) -> list[str]:
    names = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
    return [name for name in names if name not in ("reset", "get_reward") and not name.startswith("_")]


@contextmanager
def _seeded(seed: tuple[int, ...]) -> Iterator[None]:
    """A `reset` that draws from `random` or NumPy then draws the same in any layout, and after a resume."""
    before = random.getstate(), np.random.get_state()
    random.seed(repr(seed))
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])

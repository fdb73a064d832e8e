"""The rewards that a name picks. Each scores one completion, and its keyword arguments are its options."""

import importlib.util
import inspect
import json
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError, create_model

from nemo_lite.config.messages import validation_message
from nemo_lite.config.rewards import RewardEntry
from nemo_lite.config.schema import Count, Number, Settings, Whole
from nemo_lite.data.prompts import has_answer, is_exact_match
from nemo_lite.data.replies import ReplyParser
from nemo_lite.data.rows import tools
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.values import RowFault
from nemo_lite.rewards.functions import Call, check_options
from nemo_lite.rewards.groups import Group
from nemo_lite.rewards.math_grader import grade
from nemo_lite.support.errors import NemoLiteError

# A model can be taught to think in tags that its chat template knows nothing of.
_THOUGHTS = ReplyParser(calls=(), has_parts=False, has_bare_calls=False)
_OVERLONG_SHARE = 5  # DAPO (arXiv 2503.14476) fades the reward over the last fifth of the length.


def math(group: Group, sample: int) -> float | None:
    """1 if the final answer equals the solution's. None if the solution has no answer that can be read."""
    solution = _solution(group) or _solution(group, "answer")
    return grade(solution["content"], _reply(group, sample)["content"]) if solution else None


def exact_match(group: Group, sample: int) -> float | None:
    solution = _solution(group)
    return float(is_exact_match(_reply(group, sample), solution)) if solution else None


def think_format(group: Group, sample: int) -> float:
    """1 for a single thought that is closed, and then an answer."""
    reply = _reply(group, sample)
    thought = reply.get("reasoning_content", "")
    has_more_tags = any(tag in thought + reply["content"] for tags in _THOUGHTS.thoughts for tag in tags)
    return float(bool(thought) and has_answer(reply) and not has_more_tags)


def overlong(group: Group, sample: int, *, max_length: Count, buffer: Whole | None = None) -> float:
    """It falls from 0 to -1 over the last `buffer` tokens. A completion that was cut off gets -1."""
    room = max_length - len(group.completion_ids[sample])
    buffer = max_length // _OVERLONG_SHARE if buffer is None else buffer
    if group.is_cut[sample] or room < 0:
        return -1.0
    return 0.0 if room >= buffer else room / buffer - 1


def tool_calls(group: Group, sample: int, *, names_only: Number = 0.0) -> float | None:
    """1 for the solution's calls, in any order, and `names_only` if their arguments are wrong."""
    if (solution := _solution(group)) is None:
        return None
    expected = solution.get("tool_calls") or _calls_in(solution["content"])
    made = [call for turn in group.turns(sample) for call in turn.get("tool_calls") or ()]
    if not expected and group.is_cut[sample]:  # It may have been on its way to a call.
        return 0.0
    wanted, found = (Counter(map(_name_and_arguments, calls)) for calls in (expected, made))
    if wanted == found:
        return 1.0
    names = [sorted(name for name, _ in calls.elements()) for calls in (wanted, found)]
    return names_only if names[0] == names[1] else 0.0


def _reply(group: Group, sample: int) -> Message:
    """The last answer. A text prompt may have opened its thought."""
    answers = [turn for turn in group.turns(sample) if turn["role"] == "assistant"]
    reply = answers[-1] | {"content": answers[-1].get("content") or ""}
    if "reasoning_content" in reply:
        return reply
    prompt = group.prompts[sample]
    return reply | _THOUGHTS.parse(reply["content"], prompt if isinstance(prompt, str) else "")


def _solution(group: Group, column: str = "solution") -> Message | None:
    """A column may hold a text, a number, a message, a conversation or calls."""
    solution = group.columns.get(column)
    if solution is None or solution == "":
        return None
    if is_conversation(solution) and "role" in solution[0]:
        solution = solution[-1]
    if isinstance(solution, dict) and solution.keys() & {"content", "tool_calls"}:
        calls = {"tool_calls": tools.tool_calls(solution["tool_calls"])} if solution.get("tool_calls") else {}
        return _THOUGHTS.parse(solution.get("content") or "") | calls
    return _THOUGHTS.parse(solution if isinstance(solution, str) else json.dumps(solution))


def _calls_in(text: str) -> list[dict[str, Any]]:
    """The calls of a solution that has them as JSON, or in some template's markup."""
    with suppress(ValueError, RowFault):
        return tools.tool_calls(json.loads(text))
    return ReplyParser().parse(text).get("tool_calls", [])


def _name_and_arguments(call: dict[str, Any]) -> tuple[str, str]:
    """3 and 3.0 are the same argument, but 1 and true are not."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    arguments = json.loads(json.dumps(call["function"]["arguments"]), parse_float=number)
    return call["function"]["name"], json.dumps(arguments, sort_keys=True)


_FUNCTIONS: dict[str, Callable[..., float | None]] = {
    each.__name__: each for each in (math, exact_match, think_format, overlong, tool_calls)
}


@dataclass(frozen=True)
class BuiltIn:
    key: str
    label: str
    options: dict[str, Any]
    is_async = False

    @classmethod
    def of(cls, entry: RewardEntry, settings: Settings) -> "BuiltIn":
        name = str(entry.function)
        if name == "math" and importlib.util.find_spec("math_verify") is None:
            raise NemoLiteError(f"rewards.{entry.key} needs math-verify: install the `math-verify` extra.")
        fields: dict[str, Any] = {
            each.name: (each.annotation, ... if each.default is each.empty else each.default)
            for each in inspect.signature(_FUNCTIONS[name]).parameters.values()
            if each.kind is each.KEYWORD_ONLY
        }
        check_options(entry.key, name, entry.options, fields)
        given = {"max_length": settings.generate.max_new_tokens} | entry.options
        try:
            return cls(entry.key, name, create_model(name, **fields)(**given).model_dump())
        except ValidationError as error:
            raise NemoLiteError(validation_message(error, f"rewards.{entry.key}.")) from None

    def missing_columns(self, columns: Collection[str]) -> list[str]:
        has_solution = "solution" in columns or (self.label == "math" and "answer" in columns)
        return [] if has_solution or self.label in ("think_format", "overlong") else ["solution"]

    def __call__(self, call: Call) -> list[float | None]:
        score = _FUNCTIONS[self.label]
        return [score(call.groups[index], sample, **self.options) for index, sample in call.samples]

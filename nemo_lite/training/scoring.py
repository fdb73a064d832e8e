"""What judges a run's replies, and what they may call: the config's, and those that are passed in Python."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_lite.config.rewards import reward_entries
from nemo_lite.config.schema import Settings
from nemo_lite.data.prepare import PreparedData
from nemo_lite.data.prompts import Prompter, Question
from nemo_lite.data.rows.conversations import is_conversation
from nemo_lite.data.tokens.dropped import check_writes_tools
from nemo_lite.data.values import RowFault, at
from nemo_lite.rewards import Rewards
from nemo_lite.rollouts.environments import Toolkit
from nemo_lite.rollouts.sample_reward import digits
from nemo_lite.rollouts.tools import check_template
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class Functions:
    """The arguments of `train` that a config cannot hold."""

    rewards: Sequence[Callable[..., Any]] = ()
    tools: Sequence[Callable[..., Any]] = ()
    environment: Any = None


@dataclass(frozen=True)
class Scoring:
    rewards: Rewards
    toolkit: Toolkit | None
    is_bundled: bool

    @classmethod
    def of(
        cls, settings: Settings, given: Functions, data: PreparedData, prompter: Callable[[], Prompter]
    ) -> "Scoring":
        task, is_grpo = settings.task, settings.task.name == "grpo"
        if not isinstance(given.tools, list | tuple):
            raise NemoLiteError("The argument `tools` is a list of functions.")
        if not is_grpo and (given.tools or given.environment is not None):
            raise NemoLiteError(f"Tools and environments are for task=grpo, not task={task.name}.")
        if task.environment and given.environment is not None:
            raise NemoLiteError("Give either task.environment or the argument `environment`, not both.")
        toolkit = Toolkit.of([*task.tools, *given.tools], task.environment or given.environment)
        if task.max_turns and toolkit is None:
            raise NemoLiteError("task.max_turns has no effect without task.tools or task.environment.")
        is_scored = bool(given.rewards or reward_entries(settings) or (toolkit and toolkit.has_reward))
        is_bundled = is_grpo and not is_scored and not settings.data.train and data.train is not data.test
        if is_grpo and not (is_scored or is_bundled):
            raise NemoLiteError(
                "task=grpo needs a reward, such as rewards=[math] or +rewards.mine=my_module.my_function."
            )
        rewards = Rewards.of(settings, [digits] if is_bundled else given.rewards)
        for schemas in filter(None, toolkit.schemas.values() if toolkit else ()):
            check_template(prompter(), schemas)
        splits = {"train": data.train if is_grpo else None, "val": data.val, "test": data.test}
        for split, examples in splits.items():
            if examples is not None and (rewards or toolkit):
                assert data.rows_of is not None
                columns = _checked_columns(
                    data.rows_of(split), set(examples.source_rows), prompter(), toolkit
                )
                rewards = rewards.for_rows(f"data.{split}", columns)
        return cls(rewards, toolkit, is_bundled)


def _checked_columns(rows: Any, used: set[int], prompter: Prompter, toolkit: Toolkit | None) -> Any:
    """A row that no reply can follow must not end the run hours in."""
    for index, row in enumerate(rows.with_faults()):  # Reading them one by one takes several times as long.
        if index not in used:
            continue
        with at(row.place):
            question = Question.of(row.fields)
            if toolkit is not None:
                toolkit.name_for(row.original)
                if not is_conversation(question.prompt):
                    raise RowFault("tools and environments need a prompt that is a conversation")
            elif is_conversation(question.prompt):
                check_writes_tools(prompter.template, question.prompt, question.options)
            yield prompter.reward_columns(row, question)

"""From rows to their scored samples, for training and for validation alike."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from nemo_lite.config.schema import GenerateSettings, Settings
from nemo_lite.data.prompts import Prompter, Question
from nemo_lite.data.rows.fields import Row
from nemo_lite.data.values import at
from nemo_lite.generation.completions import request_for
from nemo_lite.generation.requests import Generator
from nemo_lite.parallel.collectives import gather_objects, without_timeout
from nemo_lite.rewards import Environment, Group, RewardFailed, Rewards, Scores
from nemo_lite.rollouts.environments import Toolkit
from nemo_lite.rollouts.turns import Rollout, Turns, group_of
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

type _Question = tuple[Any, dict[str, Any], list[int]]  # The prompt, the template's options, and the tokens.


@dataclass(frozen=True)
class Prompt:
    step: int
    index: int  # Among the rows of its split.
    row: Row
    repeat: int  # A mixture may draw a row twice in a step. Its samples are then numbered on.
    question: _Question  # With no text from an environment.

    def seed(self, settings: Settings, sample: int, samples: int) -> tuple[int, ...]:
        return settings.seed, self.step, self.index, self.repeat * samples + sample


@dataclass(frozen=True)
class Sampled:
    """The same on every rank. The three have the same indices."""

    prompts: list[Prompt]
    groups: list[list[Rollout]]
    scores: Scores

    @classmethod
    def joined(cls, parts: "list[Sampled]") -> "Sampled":
        prompts = [each for part in parts for each in part.prompts]
        groups = [each for part in parts for each in part.groups]
        return cls(prompts, groups, Scores.joined([part.scores for part in parts]))


@dataclass
class Sampler:
    settings: Settings
    prompter: Prompter
    toolkit: Toolkit | None
    generator: Callable[[], AbstractContextManager[Generator]]
    control: dist.ProcessGroup
    device: torch.device

    def sample(
        self,
        prompts: Sequence[Prompt],
        settings: GenerateSettings,
        rewards: Rewards,
        progress: tuple[int, int],
        keeps_routes: bool = False,
    ) -> Sampled:
        """Every rank calls it alike. `progress` has the finished updates, and the run's planned ones."""
        environments, texts = self._start_environments(prompts, settings.samples)
        groups = [
            self._rollouts(
                prompt, settings, texts.get(number), environments.get(number), self._is_ours(number)
            )
            for number, prompt in enumerate(prompts)
        ]
        turns = Turns(
            [each for group in groups for each in group], self.prompter, self.settings.task, self.control
        )

        def finished() -> Iterator[tuple[int, Group]]:
            ended = Counter[int]()
            with self.generator() as generator:
                for index in turns.run(generator, settings, keeps_routes):
                    ended[number := index // settings.samples] += 1
                    if ended[number] == settings.samples:
                        yield (
                            number,
                            group_of(
                                prompts[number].row, groups[number], self.prompter, environments.get(number)
                            ),
                        )

        scores = rewards.score(finished(), self.control, self.device, *progress)
        for number, used in environments.items():
            for environment in used:
                self.toolkit.give_back(environment, prompts[number].row.original)  # type: ignore[union-attr]
        return Sampled(list(prompts), groups, scores)

    def _is_ours(self, number: int) -> bool:
        """The rank that scores a group also holds its environments, and runs its tools."""
        return number % self.control.size() == self.control.rank()

    def _question(self, row: Row, text: str = "") -> _Question:
        """`text` is what an environment adds to the prompt."""
        with at(row.place):
            question = Question.of(row.fields)
            prompt: Any = question.prompt
            options = question.options
            if self.toolkit is not None:
                prompt = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + text}]
                if schemas := self.toolkit.schemas[self.toolkit.name_for(row.original)]:
                    options = options | {"tools": schemas}
            return prompt, options, self.prompter.encode(prompt, options)

    def prompt(self, step: int, index: int, row: Row, repeat: int) -> Prompt | None:
        """None if it leaves no room for a reply.

        The stored rows were measured without the tools' descriptions, or only as far as they train.
        """
        question = self._question(row)
        if 0 < (length := len(question[2])) < self.prompter.context:
            return Prompt(step, index, row, repeat, question)
        console.warn(f"{row.place} gets no reply, as its prompt has {length:,} tokens.")
        return None

    def _start_environments(
        self, prompts: Sequence[Prompt], samples: int
    ) -> tuple[dict[int, list[Environment]], dict[int, list[str]]]:
        """By group: this rank's environments, and what all ranks' add to their prompts."""
        if self.toolkit is None or self.toolkit.environment is None:
            return {}, {}
        environments, texts, failure, timeout = {}, {}, None, self.settings.task.reward_timeout
        with without_timeout(self.control):
            try:
                for number, prompt in enumerate(prompts):
                    if self._is_ours(number):
                        seeds = (prompt.seed(self.settings, sample, samples) for sample in range(samples))
                        started = [self.toolkit.start(prompt.row.original, seed, timeout) for seed in seeds]
                        environments[number], texts[number] = map(list, zip(*started, strict=True))
            except Exception as error:
                if isinstance(error, NemoLiteError):
                    raise
                failure = f"task.environment failed on {prompt.row.place}: {type(error).__name__}: {error}."
        for theirs, their_failure in gather_objects((texts, failure), self.control):
            if their_failure:
                raise RewardFailed(their_failure)
            texts |= theirs
        return environments, texts

    def _rollouts(
        self,
        prompt: Prompt,
        settings: GenerateSettings,
        texts: list[str] | None,
        environments: list[Environment] | None,
        is_ours: bool,
    ) -> list[Rollout]:
        texts = texts or [""] * settings.samples
        questions = {
            text: self._question(prompt.row, text) if text else prompt.question for text in set(texts)
        }
        rollouts = []
        for sample, text in enumerate(texts):
            question, options, tokens = questions[text]
            if len(tokens) >= self.prompter.context:
                raise RewardFailed(
                    f"With the text from task.environment, the prompt of {prompt.row.place} has "
                    f"{len(tokens):,} tokens, and fills the model's context."
                )
            seed = prompt.seed(self.settings, sample, settings.samples)
            request = request_for(tokens, self.prompter, settings, seed)
            rollouts.append(Rollout(prompt.index, sample, question, options, request))
            if self.toolkit is not None and "tools" in options:
                rollouts[-1].can_call = True
                if is_ours:
                    environment = environments[sample] if environments else None
                    rollouts[-1].functions = self.toolkit.functions(environment)
                    rollouts[-1].thread = environment.thread if environment else None
        return rollouts

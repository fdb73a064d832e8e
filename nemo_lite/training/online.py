"""The part of a run that generates: each step's rollouts, and the replies that a validation scores."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import batched, count, groupby
from typing import Any

import numpy as np
from torch import Tensor

from nemo_lite.batching.step import Step
from nemo_lite.data.example import Example
from nemo_lite.engine.engine import Engine
from nemo_lite.engine.reference import LiveReference
from nemo_lite.generation.live import live_generator
from nemo_lite.launch.signals import restore_handlers
from nemo_lite.rewards import Rewards
from nemo_lite.rollouts import experience as experiences
from nemo_lite.rollouts.experience import Experience
from nemo_lite.rollouts.sampler import Prompt, Sampled, Sampler
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.tasks.grpo import OLD, REFERENCE, GRPOTask, with_log_probs
from nemo_lite.training.prepared_run import PreparedRun

_NEARLY_ALL = 0.9
Build = Callable[[Sequence[Example]], Step]


class Online:
    def __init__(self, prepared: PreparedRun, engine: Engine) -> None:
        self._prepared, self._engine, self._settings = prepared, engine, prepared.settings
        generator, control = partial(live_generator, engine), engine.groups.control
        self.sampler = Sampler(
            prepared.settings, prepared.prompter, prepared.scoring.toolkit, generator, control, engine.device
        )
        self._no_rewards = Rewards.of(prepared.settings.model_copy(update={"rewards": {}}))
        self.reference = None
        if prepared.task.needs_token_reference:
            self.reference = LiveReference(engine, prepared.reference_weights)
        self.pending: dict[int, Experience] = {}  # By step. Checkpoints hold those that are still to come.
        self._rows_of, self._warn_once = cache(prepared.data.rows_of), cache(console.warn)  # type: ignore[arg-type]

    def step(self, number: int, total_steps: int, build: Build) -> tuple[Step, Experience]:
        """Every rank calls it, once the update before is done. Steps count from 0."""
        if number not in self.pending:
            if isinstance(task := self._prepared.task, GRPOTask):
                self.pending = self._for_grpo(task, number, total_steps, build)
            else:
                self.pending = {number: self._for_distillation(number, total_steps)}
        step = build((experience := self.pending[number]).examples)
        if self.reference is not None:
            step = build(with_log_probs(experience.examples, REFERENCE, self.reference.score_tokens(step)))
        return step, experience

    def metrics(self, step: Step, experience: Experience, log_probs: Tensor) -> dict[str, float]:
        """`log_probs` are those of the step's training pass."""
        if not isinstance(task := self._prepared.task, GRPOTask):
            return experience.metrics
        return experience.metrics | task.token_metrics(step, log_probs, experience.counts)

    def _for_grpo(self, task: GRPOTask, first: int, total_steps: int, build: Build) -> dict[int, Experience]:
        """A generation is whole even at the run's end, so that a run with more steps is the same."""
        settings, train = self._settings.task, self._prepared.data.train
        steps = range(first, (first // settings.steps_per_generation + 1) * settings.steps_per_generation)
        rows = [(step, row) for step in steps for row in train.source_rows[self._prepared.order.batch(step)]]
        empty = dict.fromkeys(steps, Experience([], {}, []))
        if not (prompts := self._prompts("train", rows)):
            return empty
        sampled = self._sample("train", prompts, self._prepared.scoring.rewards, first, total_steps)
        totals = np.array([sampled.scores.totals(number) for number in range(len(sampled.groups))])
        advantages, found = experiences.advantages(totals, settings.scale_rewards), {}
        for step, numbers in groupby(range(len(totals)), lambda number: sampled.prompts[number].step):
            made = experiences.for_grpo(sampled, list(numbers), advantages, task, settings.mask_truncated)
            if step > first:
                old = self._engine.score_tokens(build(made.examples))
                made = replace(made, examples=with_log_probs(made.examples, OLD, old))
            found[step] = made
            self._warn_if_stuck(made)
        return empty | found

    def _for_distillation(self, step: int, total_steps: int) -> Experience:
        train, share = self._prepared.data.train, self._settings.task.on_policy
        stored = [train[index] for index in self._prepared.order.batch(step).tolist()]
        rows = [[example] for example in stored]
        if share < 1:  # A conversation may be several examples.
            rows = [list(examples) for _, examples in groupby(stored, lambda each: each.source_row)]
        # The count is rounded so that the share holds over the steps, even where one has a single row.
        before, after = (math.floor(share * len(rows) * steps + 1e-6) for steps in (step, step + 1))
        order = np.random.RandomState([self._settings.seed, step]).permutation(len(rows))
        kept = [example for index in sorted(order[after - before :]) for example in rows[index]]
        chosen = [(step, rows[index][0].source_row) for index in sorted(order[: after - before])]
        if not (prompts := self._prompts("train", chosen)):
            return Experience(kept, {}, [])
        sampled = self._sample("train", prompts, self._no_rewards, step, total_steps)
        rollouts = [each for group in sampled.groups for each in group]
        return Experience(
            [*experiences.for_distillation(sampled), *kept],
            experiences.completion_metrics(rollouts),
            experiences.lines_of(sampled, range(len(sampled.groups))),
            experiences.written_tokens(rollouts),
        )

    def replies(self, split: str, rows: list[int], step: int, total_steps: int) -> Sampled:
        """For a validation or a test. It starts no more environments at once than a step does."""
        if not (prompts := self._prompts(split, [(step, row) for row in dict.fromkeys(rows)])):
            raise NemoLiteError(f"No row of data.{split} leaves room for a reply in the model's context.")
        scoring, generate, size = self._prepared.scoring, self._settings.generate, len(prompts)
        if scoring.toolkit is not None and scoring.toolkit.environment is not None:
            size = max(self._settings.data.global_batch_size * generate.samples // generate.val_samples, 1)
        parts = batched(prompts, size)
        return Sampled.joined(
            [self._sample(split, each, scoring.rewards, step, total_steps) for each in parts]
        )

    def _prompts(self, split: str, rows: list[tuple[int, int]]) -> list[Prompt]:
        """`rows` has each one's step and index. Those that leave no room for a reply are left out."""
        repeats: dict[tuple[int, int], Iterator[int]] = defaultdict(count)
        prompts = (
            self.sampler.prompt(step, int(row), self._rows_of(split)[row], next(repeats[step, row]))
            for step, row in rows
        )
        return list(filter(None, prompts))

    def _sample(
        self, split: str, prompts: Sequence[Prompt], rewards: Rewards, step: int, total_steps: int
    ) -> Sampled:
        settings, task = self._settings.generate, self._settings.task
        replays = split == "train" and task.name == "grpo" and task.replay_routes
        has_experts = self._engine.runtime.backend == "transformers" or self._prepared.architecture.experts
        settings = settings if split == "train" else settings.for_validation
        sampled = self.sampler.sample(
            prompts, settings, rewards, (step, total_steps), replays and bool(has_experts)
        )
        restore_handlers()
        return sampled

    def _warn_if_stuck(self, experience: Experience) -> None:
        if self._prepared.scoring.is_bundled:
            return
        if (metrics := experience.metrics).get("tools/failure_frequency", 0) >= _NEARLY_ALL:
            self._warn_once(
                "Nearly all of a step's tool calls failed. Read their errors in the run's rollouts/, to see "
                "whether the model or the tool is at fault."
            )
        if metrics["completions/clipped_ratio"] >= _NEARLY_ALL:
            lost = " With task.mask_truncated, they are not trained." * self._settings.task.mask_truncated
            self._warn_once(
                "Nearly all of a step's completions were cut off, so the rewards see no finished answer."
                f"{lost} Raise generate.max_new_tokens from {self._settings.generate.max_new_tokens}, or ask "
                "for shorter answers. A base model may need generate.stop, or SFT first."
            )
        if metrics["frac_reward_zero_std"] == 1:
            self._warn_once(
                "In every group of a step all completions got the same reward, so it taught nothing. Check "
                "the rewards in the run's rollouts/. If the rows are too hard or too easy, change them, add "
                "a reward for partial credit, or raise generate.samples or generate.temperature."
            )

    def state_dict(self, step: int) -> dict[int, Any]:
        return {number: each.state_dict() for number, each in self.pending.items() if number >= step}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self.pending = {number: Experience.from_state_dict(each) for number, each in state.items()}


def reply_metrics(sampled: Sampled, prefix: str, by_source: dict[str, set[int]]) -> dict[str, float]:
    """`by_source` has each source's rows."""
    scores, metrics = sampled.scores, sampled.scores.summary(f"{prefix}_")
    of_completions = experiences.completion_metrics([each for group in sampled.groups for each in group])
    for name in "completions/mean_length", "completions/clipped_ratio":
        metrics[f"{prefix}_{name}"] = of_completions[name]
    for source, rows in by_source.items():
        values = {
            number: each for number, each in scores.values.items() if sampled.prompts[number].index in rows
        }
        theirs = replace(scores, values=values, metrics={}).summary(f"{prefix}_")
        metrics |= {f"{name}/{source}": value for name, value in theirs.items()}
    return metrics

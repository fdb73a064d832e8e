"""What the rewards are given, and what they give back."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nemo_lite.data.rows.conversations import Message
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.threads import OwnThread


class RewardFailed(NemoLiteError):
    """Every rank raises it, once the generation has ended."""


@dataclass(frozen=True)
class Environment:
    instance: Any
    thread: OwnThread  # It is made there, and all its methods run there.


@dataclass(frozen=True)
class Group:
    """One prompt's completions. Each list has an item for each of them."""

    prompts: list[Any]  # Texts or conversations. An environment may add another text to each.
    columns: dict[str, Any]  # The row's other columns, and `solution`.
    completions: list[Any]  # Texts, or lists of messages for a conversation, as TRL gives them.
    completion_ids: list[list[int]]  # With the end token, if there is one.
    is_cut: list[bool]
    environments: list[Environment] | None = None  # Only the rank that scores the group needs them.
    # The completions' messages, with reasoning and calls parsed. Built-in rewards and models read these.
    parsed: list[list[Message]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # The row's tools and chat_template_kwargs.

    def turns(self, sample: int) -> list[Message]:
        completion = (self.parsed or self.completions)[sample]
        return [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion


@dataclass(frozen=True)
class Scores:
    """The same on every rank. The keys of `values` and `extras` are the groups' indices."""

    weights: dict[str, float]  # By each reward's key, in the order of the values.
    values: dict[int, np.ndarray]  # [samples, rewards], with NaN where a reward gave None.
    metrics: dict[str, float]  # The means of what went to `log_metric`.
    extras: dict[int, list[dict[str, Any]]]  # For each sample, what went to `log_extra`.

    @classmethod
    def joined(cls, parts: "list[Scores]") -> "Scores":
        """The groups are numbered through. A part may lack an environment's reward, or a logged metric."""
        weights = {name: weight for part in parts for name, weight in part.weights.items()}
        values, logged = [], defaultdict[str, list[float]](list)
        for part in parts:
            for own in part.values.values():
                values.append(np.full((len(own), len(weights)), np.nan))
                values[-1][:, list(map(list(weights).index, part.names))] = own
            for name, mean in part.metrics.items():
                logged[name] += [mean] * len(part.values)
        extras = (each for part in parts for each in part.extras.values())
        metrics = {name: float(np.mean(means)) for name, means in logged.items()}
        return cls(weights, dict(enumerate(values)), metrics, dict(enumerate(extras)))

    @property
    def names(self) -> list[str]:
        return list(self.weights)

    def totals(self, index: int) -> np.ndarray:
        """Each sample's weighted sum. A None adds nothing, and a sample with only None gets NaN."""
        values = self.values[index]
        sums = np.nansum(values * np.array(list(self.weights.values())), axis=1)
        return np.where(np.isnan(values).all(1), np.nan, sums)

    def summary(self, prefix: str) -> dict[str, float]:
        """The metrics of a validation, a test or a prediction. A mean leaves out what has no score."""
        if not self.values or not self.weights:
            return {}
        values = np.concatenate(list(self.values.values()))
        columns = {"reward": np.concatenate([self.totals(index) for index in self.values])}
        columns |= {f"rewards/{name}": column for name, column in zip(self.weights, values.T, strict=True)}
        firsts = [group[:, 0] for group in self.values.values()]
        passed = [(first >= 1).any() for first in firsts if not np.isnan(first).all()]
        columns["pass_at_k"] = np.array(passed, float)
        means = {name: float(np.nanmean(each)) for name, each in columns.items() if not np.isnan(each).all()}
        return {prefix + name: value for name, value in (self.metrics | means).items()}


def with_nulls(scores: Iterable[float]) -> list[float | None]:
    """As JSON holds them: a missing score is None."""
    return [None if np.isnan(score) else float(score) for score in scores]

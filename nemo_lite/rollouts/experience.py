"""One step's samples, as the rows that it trains on and as what it reports of them."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.rewards.groups import with_nulls
from nemo_lite.rollouts.sampler import Sampled
from nemo_lite.rollouts.turns import Rollout
from nemo_lite.tasks.grpo import ADVANTAGE, SAMPLER, VALUE_WIDTH, GRPOTask

_STD_FLOOR = 1e-4  # TRL's
_NO_LABEL = np.empty(0, np.float32)


@dataclass(frozen=True)
class Experience:
    examples: list[Example]
    metrics: dict[str, float]
    lines: list[dict[str, Any]]  # For the file of rollouts.
    written: int = 0  # The tokens that the model wrote.
    counts: Sequence[int] = ()  # In GRPO, the tokens of each completion that count in the loss.

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint holds only tensors and plain values."""
        rows = []
        for row in self.examples:
            fields = vars(row.sequences[0]).items()
            tensors = {name: torch.tensor(array) for name, array in fields if array is not None}
            rows.append([tensors, row.prompt_length, row.source_row, row.group])
        return {"rows": rows, "report": json.dumps([self.metrics, self.lines, self.written, self.counts])}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "Experience":
        examples = []
        for tensors, prompt_length, source_row, group in state["rows"]:
            sequence = TokenSequence(**{name: tensor.numpy() for name, tensor in tensors.items()})
            examples.append(Example((sequence,), prompt_length, _NO_LABEL, False, source_row, group))
        return cls(examples, *json.loads(state["report"]))


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """[groups, samples]. A sample that no reward scored has NaN, leaves the statistics, and gets 0."""
    scored = np.ma.masked_invalid(rewards)
    centred = scored - scored.mean(1, keepdims=True)
    if scale != "none":
        centred /= (
            scored.std(1, ddof=1, keepdims=True) if scale == "group" else scored.std(ddof=1)
        ) + _STD_FLOOR
    return np.where(_ties(rewards)[:, None], 0, centred.filled(0))  # A mean of equal numbers may be rounded.


def _ties(rewards: np.ndarray) -> np.ndarray:
    return np.ma.masked_invalid(rewards).ptp(1).filled(0) == 0


def _as_examples(groups: Iterable[Sequence[Rollout]], weights: Iterable[float]) -> Iterator[Example]:
    """A rollout's targets are the tokens that the model wrote, each with its rollout's weight."""
    number, before, weight_of = -1, None, iter(weights)
    for rollout in (each for group in groups for each in group):
        prompt = rollout.request.prompt
        number, before = number + (prompt != before), prompt
        tokens = np.array(prompt + rollout.tokens, np.int32)
        token_weights = np.concatenate([np.zeros(len(prompt)), rollout.is_written * next(weight_of)])
        # Each answer has its own copy of the prompt's last token, as in the sampler. If they shared it, a GPU
        # would add their gradients in an order that changes from run to run.
        sequence = TokenSequence.weighted(tokens, token_weights)
        yield Example((sequence,), len(prompt) - 1, _NO_LABEL, source_row=rollout.row, group=number)


def for_distillation(sampled: Sampled) -> list[Example]:
    pairs = zip(sampled.prompts, sampled.groups, strict=True)
    weights = (prompt.row.fields.get("weight", 1) for prompt, group in pairs for _ in group)
    return list(_as_examples(sampled.groups, weights))


def for_grpo(
    sampled: Sampled, numbers: list[int], advantage: np.ndarray, task: GRPOTask, masks_truncated: bool
) -> Experience:
    """`numbers` picks one step's groups. `advantage` is for all of `sampled`."""
    groups = [sampled.groups[number] for number in numbers]
    rollouts, values = [each for group in groups for each in group], advantage[numbers].flatten()
    counts = np.array([0 if each.is_cut and masks_truncated else each.is_written.sum() for each in rollouts])
    # The weights are taken over all completions, so those that need no pass still count in the divisor.
    weights = task.token_weights(counts) * (counts > 0) * ((values != 0) | (not task.skips_ties))
    examples = [
        _with_values(example, rollout, value)
        for example, rollout, value, weight in zip(
            _as_examples(groups, weights), rollouts, values, weights, strict=True
        )
        if weight
    ]
    lines = [
        line | {"advantage": value}
        for line, value in zip(lines_of(sampled, numbers), values.tolist(), strict=True)
    ]
    metrics = _reward_metrics(sampled, numbers) | completion_metrics(rollouts)
    return Experience(examples, metrics, lines, written_tokens(rollouts), counts.tolist())


def _with_values(example: Example, rollout: Rollout, advantage: float) -> Example:
    (sequence,), log_probs = example.sequences, np.array(rollout.log_probs)[rollout.is_written]
    values = np.full((len(log_probs), VALUE_WIDTH), np.nan, np.float32)
    values[:, ADVANTAGE], values[:, SAMPLER] = advantage, log_probs
    if (routes := rollout.routes) is not None:  # The sampler never read the last token.
        routes = np.pad(routes, [(0, len(sequence) - len(routes)), (0, 0), (0, 0)], constant_values=-1)
    return replace(example, sequences=(replace(sequence, values=values, routes=routes),))


def written_tokens(rollouts: Iterable[Rollout]) -> int:
    return sum(int(each.is_written.sum()) for each in rollouts)


def _reward_metrics(sampled: Sampled, numbers: list[int]) -> dict[str, float]:
    scores = sampled.scores
    totals = np.array([scores.totals(number) for number in numbers])
    columns = np.concatenate([scores.values[number] for number in numbers]).T
    metrics = _mean_and_std(totals, "reward", "reward_std")
    for name, values in zip(scores.names, columns, strict=True):
        metrics |= _mean_and_std(values, f"rewards/{name}/mean", f"rewards/{name}/std")
    return metrics | {"frac_reward_zero_std": float(_ties(totals).mean())} | scores.metrics


def _mean_and_std(values: np.ndarray, mean: str, std: str) -> dict[str, float]:
    known = values[~np.isnan(values)]
    metrics = {mean: float(known.mean())} if len(known) else {}
    return metrics | ({std: float(known.std(ddof=1))} if len(known) > 1 else {})


def completion_metrics(rollouts: list[Rollout]) -> dict[str, float]:
    lengths = np.array([each.is_written.sum() for each in rollouts], float)
    metrics = {
        "entropy": sum(each.entropy for each in rollouts) / lengths.sum(),
        "completions/mean_length": lengths.mean(),
        "completions/min_length": lengths.min(),
        "completions/max_length": lengths.max(),
        "completions/clipped_ratio": np.mean([each.is_cut for each in rollouts]),
    }
    if any(each.can_call for each in rollouts):
        calls = sum(each.calls for each in rollouts)
        metrics["tools/call_frequency"] = calls / len(rollouts)
        metrics["tools/failure_frequency"] = sum(each.failures for each in rollouts) / max(calls, 1)
    return {name: float(value) for name, value in metrics.items()}


def lines_of(sampled: Sampled, numbers: Iterable[int]) -> list[dict[str, Any]]:
    """One for each rollout. The texts are added when a line is written."""
    scores, lines = sampled.scores, []
    for number in numbers:
        for rollout, total in zip(sampled.groups[number], with_nulls(scores.totals(number)), strict=True):
            line: dict[str, Any] = {"row": rollout.row, "sample": rollout.sample}
            line |= {"prompt_ids": rollout.request.prompt, "completion_ids": rollout.tokens}
            line["finish_reason"] = "length" if rollout.is_cut else "stop"
            if rollout.can_call:
                line |= {"messages": rollout.messages, "tool_mask": rollout.is_written.astype(int).tolist()}
            if scores.names:
                own = with_nulls(scores.values[number][rollout.sample])
                line |= {"rewards": dict(zip(scores.names, own, strict=True)), "reward": total}
            lines.append(
                line
                | {
                    key: value
                    for key, value in scores.extras[number][rollout.sample].items()
                    if key not in line
                }
            )
    return lines

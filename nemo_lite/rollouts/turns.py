"""Generate each prompt's samples, over as many turns as their tool calls take. Tokens are only appended."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import torch.distributed as dist

from nemo_lite.config.schema import GenerateSettings, TaskSettings
from nemo_lite.data.prompts import Prompter, Question
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.fields import Row
from nemo_lite.data.values import at
from nemo_lite.generation.completions import Completion
from nemo_lite.generation.requests import Decoding, Generator, Reply, Request, before_stop
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.rewards import Environment, Group, RewardFailed
from nemo_lite.rollouts.tools import Results, calls_in, result_ids, run_calls
from nemo_lite.support.threads import OwnThread

_SECONDS_BETWEEN_LOOKS = 0.02


@dataclass
class Rollout:
    """One sample of one row. Every rank has all of them."""

    row: int
    sample: int
    prompt: Any  # A conversation, a text or token ids.
    options: dict[str, Any]  # For the chat template.
    request: Request
    can_call: bool = False
    functions: list[Any] | None = None  # Only the rank that runs its tools has them.
    thread: OwnThread | None = None  # Its environment's.
    tokens: list[int] = field(default_factory=list)  # All turns with their ends, and the tools' results.
    log_probs: list[float] = field(default_factory=list)  # A result's tokens have NaN.
    entropy: float = 0.0
    routes: np.ndarray | None = None
    is_cut: bool = False
    messages: list[Message] = field(default_factory=list)  # Parsed.
    for_rewards: list[Any] = field(default_factory=list)
    calls: int = 0
    failures: int = 0

    @property
    def is_written(self) -> np.ndarray:
        """Which of the tokens the model wrote."""
        return ~np.isnan(np.array(self.log_probs))

    def add_turn(self, reply: Reply, prompter: Prompter, stop: list[str]) -> None:
        is_chat, tools = is_conversation(self.prompt), self.options.get("tools")
        parsed = Completion.of(
            reply, self.request.prompt + self.tokens, prompter, stop, is_chat, tools
        ).message
        shown = prompter.for_rewards(reply.tokens, parsed if is_chat else None, bool(tools))
        if isinstance(shown, str):
            shown = before_stop(shown, stop)
        else:
            shown = shown | {"content": before_stop(shown["content"], stop)}
        self.messages.append(parsed)
        self.for_rewards.append(shown)
        end = [reply.end] if reply.end else []
        self.tokens += reply.tokens + [token for token, _ in end]
        self.log_probs += reply.log_probs + [log_prob for _, log_prob in end]
        self.entropy, self.is_cut = self.entropy + reply.entropy, reply.is_cut
        if self.routes is None or reply.routes is None:
            self.routes = reply.routes
        else:  # The earlier turns were read again, but were drawn under the experts of their first pass.
            self.routes = np.concatenate([self.routes, reply.routes[len(self.routes) :]])


def group_of(
    row: Row, rollouts: list[Rollout], prompter: Prompter, environments: list[Environment] | None = None
) -> Group:
    """A row's samples, as the rewards take them."""
    is_chat = is_conversation(rollouts[0].prompt)
    prompts = [
        each.prompt if is_chat or isinstance(each.prompt, str) else prompter.decode(each.prompt)
        for each in rollouts
    ]
    return Group(
        prompts=prompts,
        columns=prompter.reward_columns(row, Question.of(row.fields)),
        completions=[each.for_rewards if is_chat else each.for_rewards[0] for each in rollouts],
        completion_ids=[each.tokens for each in rollouts],
        is_cut=[each.is_cut for each in rollouts],
        environments=environments,
        parsed=[each.messages for each in rollouts] if is_chat else None,
        options=rollouts[0].options,
    )


class Turns:
    def __init__(
        self, rollouts: list[Rollout], prompter: Prompter, task: TaskSettings, control: dist.ProcessGroup
    ) -> None:
        self._rollouts, self._prompter, self._task, self._control = rollouts, prompter, task, control
        self._ended: list[int] = []
        self._calling: dict[int, tuple[float, list[dict[str, Any]]]] = {}  # Since when, and what.
        self._results: SimpleQueue[tuple[int, Results]] = SimpleQueue()

    def run(self, generator: Generator, settings: GenerateSettings, keeps_routes: bool) -> Iterator[int]:
        """The index of each rollout, as it ends. Every rank must run through it."""
        prompter, rollouts = self._prompter, self._rollouts
        stop_ids = prompter.stop_ids(any(is_conversation(each.prompt) for each in rollouts))
        decoding = Decoding(
            settings, stop_ids, prompter.decode, keeps_routes=keeps_routes, follow_ups=self._follow_ups
        )
        for replies in generator([each.request for each in rollouts], decoding):
            for index, reply in replies.items():
                rollouts[index].add_turn(reply, prompter, settings.stop)
                self._call_tools_or_end(index, reply)
            ended, self._ended = self._ended, []
            yield from ended
        yield from self._ended

    def _call_tools_or_end(self, index: int, reply: Reply) -> None:
        rollout = self._rollouts[index]
        turns = sum(message["role"] == "assistant" for message in rollout.messages)
        may_call = rollout.can_call and not rollout.is_cut and turns != self._task.max_turns
        text = self._prompter.decode(reply.tokens) if may_call else ""
        if not may_call or not (calls := calls_in(rollout.messages[-1], text, self._prompter)):
            self._ended.append(index)
            return
        self._calling[index] = time.monotonic(), calls
        if (functions := rollout.functions) is not None:
            thread = rollout.thread or OwnThread()  # No rollout waits for another's tools.
            thread.submit(lambda: self._results.put((index, run_calls(calls, functions))))

    def _follow_ups(self, is_idle: bool) -> dict[int, Request]:
        requests: dict[int, Request] = {}
        while self._calling:
            for ready, overdue in gather_objects((self._ready(is_idle), self._overdue()), self._control):
                if overdue:
                    raise RewardFailed(overdue)
                requests |= {index: each for index in ready if (each := self._answer(index, ready[index]))}
            if requests or not is_idle:
                break
        return requests

    def _ready(self, may_wait: bool) -> dict[int, Results]:
        ready: dict[int, Results] = {}
        with suppress(Empty):
            while True:
                ready.update([self._results.get(may_wait and not ready, _SECONDS_BETWEEN_LOOKS)])
        for index in ready:
            self._calling[index] = math.inf, []
        return ready

    def _overdue(self) -> str | None:
        timeout, now = self._task.reward_timeout, time.monotonic()
        for index, (since, calls) in self._calling.items():
            if self._rollouts[index].functions is not None and now - since > timeout:
                names = " or ".join(dict.fromkeys(call["function"]["name"] for call in calls))
                return f"The tool {names} took more than task.reward_timeout={timeout:g} seconds."
        return None

    def _answer(self, index: int, results: Results) -> Request | None:
        """Append the results, unless they would leave the model no token to answer with."""
        rollout, prompter = self._rollouts[index], self._prompter
        del self._calling[index]
        rollout.calls, rollout.failures = (
            rollout.calls + len(results.messages),
            rollout.failures + results.failures,
        )
        with at(f"A tool's result for row {rollout.row}"):
            has_end = rollout.tokens[-1] in prompter.stop_ids(has_conversations=True)
            tokens = result_ids(results.messages, prompter, rollout.options, has_end)
        if len(rollout.tokens) + len(tokens) >= rollout.request.max_new_tokens:
            rollout.is_cut = True
            self._ended.append(index)
            return None
        rollout.tokens += tokens
        rollout.log_probs += [math.nan] * len(tokens)
        rollout.messages += results.messages
        rollout.for_rewards += results.messages
        return replace(rollout.request, begun=list(rollout.tokens))

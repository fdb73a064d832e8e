"""Prompts as a user writes them in, and replies as text and messages out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_lite.config.schema import GenerateSettings
from nemo_lite.data.prompts import Prompter
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.values import RowFault, at
from nemo_lite.generation.requests import Decoding, Generator, Reply, Request, all_replies, before_stop


@dataclass(frozen=True)
class Completion:
    text: str  # As the model wrote it, without the end token, and up to a stop string.
    message: Message  # The text, parsed into content, reasoning and tool calls.
    finish_reason: str  # stop or length
    token_ids: list[int]
    log_probs: list[float]

    @classmethod
    def of(
        cls,
        reply: Reply,
        prompt: list[int],
        prompter: Prompter,
        stop: list[str],
        is_chat: bool,
        tools: Any = None,
    ) -> "Completion":
        text = before_stop(prompter.decode(reply.tokens, None if is_chat else prompt), stop)
        message = prompter.message(text, prompt, tools) if is_chat else {"role": "assistant", "content": text}
        return cls(text, message, reply.finish_reason, reply.tokens, reply.log_probs)


def request_for(
    prompt: list[int], prompter: Prompter, settings: GenerateSettings, seed: tuple[int, ...]
) -> Request:
    """A reply ends with the model's context at the latest."""
    return Request(prompt, min(settings.max_new_tokens, prompter.context - len(prompt)), seed)


def requests_for(
    prompt: list[int], prompter: Prompter, settings: GenerateSettings, seed: tuple[int, ...]
) -> list[Request]:
    return [request_for(prompt, prompter, settings, (*seed, sample)) for sample in range(settings.samples)]


def complete(
    generator: Generator,
    prompts: Sequence[Any],
    prompter: Prompter,
    settings: GenerateSettings,
    seed: tuple[int, ...],
) -> list[list[Completion]]:
    """Each prompt's samples. A prompt is a conversation, a text or token ids."""
    encoded = []
    for row, prompt in enumerate(prompts):
        with at(f"Prompt {row}"):
            encoded.append(prompter.encode(prompt, {}))
            if not 0 < len(encoded[-1]) < prompter.context:
                raise RowFault(
                    f"it has {len(encoded[-1]):,} tokens, and must have 1 to {prompter.context - 1:,}"
                )
    are_chats = list(map(is_conversation, prompts))
    requests = [
        each
        for row, ids in enumerate(encoded)
        for each in requests_for(ids, prompter, settings, (*seed, row))
    ]
    decoding = Decoding(settings, prompter.stop_ids(any(are_chats)), prompter.decode)
    replies = iter(all_replies(generator, requests, decoding))
    return [
        [Completion.of(next(replies), ids, prompter, settings.stop, is_chat) for _ in range(settings.samples)]
        for ids, is_chat in zip(encoded, are_chats, strict=True)
    ]

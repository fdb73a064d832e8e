"""The tags around a thought: the reasoning that a model writes before its answer."""

import re

from nemo_lite.data.rows.conversations import Message

_CLOSERS = {f"<{name}>": f"</{name}>" for name in ("think", "thinking", "reasoning", "seed:think")} | {
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
_OPENER, _CLOSER = ("|".join(map(re.escape, tags)) for tags in (_CLOSERS, _CLOSERS.values()))
# The opener is missing if the prompt has it.
EMPTY_THOUGHT = re.compile(rf"\A\s*(?:{_OPENER})?\s*(?:{_CLOSER})\s*")


def open_thought(prompt: str) -> tuple[str, str] | None:
    """The opener and the closer of the thought that the prompt's end leaves open."""
    text = prompt.rstrip()
    return next((tags for tags in _CLOSERS.items() if text.endswith(tags[0])), None)


def closes_thought(prompt: str) -> bool:
    """With thinking off, many templates end the prompt with an empty thought."""
    return prompt.rstrip().endswith(tuple(_CLOSERS.values()))


def reasoning_of(message: Message) -> str:
    """A message has its reasoning under a key, or at the start of its text."""
    inline = message["content"].rpartition("</think>")[0].rpartition("<think>")[2]
    return message.get("reasoning_content", inline).strip()


def answer_of(message: Message) -> str:
    return message["content"].rpartition("</think>")[2].strip()

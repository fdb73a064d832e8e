"""The reward of the bundled prompts, which ask for a number."""

from typing import Any


def digits(completions: list[Any], **_: Any) -> list[float]:
    """The share of a reply's characters that are digits."""
    texts = [completion[0]["content"] for completion in completions]
    return [sum(each in "0123456789" for each in text) / max(len(text), 1) for text in texts]

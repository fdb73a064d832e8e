"""Read each of the formats that a row may have as one prompt and its answers."""

import unicodedata
from itertools import takewhile
from typing import Any

from nemo_lite.data.rows.conversations import SYSTEM_ROLES, awaits_answer, is_conversation
from nemo_lite.data.values import RowFault

# Text, a conversation, or token ids.
Part = str | list[Any]
Fields = dict[str, Any]

_ASSISTANT_LINE = "\n\nAssistant:"


def is_ids(part: Part) -> bool:
    return isinstance(part, list) and not is_conversation(part)


def template_options(fields: Fields) -> dict[str, Any]:
    """The variables that this row gives the chat template."""
    tools = {"tools": fields["tools"]} if "tools" in fields else {}
    return fields.get("chat_template_kwargs", {}) | tools


def is_pair(fields: Fields) -> bool:
    return fields.keys() >= {"chosen", "rejected"} or fields.keys() >= {"messages", "rejected_response"}


def read_pair(fields: Fields) -> tuple[Part, list[Part]]:
    """The prompt, then the chosen and the rejected answer."""
    if "chosen" not in fields or "rejected" not in fields:
        prompt, chosen = split_last_turn(fields["messages"])
        return _join(prompt, [chosen, fields["rejected_response"]])
    answers = [fields["chosen"], fields["rejected"]]
    # Many data sets repeat the prompt: as a column of its own, and at the start of both conversations.
    if not _include_prompt(answers):
        if "prompt" in fields:
            return _join(fields["prompt"], answers)
        if awaits_answer(fields):
            return _join(fields["messages"], answers)
    elif is_conversation(fields.get("prompt", "")):
        return _join(fields["prompt"], answers)
    return split_shared_prompt(*answers)


def read_completion(fields: Fields) -> tuple[Part, list[Part]] | None:
    if "completion" in fields and "prompt" in fields:
        return _join(fields["prompt"], [fields["completion"]])
    if "completion" in fields and awaits_answer(fields):
        return _join(fields["messages"], [fields["completion"]])
    return None


def split_last_turn(messages: list[Any]) -> tuple[Part, Part]:
    if messages[-1]["role"] != "assistant":
        raise RowFault("the last of the messages must be the assistant's answer.")
    return messages[:-1], messages[-1:]


def split_shared_prompt(chosen: Part, rejected: Part) -> tuple[Part, list[Part]]:
    """Find the prompt of a pair that has none. Prompt plus answer gives each side back."""
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = chosen[: shared_length(chosen, rejected)]
        if _ASSISTANT_LINE in shared:
            length = shared.rindex(_ASSISTANT_LINE) + len(_ASSISTANT_LINE)
        else:  # An answer starts with a whole word and the space before it, as a token does.
            word = list(takewhile(_is_inside_word, reversed(shared)))
            length = len(shared[: len(shared) - len(word)].rstrip(" "))
    elif isinstance(chosen, list) and isinstance(rejected, list) and is_ids(chosen) == is_ids(rejected):
        length = shared_length(chosen[:-1], rejected[:-1])
    else:
        raise RowFault("with no prompt, chosen and rejected must both be text, conversations or token ids.")
    return chosen[:length], [chosen[length:], rejected[length:]]


def shared_length(first: Part, second: Part) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])


def first_prompt(messages: list[Any], last_turn: bool) -> list[Any]:
    """The messages before the first answer to a user that is trained on."""
    roles = [message["role"] for message in messages]
    start = roles.index("user") if "user" in roles else 0
    turns = [index for index in range(start, len(roles)) if roles[index] == "assistant"]
    trained = [index for index in (turns[-1:] if last_turn else turns) if messages[index].get("weight", 1)]
    return messages[: trained[0]] if trained else messages


def lacks_prompt(fields: Fields, prompt: Part, answers: list[Part]) -> bool:
    return not prompt and "prompt" not in fields and not _include_prompt(answers)


def _is_inside_word(character: str) -> bool:
    """Chinese and Japanese put no space between words, so each of their characters stands alone."""
    return unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"


def _system_of(messages: list[Any]) -> list[Any]:
    return [message for message in messages[:1] if message["role"] in SYSTEM_ROLES]


def _include_prompt(answers: list[Any]) -> bool:
    """An answer that does not start with the assistant is a whole conversation, with its prompt."""
    return all(is_conversation(answer) and answer[0]["role"] != "assistant" for answer in answers)


def _join(prompt: Part, answers: list[Part]) -> tuple[Part, list[Part]]:
    """Beside a conversation, text is one message of the user or of the assistant."""
    if not any(map(is_conversation, [prompt, *answers])):
        return prompt, answers
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if prompt and not _include_prompt(answers) else []
    elif is_ids(prompt) and prompt:
        raise RowFault("a prompt of token ids cannot go with an answer that is a conversation.")
    if prompt and not _system_of(prompt) and _include_prompt(answers):
        prompt = _system_of(list(answers[0])) + prompt
    return prompt, [_without_prompt(prompt, answer) for answer in answers]


def _without_prompt(prompt: list[Any], answer: Part) -> Part:
    """The answer without its repeat of the prompt, which may leave out the system message."""
    if isinstance(answer, str):
        return [{"role": "assistant", "content": answer}]
    for repeat in prompt, prompt[len(_system_of(prompt)) :]:
        if len(answer) > len(repeat) and answer[: len(repeat)] == repeat:
            return answer[len(repeat) :]
    if prompt and is_conversation(answer) and _system_of(answer):
        raise RowFault(
            "an answer opens with a system message, but does not repeat the prompt. Keep one of them."
        )
    return answer

"""One turn of the assistant as it is served: the prompt that a server sends, and what the model must write.

The rendering of a whole conversation is not that. A generation prompt may open a thought that the finished
turn lacks, and many templates write a turn in another way once more messages follow it.
"""

from dataclasses import dataclass, replace

from nemo_lite.data.rows.conversations import Message
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.thoughts import EMPTY_THOUGHT, closes_thought, open_thought, reasoning_of
from nemo_lite.data.values import RowFault


@dataclass(frozen=True)
class Turn:
    prompt: str
    reply: str  # It runs through `end`.
    end: str  # The marker that ends the turn. It is empty if the template has none.
    rest: str = ""  # What the template writes after that, such as a newline.


def served_turn(template: ChatTemplate, messages: list[Message], index: int, options: Options) -> Turn:
    """The turn of `messages[index]`. Later messages have no part in it."""
    through = messages[: index + 1]
    try:
        prompt = template.render(messages[:index], options, generation_prompt=True)
        whole = template.render(through, options) + template.closing(through)
    except RowFault:
        if any(message["role"] == "user" for message in through):
            raise
        return _greeting(template, messages, index, options)
    markers, follows_prompt = template.markers, whole.startswith(prompt)
    if follows_prompt and not (markers.ends and markers.header):
        return Turn(prompt, whole[len(prompt) :], "")
    if not follows_prompt and index > 1 and messages[index - 1]["role"] == "assistant":
        # Some templates join an answer to the one right before it, so it is rendered without that one.
        alone = served_turn(template, [*messages[: index - 1], messages[index]], index - 1, options)
        return replace(alone, prompt=prompt)
    segments = template.segments(through, options, whole, [index], len(prompt) if follows_prompt else None)
    last = segments[-1]
    if follows_prompt:
        reply = whole[len(prompt) : last.stop]
    else:
        opening = prompt.rpartition(markers.header)[2]
        reply = whole[segments[0].start : last.stop].removeprefix(opening)
        if closes_thought(prompt):
            reply = EMPTY_THOUGHT.sub("", reply)
    return Turn(prompt, _closing_thought(prompt, reply, through[-1]), last.end, whole[last.stop :])


def _closing_thought(prompt: str, reply: str, message: Message) -> str:
    """A thought that the prompt opens gets the message's reasoning, if it has any, and is closed."""
    if (tags := open_thought(prompt)) is None:
        return reply
    opener, closer = tags
    if reply.lstrip().startswith(opener):
        reply = reply.lstrip().removeprefix(opener)
        reply = reply.lstrip() if prompt[-1].isspace() else reply
    thought, is_closed, answer = reply.partition(closer)
    if is_closed and thought.strip():
        return reply
    if reasoning := reasoning_of(message):  # DeepSeek R1's template deletes it even from the last turn.
        return f"{reasoning}\n{closer}\n\n{(answer if is_closed else reply).lstrip()}"
    return reply if is_closed else closer + reply


def _greeting(template: ChatTemplate, messages: list[Message], index: int, options: Options) -> Turn:
    """The template has no prompt for a turn before the user's first, so that is taken where it stands."""
    whole = template.render(messages, options) + template.closing(messages)
    segments = template.segments(messages, options, whole, [index])
    start, last = segments[0].start, segments[-1]
    return Turn(whole[:start], whole[start : last.stop], template.markers.stop_for(last.end))

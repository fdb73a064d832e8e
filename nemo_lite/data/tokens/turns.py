"""One turn of the assistant as it is served: the prompt that a server sends, and what the model must write.

The rendering of a whole conversation is not that. A generation prompt may open a thought that the finished
turn lacks, and many templates write a turn in another way once more messages follow it.
"""

from dataclasses import dataclass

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
    weight: float = 1


def served_turn(template: ChatTemplate, messages: list[Message], index: int, options: Options) -> Turn:
    """The turn of `messages[index]`. Later messages have no part in it."""
    before, message = messages[:index], messages[index]
    asked = [count for count, each in enumerate(before, 1) if each["role"] == "user"]
    try:
        prompt = template.render(before, options, generation_prompt=True)
        whole = _finished(template, [*before, message], options)
    except RowFault:
        if asked:
            raise
        return _greeting(template, messages, index, options)
    markers = template.markers
    if whole.startswith(prompt):
        if not (markers.ends and markers.header):
            return Turn(prompt, whole[len(prompt) :], "")
        last = template.segments([*before, message], options, whole, [index], after=len(prompt))[-1]
        reply = whole[len(prompt) : last.stop]
    else:
        # Some templates weave a turn into the calls or answers before it, so it is rendered without them.
        if asked and asked[-1] < index:
            before = before[: asked[-1]]
            whole = _finished(template, [*before, message], options)
        segments = template.segments([*before, message], options, whole, [len(before)])
        last, opening = segments[-1], prompt.rpartition(markers.header)[2]
        reply = whole[segments[0].start : last.stop].removeprefix(opening)
        if closes_thought(prompt):
            reply = EMPTY_THOUGHT.sub("", reply)
    return Turn(prompt, _closing_thought(prompt, reply, message), last.end, whole[last.stop :])


def _finished(template: ChatTemplate, messages: list[Message], options: Options) -> str:
    return template.render(messages, options) + template.closing(messages)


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
    whole = _finished(template, messages, options)
    segments = template.segments(messages, options, whole, [index])
    start, last = segments[0].start, segments[-1]
    return Turn(whole[:start], whole[start : last.stop], template.markers.stop_for(last.end))

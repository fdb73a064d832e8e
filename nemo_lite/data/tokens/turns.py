"""One turn of the assistant as it is served: the prompt that a server sends, and what the model must write.

The rendering of a whole conversation is not that. A generation prompt may open a thought that the finished
turn lacks, and many templates write a turn in another way once more messages follow it.
"""

from dataclasses import dataclass, replace

from nemo_lite.data.rows.conversations import Message
from nemo_lite.data.tokens.chat import ChatTemplate, Options
from nemo_lite.data.tokens.thoughts import EMPTY_THOUGHT, closes_thought, open_thought, reasoning_of
from nemo_lite.data.values import RowFault

_LONG_HISTORY = 24  # With fewer messages before a turn, rendering them all costs less than a shortcut.


@dataclass(frozen=True)
class Turn:
    prompt: str
    reply: str  # It includes `end`.
    end: str  # The marker that ends the turn. It is empty if the template has none.
    rest: str = ""  # What the template writes after that, such as a newline.
    weight: float = 1


def served_turn(template: ChatTemplate, messages: list[Message], index: int, options: Options) -> Turn:
    """The turn of `messages[index]`. Later messages have no part in it."""
    before, message = messages[:index], messages[index]
    # Each of these is the number of messages up to and including one of the user's.
    user_ends = [count for count, each in enumerate(before, 1) if each["role"] == "user"]
    try:
        prompt = template.render(before, options, generation_prompt=True)
        whole = template.render_closed([*before, message], options)
    except RowFault:
        if user_ends:
            raise
        return _greeting_turn(template, messages, index, options)
    markers = template.markers
    if whole.startswith(prompt):
        if not (markers.ends and markers.header):
            return Turn(prompt, whole[len(prompt) :], "")
        last = template.segments([*before, message], options, whole, [index], after=len(prompt))[-1]
        reply = whole[len(prompt) : last.stop]
    else:
        # Some templates merge a turn with the calls or answers before it, so it is rendered without them.
        if user_ends and user_ends[-1] < index:
            before = before[: user_ends[-1]]
            whole = template.render_closed([*before, message], options)
        segments = template.segments([*before, message], options, whole, [len(before)])
        last, opening = segments[-1], prompt.rpartition(markers.header)[2]
        reply = whole[segments[0].start : last.stop].removeprefix(opening)
        if closes_thought(prompt):
            reply = EMPTY_THOUGHT.sub("", reply)
    return Turn(prompt, _with_thought_closed(prompt, reply, message), last.end, whole[last.stop :])


def served_turns(
    template: ChatTemplate, messages: list[Message], indices: list[int], options: Options
) -> dict[int, tuple[Turn, list[Message]]]:
    """Each of these turns, and the messages that were rendered for it, with its own as the last.

    Rendering every turn's whole history takes time in the square of their number. So a turn that only adds
    to the one before is rendered with little history. Each run of such turns is then checked against its last
    one's true prompt, which must hold them all.
    """

    def in_full(index: int) -> tuple[Turn, list[Message]]:
        return served_turn(template, messages, index, options), messages[: index + 1]

    found: dict[int, tuple[Turn, list[Message]]] = {}
    run_ends: set[int] = set()
    for previous, index in zip([0, *indices], indices, strict=False):
        may_shorten = previous > _LONG_HISTORY
        if short := may_shorten and _added_to(
            found[previous][0], template, messages, previous, index, options
        ):
            run_ends = run_ends - {previous} | {index}
        found[index] = short or in_full(index)
    if all(found[index][0] == in_full(index)[0] for index in run_ends):
        return found
    return {index: in_full(index) for index in indices}


def _added_to(
    before: Turn, template: ChatTemplate, messages: list[Message], previous: int, index: int, options: Options
) -> tuple[Turn, list[Message]] | None:
    """The turn at `index`, if its prompt goes on from the turn `before`, which is at `previous`."""
    first = next(place for place in range(1, index) if messages[place]["role"] == "assistant")
    short = messages[:first] + messages[previous : index + 1]
    try:
        earlier, turn = (served_turn(template, short, place, options) for place in (first, len(short) - 1))
    except RowFault:
        return None
    if earlier.reply != before.reply or not turn.prompt.startswith(earlier.prompt + earlier.reply):
        return None
    return replace(turn, prompt=before.prompt + turn.prompt[len(earlier.prompt) :]), short


def _with_thought_closed(prompt: str, reply: str, message: Message) -> str:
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


def _greeting_turn(template: ChatTemplate, messages: list[Message], index: int, options: Options) -> Turn:
    """Some templates cannot prompt for a greeting. It is then cut out of the whole conversation."""
    whole = template.render_closed(messages, options)
    segments = template.segments(messages, options, whole, [index])
    start, last = segments[0].start, segments[-1]
    end = template.markers.ends[0] if last.end == template.markers.inner_end else last.end
    return Turn(whole[:start], whole[start : last.stop], end)

"""A long conversation's turns are those of a rendering with their whole history, at a far lower cost."""

import pytest

from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.turns import served_turn, served_turns
from tests.data.tokens.helpers import DAY, assistant, trl_template, user
from tests.data.tokens.test_every_template import CALL, RESULT, tokenizer_for

# The short history shows other numbers than the true one does.
NUMBERED = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{{ ' #%d' % loop.index if m.role == 'user' }}<|im_end|>
{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"""


def chat(turns):
    return [each for n in range(turns) for each in (user(f"Ask {n}"), assistant(f"Answer {n}"))]


def agent(turns):
    calls = [each for n in range(turns) for each in (CALL | {"reasoning_content": f"Why {n}"}, RESULT)]
    return [user("Ask"), *calls, assistant("Done")]


def template_of(name):
    text = NUMBERED if name == "numbered" else trl_template(name)
    return ChatTemplate(tokenizer_for(text), text, {}, DAY)


def answers_in(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe", "numbered"])
def test_every_turn_is_as_with_its_whole_history(name):
    template, messages = template_of(name), [*chat(15), *agent(4), *chat(3), *agent(2)]
    for indices in answers_in(messages), answers_in(messages)[::2]:
        found = served_turns(template, messages, indices, {})
        assert [turn for turn, _ in found.values()] == [
            served_turn(template, messages, i, {}) for i in indices
        ]


@pytest.mark.parametrize(("name", "conversation"), [("qwen2_5", chat), ("qwen3", agent)])
def test_twice_the_turns_render_twice_the_messages(name, conversation, monkeypatch):
    template, rendered = template_of(name), {}
    render = template.render

    def counting(messages, *args, **kwargs):
        rendered[turns] += len(messages)
        return render(messages, *args, **kwargs)

    monkeypatch.setattr(template, "render", counting)
    for turns in 60, 120:
        rendered[turns], messages = 0, conversation(turns)
        served_turns(template, messages, answers_in(messages), {})
    assert rendered[120] < 2.1 * rendered[60]

"""`data.chat_template=with_tools`, on templates that cannot write calls."""

import pytest

from nemo_lite.data.prompts import Prompter
from nemo_lite.rollouts.tools import check_template
from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import DAY, assistant, trl_template, user

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALLS = [{"type": "function", "function": {"name": "add", "arguments": {"a": each}}} for each in (1, "é")]
RESULTS = [{"role": "tool", "content": text} for text in "23"]
ROW = {
    "messages": [user("Q"), assistant("Wait.", tool_calls=CALLS), *RESULTS, assistant("A")],
    "tools": TOOLS,
}
WRITTEN = (
    'Wait.\n<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>\n'
    '<tool_call>{"name": "add", "arguments": {"a": "é"}}</tool_call>'
)


@pytest.mark.parametrize(
    ("template", "tokens", "end"),
    [("gemma3", ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>"), (None, [], "<|eos|>")],
)
def test_calls_are_trained_in_the_models_own_turns_and_parse_back(project, template, tokens, end):
    folder = project.model(template and trl_template(template), tokens)
    if template:
        with pytest.raises(NemoLiteError, match=r"data\.chat_template=with_tools"):
            project.prepare([ROW])
        plain = [{"messages": [user("Q"), assistant("A")]}]
        wrapped = project.prepare(plain, chat_template="with_tools")
        assert wrapped.train.fingerprint == project.prepare(plain).train.fingerprint
    else:
        (folder / "chat_template.jinja").unlink()
    data = project.prepare([ROW], chat_template="with_tools")
    assert project.row_targets(data.train) == [[WRITTEN + end, "A" + end]] and data.warnings == []
    (text,) = project.texts(data.train[0])
    assert '{"name": "add", "parameters": {}}' in text
    assert "<tool_response>2</tool_response>\n<tool_response>3</tool_response>" in text

    # An export has this template as its own, and naming it again changes nothing.
    (folder / "chat_template.jinja").write_text(data.tokenizer_changes.chat_template)
    settings = project.settings(chat_template="with_tools")
    prompter = Prompter(project.source, settings.data, DAY)
    assert prompter.template.text == data.tokenizer_changes.chat_template
    assert prompter.message(WRITTEN, []) == assistant("Wait.", tool_calls=CALLS)
    check_template(prompter, TOOLS)

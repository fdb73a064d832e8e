"""What a published template writes for a message is parsed back into that message."""

import re

import pytest

from nemo_lite.data.prompts import Prompter, Question, is_exact_match
from nemo_lite.data.replies import ReplyParser
from nemo_lite.data.values import RowFault
from tests.data.tokens.helpers import DAY, assistant, trl_template, user

ARGUMENTS = {"lake": "Garda, Italy", "zip": "25", "feet": True, "top": 3, "where": {"sides": ["n", None]}}
PROPERTIES = {key: {"type": "string", "description": key} for key in ("lake", "zip")}
SCHEMA = {"name": "depth", "description": "Depth", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"type": "function", "function": {"name": "depth", "arguments": ARGUMENTS}}
# One template for each form of markup.
NAMES = [
    *("cohere2", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "gemma4_v5", "gemma4_v10", "glm4moe"),
    *("glm4_7", "gptoss", "inkling", "laguna", "lfm2_2_5_v3", "llama3_1", "mistral_large_4", "muse_spark"),
    *("nemotron_3_nano", "olmo3_instruct_v2", "qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink"),
]


def prompter_for(project, template):
    tokens = re.findall(
        r"<[|\uff5c][^<>\s]+>|<\w+\|>|</?(?:think|assistant)>|\[/?THINK]|<\w+_of_\w+>", template
    )
    project.model(template, sorted(set(tokens)), max_position_embeddings=16384)
    data = project.settings().data
    return Prompter(project.source, data, DAY)


def served(prompter, answer, options):
    """The tokens of a prompt, and those of the turn that the template writes after it, without its end."""
    template, asked = prompter.template, [user("ASK")]
    prompt, whole = template.render(asked, options, True), template.render([*asked, answer], options)
    if whole.startswith(prompt):
        reply = whole.removeprefix(prompt)
    else:  # The prompt has a thought, open or empty, that the turn lacks or spells otherwise.
        header = template.markers.header
        reply = whole.rpartition("ASK")[2].partition(header)[2]
        if prompt.rstrip().endswith("<think>") and "</think>" not in reply:
            reply = "</think>" + reply
    tokens, stops = prompter.encode(reply, {}), prompter.stop_ids(True)
    tokens = tokens[len(prompter.encode("", {})) :]
    return prompter.encode(asked, options), tokens[: min(map([*tokens, *stops].index, stops))]


@pytest.mark.parametrize("name", NAMES)
def test_a_turn_is_parsed_into_its_message_and_any_start_of_it_goes_back_into_the_template(project, name):
    prompter = prompter_for(project, trl_template(name))
    turns = [assistant("ANSWER"), assistant("ANSWER", reasoning_content="THOUGHT")]
    turns += [assistant("", tool_calls=[CALL] * count, reasoning_content="THOUGHT") for count in (1, 2)]
    for turn in turns:
        options = {"tools": TOOLS} if "tool_calls" in turn else {}
        try:
            prompt, reply = served(prompter, turn, options)
        except RowFault:
            assert len(turn["tool_calls"]) == 2  # Llama 3 takes one call.
            continue
        text, expected = prompter.decode(reply), {"role": "assistant", "content": turn["content"]}
        expected |= {"reasoning_content": "THOUGHT"} if "THOUGHT" in text else {}
        expected |= {"tool_calls": [CALL] * text.count("Garda")} if "Garda" in text else {}
        message = prompter.message(prompter.decode(reply), prompt, TOOLS)
        for found in message, ReplyParser().parse(text, tools=TOOLS):
            assert found | {"content": found["content"].strip()} == expected
        if turn["content"] or "Garda" in text:
            answer = prompter.answer(Question([user("ASK")], turn, options))
            assert is_exact_match(message, answer) and not is_exact_match(assistant("OTHER"), answer)
        for length in range(len(reply) if turn["content"] else 0):
            cut = prompter.message(prompter.decode(reply[:length]), prompt)
            assert "ANSWER".startswith(cut["content"].strip()), prompter.decode(reply[:length])


def test_markup_that_the_template_lacks_is_text_and_its_own_tags_are_learned(project):
    text = '<think>a</think> <tool_call>{"name": "f"}</tool_call>'
    assert prompter_for(project, trl_template("llama3")).parser.parse(text, "") == assistant(text)
    own = prompter_for(project, re.sub("<(/?)think>", r"<\1muse>", trl_template("qwen3"))).parser
    assert own.parse("<muse>a</muse> b </muse>", "") == assistant("b </muse>", reasoning_content="a")
    assert own.parse("still a", "assistant\n<muse>\n") == assistant("", reasoning_content="still a")


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('<tool_call>{"name": "f", "argu', None),
        ('<tool_call>{"name": 3}</tool_call>', None),
        ("<function_calls>f(1)</function_calls>", None),
        (
            "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant<|channel|>commentary "
            "to=functions.f <|constrain|>json<|message|>{}",
            assistant("Wait", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}]),
        ),
    ],
)
def test_broken_calls_stay_text_and_gpt_oss_may_name_a_tool_after_the_channel(reply, expected):
    assert ReplyParser().parse(reply, "") == (expected or assistant(reply))

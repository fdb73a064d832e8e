"""The published templates whose turns are unusual, and what other trainers' rows become under them."""

import json
import re

import pytest

from nemo_lite.hf.export_files import describe_export
from nemo_lite.hf.source import GENERATION_CONFIG, eos_ids
from nemo_lite.support.errors import NemoLiteError
from tests.data.tokens.helpers import TRL_TEMPLATES, assistant, trl_template, user

SCHEMA = {
    "name": "depth",
    "description": "A lake's depth",
    "parameters": {"type": "object", "properties": {"lake": {"type": "string", "description": "Its name"}}},
}
TOOLS = [{"type": "function", "function": SCHEMA}]
RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": "1", "name": "depth"}
# Each family's stop token after an answer, and after a call.
STOPS = {
    "gemma3": ("<end_of_turn>", None),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "qwen3_5": ("<|im_end|>", "<|im_end|>"),
    "qwen3_6": ("<|im_end|>", "<|im_end|>"),
    "qwen3_8": ("<|im_end|>", "<|im_end|>"),
}
NAMES = sorted(path.stem for family in STOPS for path in TRL_TEMPLATES.glob(f"{family}*.jinja"))


def call(lake="Garda", content="", **more):
    function = {"name": "depth", "arguments": {"lake": lake}}
    return assistant(content, tool_calls=[{"id": "1", "type": "function", "function": function}], **more)


def use(project, name):
    template = trl_template(name)
    tokens = re.findall(r"<[|\uff5c][^<>\s]+>|<\w+\|>|</?(?:think|tool_call)>|<\w+_of_turn>", template)
    project.model(template, sorted(set(tokens)), max_position_embeddings=16384)


def stops(project, data):
    return {project.decode([id_]) for id_ in data.tokenizer_changes.stop_token_ids}


@pytest.mark.parametrize("name", NAMES)
def test_chats_reasoning_and_calls_train_and_stop_where_a_server_must(project, name):
    use(project, name)
    end, call_end = next(ends for family, ends in STOPS.items() if name.startswith(family))
    conversations = [
        [user("ASK"), assistant("MUTED", weight=0), user("ASK"), assistant("ANSWER")],
        [user("ASK"), assistant("ANSWER"), user("ASK")],
        [user("ASK"), assistant("ANSWER", reasoning_content="THOUGHT")],
    ]
    if call_end:
        conversations += [
            [user("ASK"), call(reasoning_content="THOUGHT")],
            [user("ASK"), call(), RESULT, assistant("ANSWER")],
            [user("ASK"), call(content="ASIDE"), RESULT, call("Como"), RESULT, assistant("ANSWER")],
            [user("ASK"), call("MUTED", weight=0), RESULT, assistant("ANSWER")],
        ]
    data = project.prepare([{"messages": each, "tools": call_end and TOOLS} for each in conversations])
    assert len(data.train) == len(conversations)
    for example in data.train:
        text, trained = project.texts(example)[0], "".join(project.targets(example))
        assert not re.search("ASK|MUTED|RESULT", trained)
        words = "ANSWER|THOUGHT|ASIDE|Garda|Como"
        assert re.findall(words, trained) == re.findall(words, text) != []
    assert project.targets(data.train[0])[0].endswith("ANSWER" + end)
    if call_end:
        if name.startswith("gemma4") and not project.texts(data.train[3])[0].endswith(call_end):
            call_end = end  # The first versions give a tool's result a turn of its own.
        assert project.targets(data.train[3])[0].endswith(call_end)
    exported = describe_export(project.source, None, data.tokenizer_changes, "float32")[GENERATION_CONFIG]
    assert stops(project, data) == {end, call_end or end}
    trained_stops = set(data.tokenizer_changes.stop_token_ids)
    assert set(eos_ids(json.loads(exported))) == project.source.stop_token_ids | trained_stops
    # Gemma 3's template writes no reasoning, and most of Gemma 4's write none in a last answer.
    writes_reasoning = not name.startswith("gemma") or name.startswith(("gemma4_v5", "gemma4_v10"))
    assert ("THOUGHT" in project.targets(data.train[2])[0]) == writes_reasoning
    assert any("even in the last turn" in warning for warning in data.warnings) != writes_reasoning


@pytest.mark.parametrize("task", ["sft", "dpo", "kto"])
@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("llama3_1_v2", "Deep<|eot_id|>"),
        ("cohere2", "Deep<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("inkling", "Deep<|end_message|><|content_model_end_sampling|>"),
        ("glm4moe", "Deep<|user|>"),
    ],
)
def test_targets_run_through_the_end_of_the_turn_and_no_further(project, name, ending, task):
    use(project, name)
    answer = {"prompt": [user("Q")], "completion": [assistant("Deep")]}
    rows = {
        "sft": [{"messages": [user("Q"), assistant("Deep")]}, answer],
        "dpo": [{"chosen": [user("Q"), assistant("Deep")], "rejected": [user("R"), assistant("No")]}],
        "kto": [answer | {"label": True}],
    }
    data = project.prepare(rows[task], task)
    for example in data.train:
        [target] = project.targets(example)
        assert target.endswith(ending) and "Q" not in target
    [stop] = stops(project, data)
    assert ending.endswith(stop)


def test_gpt_oss_goes_on_after_its_reasoning(project):
    use(project, "gptoss")
    [example] = project.prepare([{"messages": [user("Q"), assistant("A", thinking="Hm")]}]).train
    final = "<|start|>assistant<|channel|>final<|message|>A<|return|>"
    assert project.targets(example) == ["<|channel|>analysis<|message|>Hm<|end|>" + final]


def test_reasoning_is_found_where_a_users_turn_has_an_end_of_its_own(project):
    project.model(trl_template("laguna"), ["</assistant>", "<think>", "</think>"])
    rows = [{"messages": [user("Q"), assistant("A", **more)]} for more in ({}, {"reasoning": "Hm"})]
    plain, reasoned = map(project.targets, project.prepare(rows).train)
    assert plain == ["\nA\n</assistant>"] and reasoned == ["<think>\nHm\n</think>\nA\n</assistant>"]


def test_an_end_that_only_earlier_turns_have_is_a_stop_too(project):
    use(project, "olmo3_instruct")
    data = project.prepare([{"messages": [user("Q"), assistant("A")] * 2}])
    assert stops(project, data) == {"<|im_end|>", "<|eos|>"}


def test_other_trainers_spellings_of_a_call_give_the_same_tokens(project):
    use(project, "qwen3")
    thought, flat = "<think>\nLook it up.\n</think>\n\n", {"name": "depth", "arguments": {"lake": "Garda"}}
    twice = flat | {"arguments": json.dumps(json.dumps(flat["arguments"]))}
    parts = [{"type": "reasoning", "value": "Look it up."}, {"type": "tool_call", "value": json.dumps(flat)}]
    summary = [{"type": "summary_text", "text": "Look it up."}]
    turns = [
        [call(content=thought)],
        [assistant(thought), {"role": "tool_call", "content": json.dumps(flat)}],
        [{"from": "function_call", "value": thought + json.dumps(flat)}],
        [{"from": "function_call", "value": f"{thought}<tool_call>\n{json.dumps(flat)}\n</tool_call>"}],
        [assistant(thought, function_call=twice)],
        [assistant(parts, loss_weight=1.0)],
        [{"type": "reasoning", "summary": summary}, {"type": "function_call", "call_id": "1"} | flat],
    ]
    rows = [{"messages": [user("Q"), *turn], "tools": TOOLS} for turn in turns]
    for tools in {"tools": [SCHEMA]}, {"functions": [SCHEMA]}, {"tools": [{"type": "function"} | SCHEMA]}:
        rows.append({"messages": [user("Q"), call(content=thought)]} | tools)
    data = project.prepare(rows)
    assert [project.texts(example) for example in data.train] == [project.texts(data.train[0])] * len(rows)
    target = f"{thought}<tool_call>\n{json.dumps(flat)}\n</tool_call><|im_end|>"
    assert [project.targets(example) for example in data.train] == [[target]] * len(rows)
    assert data.warnings == []


def test_a_template_that_wants_arguments_as_a_string_gets_the_rows_own(project):
    use(project, "deepseekv3")
    as_string = assistant("", tool_calls=[{"name": "depth", "arguments": '{"lake":"Garda"}'}])
    own, written = project.prepare([{"messages": [user("Q"), turn]} for turn in (as_string, call())]).train
    assert '\n{"lake":"Garda"}\n' in project.targets(own)[0]
    assert '\n{"lake": "Garda"}\n' in project.targets(written)[0]


def test_a_turn_whose_call_is_not_written_is_no_target(project, tmp_path):
    use(project, "smollm2")
    rows = [{"messages": [user("Q"), call(), RESULT, assistant("Deep")]}]
    data = project.prepare(rows)
    assert project.targets(data.train[0]) == ["Deep<|im_end|>"]
    assert any("is not trained" in warning and "data.chat_template" in warning for warning in data.warnings)
    with pytest.raises(NemoLiteError, match=r"no usable row.*data\.chat_template"):
        project.prepare([{"prompt": [user("Q")], "completion": [call()]}])
    followed = project.prepare(rows, chat_template=str(TRL_TEMPLATES / "qwen2_5.jinja"))
    assert "Garda" in project.targets(followed.train[0])[0] and followed.warnings == []


def test_a_template_that_deletes_all_reasoning_asks_for_another(project):
    use(project, "deepseek_r1_distill")
    rows = [{"messages": [user("Q"), assistant("<think>\nHm.\n</think>\n\nA")]}]
    [warning] = project.prepare(rows).warnings
    assert "set data.chat_template" in warning and "last_turn" not in warning
    followed = project.prepare(rows, chat_template=str(TRL_TEMPLATES / "qwen3.jinja"))
    assert "Hm." in project.targets(followed.train[0])[0] and followed.warnings == []


def test_a_flat_schema_is_written_as_a_server_gets_it(project):
    use(project, "qwen2_5")
    data = project.prepare([{"messages": [user("Q"), call()], "tools": json.dumps([SCHEMA])}])
    assert json.dumps(TOOLS[0]) in project.texts(data.train[0])[0]

"""The published templates whose turns are unusual, and what other trainers' rows become under them."""

import json
import re

import pytest

from nemo_lite.hf.config_file import eos_ids
from nemo_lite.hf.export_files import describe_export
from nemo_lite.hf.side_files import GENERATION_CONFIG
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
NAMES = ["gemma3", "gemma4", "gemma4_v10", "glm4moe", "glm5", "gptoss", "qwen3_5_think", "qwen3_6", "qwen3_8"]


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
def test_chats_and_calls_train_and_stop_where_a_server_must(project, name):
    use(project, name)
    end, call_end = next(ends for family, ends in STOPS.items() if name.startswith(family))
    conversations = {
        "ANSWER": [user("ASK"), assistant("MUTED", weight=0), user("ASK"), assistant("ANSWER"), user("ASK")]
    }
    if call_end:
        conversations |= {
            "Garda": [user("ASK"), call()],
            "ASIDE Garda Como ANSWER": [
                *(user("ASK"), call(content="ASIDE"), RESULT, call("Como"), RESULT, assistant("ANSWER"))
            ],
            "Como": [user("ASK"), call("MUTED", weight=0), RESULT, call("Como")],
        }
    data = project.prepare(
        [{"messages": each, "tools": call_end and TOOLS} for each in conversations.values()]
    )
    targets = ["".join(row) for row in project.row_targets(data.train)]
    words = "ASK|MUTED|RESULT|ANSWER|ASIDE|Garda|Como"
    assert [sorted(re.findall(words, row)) for row in targets] == [
        sorted(row.split()) for row in conversations
    ]
    assert targets[0].endswith("ANSWER" + end)
    assert not call_end or targets[1].endswith(call_end)
    exported = describe_export(project.source, None, data.tokenizer_changes, "float32")[GENERATION_CONFIG]
    assert stops(project, data) == {end, call_end or end}
    trained_stops = set(data.tokenizer_changes.stop_token_ids)
    assert set(eos_ids(json.loads(exported))) == project.source.stop_token_ids | trained_stops


@pytest.mark.parametrize("task", ["sft", "dpo", "kto"])
@pytest.mark.parametrize(
    ("name", "options", "prompt_end", "target"),
    [
        ("gemma4_v10", {}, "<|channel>thought\n<channel|>", "A<turn|>"),
        ("qwen3", {"enable_thinking": False}, "<think>\n\n</think>\n\n", "A<|im_end|>"),
        ("qwen3_5_think", {}, "assistant\n<think>\n", "\n</think>\n\nA<|im_end|>"),
        ("glm4_7", {}, "<|assistant|><think>", "</think>A<|user|>"),
        ("olmo3_think", {}, "assistant\n<think>", "</think>A<|eos|>"),
    ],
)
def test_every_form_of_row_follows_the_generation_prompt(project, name, options, prompt_end, target, task):
    use(project, name)
    question, answer, other = [user("Q")], [assistant("A")], [assistant("B")]
    rows = [{"messages": question + answer}, {"prompt": question, "completion": answer}]
    if task == "dpo":
        rows = [{"chosen": question + answer, "rejected": question + other}]
        rows += [{"prompt": question, "chosen": answer, "rejected": other}]
    rows = [row | {"label": True} for row in rows] if task == "kto" else rows
    for example in project.prepare(rows, task, chat_template_kwargs=options).train:
        assert project.targets(example) == [target]
        [tokens, is_target] = example.sequences[0].tokens, example.sequences[0].is_target
        assert project.decode(tokens[: is_target.argmax()]).endswith(prompt_end)
        assert task == "sft" or example.prompt_length == is_target.argmax()


@pytest.mark.parametrize("name", ["gemma4_v10", "mistral_v2"])
def test_an_answer_right_after_another_is_trained_once(project, name):
    use(project, name)
    examples = project.prepare([{"messages": [user("Q"), assistant("ONE"), assistant("TWO")]}]).train
    assert re.findall("ONE|TWO", "".join(project.row_targets(examples)[0])) == ["ONE", "TWO"]


def test_a_head_reads_the_whole_rendered_text(project):
    use(project, "gemma4_v10")
    [pair] = project.prepare([{"prompt": [user("Q")], "chosen": "A", "rejected": "B"}], "reward").train
    assert project.texts(pair)[0].endswith("<|turn>model\nA<turn|>\n")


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


def test_a_prediction_with_channels_is_trained_as_it_was_written(project):
    use(project, "gptoss")
    written = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>A"
    row = {"messages": [user("Q"), assistant("B")], "prediction": written}
    [example] = project.prepare([row], columns={"response": "prediction"}).train
    assert project.targets(example) == [written + "<|return|>"]


def test_gpt_oss_goes_on_after_its_reasoning(project):
    use(project, "gptoss")
    [example] = project.prepare([{"messages": [user("Q"), assistant("A", thinking="Hm")]}]).train
    final = "<|start|>assistant<|channel|>final<|message|>A<|return|>"
    assert project.targets(example) == ["<|channel|>analysis<|message|>Hm<|end|>" + final]


def test_reasoning_is_found_where_a_users_turn_has_an_end_of_its_own(project):
    project.model(trl_template("laguna"), ["</assistant>", "<think>", "</think>"])
    thinking = {"messages": [user("Q"), assistant("A", reasoning="Hm")], "enable_thinking": True}
    plain, reasoned = map(project.targets, project.prepare([{"query": "Q", "response": "A"}, thinking]).train)
    assert plain == ["\nA\n</assistant>"] and reasoned == ["\nHm\n</think>\nA\n</assistant>"]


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


@pytest.mark.parametrize("task", ["sft", "kto", "seq_cls"])
def test_a_second_call_that_the_template_drops_is_refused(project, task):
    use(project, "gptoss")
    both = assistant("", tool_calls=call()["tool_calls"] + call("Como")["tool_calls"])
    rows = [
        {"messages": [user("Q"), both, RESULT, RESULT, assistant("Deep")], "label": each} for each in (1, 0)
    ]
    with pytest.raises(NemoLiteError, match=r"2 of 2 rows with a tool call .*data\.chat_template"):
        project.prepare(rows, task)
    assert len(project.prepare(rows, task, chat_template=str(TRL_TEMPLATES / "qwen2_5.jinja")).train) == 2


def test_reasoning_that_the_template_deletes_fills_the_thought_that_its_prompt_opens(project):
    use(project, "deepseek_r1_distill")
    data = project.prepare([{"messages": [user("Q"), assistant("<think>\nHm.\n</think>\n\nA")]}])
    assert "<think>\nHm.\n</think>\n\nA<" in project.texts(data.train[0])[0]
    assert project.targets(data.train[0])[0].startswith("Hm.") and data.warnings == []


def test_a_flat_schema_is_written_as_a_server_gets_it(project):
    use(project, "qwen2_5")
    data = project.prepare([{"messages": [user("Q"), call()], "tools": json.dumps([SCHEMA])}])
    assert json.dumps(TOOLS[0]) in project.texts(data.train[0])[0]

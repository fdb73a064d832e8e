import math
import time
from dataclasses import replace

import pytest

from nemo_lite import NemoLiteError
from tests.rewards.helpers import group, rewards_for, scored

WORKED = "She sells 16 - 7 = <<16-7=9>>9 boxes.\nThat is 9 * $200 = $<<9*200=1800>>1,800 a day.\n#### 1,800"


def values(overrides, *groups):
    scores = scored(rewards_for(*overrides), list(groups))
    return [None if math.isnan(each) else each for some in scores.values.values() for each in some[:, 0]]


def test_math_compares_final_answers():
    cases = [
        (WORKED, WORKED, 1),
        (WORKED, "At $200 each, she makes $1,800.", 1),
        (WORKED, r"So it is \boxed{1800}, from 9 boxes.", 1),
        (WORKED, "1800 is a guess.\n#### 9", 0),
        (WORKED, "<think>It is 1800", 0),
        (WORKED, "<think>It is 9.</think>1800", 1),
        (WORKED, "It is 1800.", 1),
        (WORKED, "1800 boxes", 1),
        (WORKED, "Answer:**1,800**", 1),
        (WORKED, "", 0),
        (r"\frac{1}{2}", "The answer is 0.5", 1),
        ("x^2+1", "It is $1+x^2$.", 1),
        ("x^2+1", "It is $1$.", 0),
        (-3, "#### -3", 1),
        (0, "0", 1),
        ("Nobody knows this.", "7", None),
        (None, "7", None),
    ]
    found = values(["rewards=math"], *(group([reply], solution=solution) for solution, reply, _ in cases))
    assert found == [score for *_, score in cases]


def test_no_answer_hangs_math():
    started = time.monotonic()
    replies = [r"$\boxed{9^{9^{9^{9}}}!}$", "7"]
    assert values(["rewards=math", "task.reward_timeout=1"], group(replies, solution="7")) == [0, 1]
    assert time.monotonic() - started < 120


def test_exact_match_leaves_out_the_thought():
    replies = ["Paris", " Paris\n", "<think>Lyon?</think>Paris", "paris", "<think>Paris"]
    assert values(["rewards=exact_match"], group(replies, solution="Paris")) == [1, 1, 1, 0, 0]


def test_think_format_wants_one_closed_thought_and_an_answer():
    wrong = [
        "b",
        "<think>a",
        "a</think>b",
        "<think>a</think>",
        "<think></think>b",
        "<think>a</think>b<think>",
    ]
    parsed = [[{"role": "assistant", "content": "b", "reasoning_content": "a"}]]
    groups = [
        group(["<think>a</think>b", *wrong]),
        group(["a</think>b", "a"], prompt="Well? <think>"),
        replace(group(["a</think>b"]), parsed=parsed),
    ]
    assert values(["rewards=think_format"], *groups) == [1, *[0] * len(wrong), 1, 0, 1]


def test_overlong_is_trls_soft_punishment():
    from trl.rewards import get_soft_overlong_punishment

    texts = group(["a" * length for length in range(14, 22)])
    theirs = get_soft_overlong_punishment(20, 4)(texts.completion_ids)
    assert values(["rewards=overlong", "generate.max_new_tokens=20"], texts) == pytest.approx(theirs)
    assert values(["rewards=overlong", "+rewards.overlong.buffer=0"], group(["a"], is_cut=True)) == [-1]


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def test_tool_calls_compares_names_and_arguments_in_any_order():
    wanted = [call("add", a=1, b=2), call("now")]
    made = [
        [call("now"), call("add", b=2.0, a=1)],
        [call("now"), call("add", a=True, b=2)],
        [call("add", a=1, b=2)],
        [*wanted, call("now")],
        [],
    ]
    parsed = [[{"role": "assistant", "content": "", "tool_calls": calls}] for calls in made]
    solutions = [{"role": "assistant", "content": "", "tool_calls": wanted}, wanted, "No tool is needed."]
    groups = [replace(group(["?"] * 5, solution=each), parsed=parsed) for each in solutions]
    found = values(["rewards=tool_calls", "+rewards.tool_calls.names_only=0.25"], *groups)
    assert found == [1, 0.25, 0, 0, 0] * 2 + [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+rewards.a=maths", "none of the built-in rewards: math, "),
        ("+rewards.a={weight:2}", "rewards.a needs a function or a model"),
        ("+rewards.a={function:math,weight:high}", "rewards.a.weight cannot be 'high'"),
        ("+rewards.a={function:math,strict:true}", "rewards.a.strict is not an option of math"),
        ("+rewards.overlong={buffer:-1}", "rewards.overlong.buffer cannot be -1"),
        ("+rewards.a=nowhere.f", "rewards.a: nowhere.f cannot be imported"),
        ("+rewards.a=math.pi", "is a float, not a Python function"),
        ("+rewards.a=os.path.basename", "takes no `completions`"),
        ("+rewards.a={function:os.path.basename,completions:1}", "each call passes it"),
        ("+rewards.a={model:nemo_lite/samples/tiny_model}", "rewards.a.model: .* is no reward model"),
    ],
)
def test_a_wrong_entry_is_refused(override, message):
    with pytest.raises(NemoLiteError, match=message):
        rewards_for(override)


def test_the_config_gives_the_order_and_the_weights():
    overrides = ["rewards=[think_format,math,overlong]", "rewards.math.weight=0.5", "rewards.overlong=null"]
    functions = [lambda completions: [], lambda completions: []]
    weights = rewards_for(*overrides, functions=functions).weights
    assert list(weights.items()) == [("think_format", 1), ("math", 0.5), ("lambda", 1), ("lambda_2", 1)]
    assert not rewards_for()

import asyncio
import math
import re
import signal
import sys
import threading
import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

from nemo_lite import NemoLiteError
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.rewards import Environment, RewardFailed
from nemo_lite.support.threads import OwnThread
from tests.rewards.helpers import CPU, QUESTION, group, on_ranks, rewards_for, scored


def length(completions, scale=1):
    return [scale * len(each[0]["content"]) for each in completions]


def test_a_function_gets_trls_keywords_and_cannot_edit_anothers():
    seen = []

    def vandal(prompts, completions, completion_ids, tags, **_):
        prompts[0][0].clear(), completions[0][0].clear(), completion_ids[0].clear(), tags[0].clear()
        assert tags[1] == ["x"]
        return torch.tensor([1.0, 2.0])

    def witness(**keywords):
        seen.append(keywords)
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))  # Only the main thread may.
        return [None, True]

    rewards = rewards_for(
        f"+rewards.long={{function:{__name__}.length,weight:0.5,scale:10}}", functions=[vandal, witness]
    )
    scores = scored(
        rewards.for_rows("data.train", [{"tags": []}, {"level": 1}]), [group(["a", "bc"], tags=["x"])]
    )
    state, *_ = (seen[0].pop(name) for name in ("trainer_state", "log_metric", "log_extra"))
    assert (state.global_step, state.max_steps) == (3, 10)
    assert seen == [
        {
            "prompts": [QUESTION] * 2,
            "completions": group(["a", "bc"]).completions,
            "completion_ids": [[97], [98, 99]],
            "tags": [["x"]] * 2,
            "level": [None] * 2,
        }
    ]
    np.testing.assert_equal(scores.values[0], [[10, 1, math.nan], [20, 2, 1]])
    assert scores.totals(0).tolist() == [6, 13]
    with pytest.raises(NemoLiteError, match=r"rewards.vandal .* needs tags, which no row of data.val has"):
        rewards.for_rows("data.val", [{"tags": None, "level": 1}])


def test_trls_own_rewards_work():
    overrides = [
        "+rewards.right=trl.rewards.accuracy_reward",
        "+rewards.form=trl.rewards.think_format_reward",
        "+rewards.long={function:trl.rewards.get_soft_overlong_punishment,max_completion_len:9,soft_punish_cache:0}",
    ]
    scores = scored(
        rewards_for(*overrides), [group([r"<think>a</think>\boxed{4}", r"\boxed{5}"], solution="4")]
    )
    assert scores.values[0].tolist() == [[1, 1, -1], [0, 0, 0]]
    assert scores.extras[0][1]["solution"] == "4"


def test_rewards_run_during_the_generation_and_async_ones_together():
    was_called, meeting = threading.Event(), asyncio.Barrier(4)

    def plain(completions):
        was_called.set()
        return [0]

    class Judge:
        async def __call__(self, completions, score=1):
            await meeting.wait()  # Only both functions' calls for both groups can pass it.
            return [score]

    def generate():
        yield 0, group(["a"])
        assert was_called.wait(30)
        yield 1, group(["b"])

    rewards = rewards_for("task.reward_timeout=30", functions=[plain, Judge(), partial(Judge(), score=2)])
    scores = scored(rewards, generate())
    assert scores.names == ["plain", "Judge", "Judge_2"]
    assert [each.tolist() for each in scores.values.values()] == [[[0, 1, 2]]] * 2


def test_an_environments_reward_is_one_more():
    class Maze:
        def get_reward(self):
            return 2

    class Shop:
        async def get_reward(self):
            return 3

    groups = [
        replace(group(["a"]), environments=[Environment(kind(), OwnThread())])
        for kind in (Maze, Shop, object)
    ]
    scores = scored(rewards_for(), groups)
    assert scores.weights == {"Maze": 1, "Shop": 1}
    np.testing.assert_equal([scores.totals(index) for index in range(3)], [[2], [3], [math.nan]])
    assert scores.summary("val_") == {
        **{"val_reward": 2.5, "val_rewards/Maze": 2, "val_rewards/Shop": 3, "val_pass_at_k": 1}
    }


async def sleeps(completions):
    await asyncio.sleep(600)


async def exits(completions):
    sys.exit(3)


def stubborn(completions):
    try:
        time.sleep(600)
    except BaseException:
        time.sleep(600)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda completions: 1 / 0, r"It raised ZeroDivisionError: .*test_functions.py, line"),
        (lambda completions: [math.nan], "It returned nan"),
        (lambda completions: np.array([math.inf]), "It returned inf"),
        (lambda completions: ["1"], "It returned '1'"),
        (lambda completions: [1, 2], "It returned 2 values for 1 completions"),
        (lambda completions: 1.0, "It returned 1.0, and not a list"),
        (lambda completions: re.match("(a+)+b", "a" * 99), "A call took more than task.reward_timeout=0.2 "),
        (stubborn, "A call took more"),
        (sleeps, "A call took more"),
        (exits, "It raised SystemExit: 3"),
    ],
)
def test_a_failure_names_the_reward_once_the_generation_has_ended(function, cause):
    finished = ((index, group(["a"])) for index in range(1))
    with pytest.raises(RewardFailed, match=rf"The reward \w+ \(\w+\) failed. {cause}"):
        scored(rewards_for("task.reward_timeout=0.2", functions=[function]), finished)
    assert finished.gi_frame is None


def test_the_generations_error_is_passed_on():
    def generate():
        yield 0, group(["a"])
        raise NemoLiteError("not finite")

    with pytest.raises(NemoLiteError, match=r"^not finite$"):
        scored(rewards_for(functions=[length]), generate())


def test_each_completion_is_scored_once_and_every_rank_gets_all():
    calls = []

    def logged(completions, log_metric, log_extra):
        calls.extend(lengths := length(completions))
        log_metric("mean_length", np.mean(lengths))
        log_extra("rank", np.full(len(lengths), dist.get_rank()))
        return lengths

    def fails_on_one_rank(completions):
        return length(completions) if dist.get_rank() == 0 else []

    good, bad = (rewards_for(functions=[each]) for each in (logged, fails_on_one_rank))

    def work():
        def generate():
            for index in 2, 0, 1:
                dist.barrier()
                yield index, group(["a" * (2 * index + 1), "a" * (2 * index + 2)])

        scores = good.score(generate(), dist.group.WORLD, CPU)
        with pytest.raises(RewardFailed, match="fails_on_one_rank"):
            bad.score(generate(), dist.group.WORLD, CPU)
        return gather_objects((scores, sorted(calls)), dist.group.WORLD)

    results = on_ranks(work, "trainer.devices=2")
    assert [theirs for _, theirs in results] == [[1, 2, 5, 6], [3, 4]]
    for scores, _ in results:
        assert [scores.totals(index).tolist() for index in scores.values] == [[1, 2], [3, 4], [5, 6]]
        assert scores.metrics == {"mean_length": pytest.approx(3.5)}
        assert [extras[1] for extras in scores.extras.values()] == [{"rank": 0}, {"rank": 1}, {"rank": 0}]

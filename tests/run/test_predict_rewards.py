"""`predict` and `evaluate` with rewards, and training on the winners."""

import json
import math

import pytest

from nemo_lite import NemoLiteError, evaluate, predict
from nemo_lite.commands.inference.reply_log import ReplyLog
from tests.data.tokens.helpers import Project, trl_template
from tests.models import write_rows
from tests.run.test_generate import CHATS, metrics, model, stop_ids  # noqa: F401 (a fixture)
from tests.settings import config_for

SAMPLED = ("generate.temperature=1.5", "generate.samples=4", "generate.max_new_tokens=6")


def tokens(completion_ids, id, log_extra):
    """Longer is better, so the replies that were cut off score highest."""
    log_extra("last", [ids[-1] for ids in completion_ids])
    return [None if row == 4 else len(ids) / 4 for ids, row in zip(completion_ids, id, strict=True)]


def run(command, out, model, rows, *overrides, rewards=(tokens,)):  # noqa: F811
    given = [
        f"model.path={model}",
        f"data.test={write_rows(out.with_suffix('.jsonl'), rows)}",
        f"output_dir={out}",
    ]
    command(config_for("trainer.accelerator=cpu", *given, *overrides), rewards=list(rewards))
    if command is predict:
        return [json.loads(line) for line in (out / "predictions.jsonl").read_text().split("\n")[:-1]]


def test_the_best_finished_sample_wins_in_any_layout_and_is_trained(tmp_path, model):  # noqa: F811
    rows, options = [*CHATS, {"messages": 3}], (*SAMPLED, "data.bad_rows=skip", "generate.min_reward=0.5")
    *lines, unscored, bad = run(predict, tmp_path / "out", model, rows, *options)
    assert bad["best"] is bad["scores"] is None and "bad row: messages must be" in bad["left_out"]
    assert unscored["best"] is None and unscored["scores"] == [None] * 4
    replies, all_scores, lost_by_its_cut = ReplyLog(tmp_path / "out").replies(), [], False
    for row, line in enumerate(lines):
        scores = [(len(replies[row, n].tokens) + (not replies[row, n].is_cut)) / 4 for n in range(4)]
        able = [n for n in range(4) if not replies[row, n].is_cut and scores[n] >= 0.5]
        assert line["scores"] == line["rewards"]["tokens"] == scores
        assert line["best"] == (line["prediction"][max(able, key=scores.__getitem__)] if able else None)
        assert all(line["extras"][n]["last"] in stop_ids(model) for n in able)
        lost_by_its_cut |= scores.index(max(scores)) not in able
        all_scores.append(scores)
    mean = pytest.approx(math.fsum(map(sum, all_scores)) / 16)
    passed = sum(max(scores) >= 1 for scores in all_scores) / 4
    assert metrics(tmp_path / "out") == {
        "test_reward": mean,
        "test_rewards/tokens": mean,
        "test_pass_at_k": passed,
    }
    assert lost_by_its_cut
    assert run(predict, tmp_path / "split", model, rows, *options, "trainer.devices=2")[:4] == lines

    project = Project(tmp_path)
    data = project.prepare(str(tmp_path / "out/predictions.jsonl"), columns={"response": "best"})
    winners = [[line["best"] + "<|im_end|>"] for line in lines if line["best"] is not None]
    assert project.row_targets(data.train) == winners != []


def test_a_failed_reward_keeps_the_replies_for_another_try(tmp_path, model):  # noqa: F811
    with pytest.raises(NemoLiteError, match=r"The reward lambda .* resume=auto scores them"):
        run(predict, tmp_path / "out", model, CHATS, *SAMPLED, rewards=[lambda completions: 1 / 0])
    logged = (tmp_path / "out/replies.jsonl").read_text()
    lines = run(predict, tmp_path / "out", model, CHATS, *SAMPLED, "resume=auto", "generate.min_reward=0")
    assert (tmp_path / "out/replies.jsonl").read_text() == logged
    assert lines == run(predict, tmp_path / "fresh", model, CHATS, *SAMPLED)


def test_evaluate_scores_the_replies_of_predict(tmp_path, model):  # noqa: F811
    rows = [row | {"messages": [*row["messages"], {"role": "assistant", "content": "A"}]} for row in CHATS]
    for command in predict, evaluate:
        run(command, tmp_path / command.__name__, model, rows, "generate.max_new_tokens=12")
    theirs = metrics(tmp_path / "evaluate")
    assert theirs["test_reward"] == metrics(tmp_path / "predict")["test_reward"] and "test_loss" in theirs
    run(evaluate, tmp_path / "sampled", model, rows, *SAMPLED)
    (kept,) = (tmp_path / "sampled/replies").iterdir()
    assert {json.loads(line)["sample"] for line in kept.read_text().splitlines()} == {0, 1, 2, 3}


def test_tools_that_the_template_would_drop_are_refused(tmp_path):
    folder = Project(tmp_path).model(trl_template("gemma3"))
    with pytest.raises(NemoLiteError, match=r"data\.chat_template=with_tools"):
        run(predict, tmp_path / "out", folder, [CHATS[0] | {"tools": [{"name": "look"}]}])

"""`predict` with a language model: replies to each row of `data.test`, and their rewards."""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.coordinator import Coordinator
from nemo_lite.commands.inference.predictions import best_of, exact_match_metric, write_predictions
from nemo_lite.commands.inference.questions import AS_QUERY, Questions
from nemo_lite.commands.inference.replier import Replier
from nemo_lite.commands.inference.reply_log import ReplyLog
from nemo_lite.config.schema import Settings
from nemo_lite.config.unused_keys import check_without_rewards
from nemo_lite.data.prompts import Prompter, Question, is_exact_match
from nemo_lite.data.readers.sources import find_sources
from nemo_lite.data.rows.table import read_rows
from nemo_lite.generation.completions import Completion, requests_for
from nemo_lite.generation.requests import Decoding, Reply, Request
from nemo_lite.hf.fingerprint import weight_hashes
from nemo_lite.hf.source import ModelSource
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.rewards import Group, RewardFailed, Rewards, Scores
from nemo_lite.rewards.groups import with_nulls
from nemo_lite.rollouts.turns import Rollout, group_of
from nemo_lite.support import console
from nemo_lite.support.cache import hash_of
from nemo_lite.support.errors import NemoLiteError

_REPLY_COLUMNS = ("prediction", "finish_reason", "message")
_REWARD_COLUMNS = ("scores", "best", "rewards")

type _Replies = dict[tuple[int, int], Reply]  # By their rows and samples.


@dataclass(frozen=True)
class _GenerateOnRank:
    """What every rank runs. The first logs the replies as they come."""

    replier: Replier
    questions: Questions
    requests: list[Request]
    done: _Replies  # An earlier job's replies, which are scored again.
    rewards: Rewards
    stop_ids: list[int]
    log: ReplyLog
    date: datetime.date

    def __call__(self) -> Scores | None:
        if not self.rewards:
            for _ in self._replies():
                pass
            return None
        return self.rewards.score(self._groups(), self.replier.control(), self.replier.device())

    def _replies(self) -> Iterable[tuple[tuple[int, int], Reply]]:
        if not self.requests:
            return []
        if self.replier.settings.trainer.enable_progress_bar:
            return console.track(self._generated(), len(self.requests), "Generating")
        return self._generated()

    def _generated(self) -> Iterator[tuple[tuple[int, int], Reply]]:
        settings, data = self.replier.settings, self.replier.settings.data
        decode = Prompter(self.replier.source, data, self.date).decode if settings.generate.stop else None
        most_replies = data.micro_batch_size or (
            data.global_batch_size if data.is_given("global_batch_size") else None
        )
        decoding = Decoding(settings.generate, self.stop_ids, decode, most_replies, data.micro_batch_tokens)
        with self.replier.loaded() as generator:
            for ended in generator(self.requests, decoding):
                replies = {_row_and_sample(self.requests[index]): each for index, each in ended.items()}
                if dist.get_rank() == 0:
                    self.log.append(replies)
                yield from replies.items()

    def _groups(self) -> Iterator[tuple[int, Group]]:
        settings, questions = self.replier.settings, self.questions
        prompter = Prompter(self.replier.source, settings.data, self.date)
        waiting: dict[int, dict[int, Reply]] = defaultdict(dict)
        for (index, sample), reply in chain(self.done.items(), self._replies()):
            waiting[index][sample] = reply
            if len(waiting[index]) == settings.generate.samples:
                question, rollouts = Question.of((row := questions.rows[index]).fields), []
                requests = requests_for(questions.tokens[index], prompter, settings.generate, ())
                for number, each in sorted(waiting.pop(index).items()):
                    rollouts.append(
                        Rollout(index, number, question.prompt, question.options, requests[number])
                    )
                    rollouts[-1].add_turn(each, prompter, settings.generate.stop)
                yield index, group_of(row, rollouts, prompter)


def launch(
    config: DictConfig, settings: Settings, source: ModelSource, functions: Sequence[Callable[..., Any]] = ()
) -> None:
    if settings.resume not in (None, "auto"):
        raise NemoLiteError("predict goes on only in its own output_dir: set resume=auto.")
    with Coordinator.start(settings) as ranks:
        folder = ranks.choose_folder(config, settings.output_dir, "predict")
        log = ReplyLog(folder.path)
        date = ranks.once(lambda: _check_folder(folder, log, settings))
        data, dtype = settings.data, ranks.hardware.runtime.dtype
        with ranks.without_timeout():
            rewards, prompter = Rewards.of(settings, functions), Prompter(source, data, date)
            check_without_rewards(settings, bool(rewards))
            rows = read_rows(
                find_sources("data.test", data.test or []), data, settings.cache_path, bool(rewards)
            )
            questions = Questions.read(rows, prompter, settings)
            # Unlike `data`, the config lacks the options that were inherited from the model's run.
            if not questions.conversations and (data.chat_template or config.data.chat_template_kwargs):
                raise NemoLiteError(
                    f"The chat template's keys have no effect, as no prompt is a conversation. {AS_QUERY}"
                )
            if rewards:
                used = (row for index, row in enumerate(rows.with_faults()) if index in questions.tokens)
                columns = (prompter.reward_columns(row, Question.of(row.fields)) for row in used)
                rewards = rewards.for_rows("data.test", columns)
            stop_ids = prompter.stop_ids(bool(questions.conversations))
            replier = Replier.place(settings, source, ranks.hardware)
            invariants = _invariants(settings, source, questions, stop_ids, dtype)
        ranks.check_same_inputs(settings, lambda: invariants)

        def claim() -> _Replies:
            ranks.lock(folder)
            _check_folder(folder, log, settings)
            log.begin(date, invariants)
            folder.write_config(config)
            return log.replies()

        done, scores = ranks.once(claim), None
        requests = [
            each
            for row, tokens in questions.tokens.items()
            for each in requests_for(tokens, prompter, settings.generate, (settings.seed, row))
            if _row_and_sample(each) not in done
        ]
        if done:
            console.info(f"{len(done):,} replies are there already, and {len(requests):,} remain.")
        if requests or rewards:
            work = _GenerateOnRank(
                replier, questions, requests, done if rewards else {}, rewards, stop_ids, log, date
            )
            try:
                scores = run_on_ranks(work, replier.hardware, ranks.timeout)
            except RewardFailed as failure:
                raise RewardFailed(f"{failure} The replies are kept, and resume=auto scores them.") from None
            except NemoLiteError:
                # Without a reply there is nothing to go on from, so the folder is left free for another try.
                if console.is_first_rank() and not log.replies():
                    log.path.unlink()
                    folder.config.unlink()
                raise
        ranks.once(lambda: _finish(folder, questions, prompter, log.replies(), scores, settings))


def _check_folder(folder: RunFolder, log: ReplyLog, settings: Settings) -> datetime.date:
    """Return the date for the chat template. A resumed job keeps the date of its first start."""
    if (date := log.date()) is None or settings.resume is None:
        folder.check_unused(can_resume=date is not None)
    return date or datetime.date.today()


def _invariants(
    settings: Settings, source: ModelSource, questions: Questions, stop_ids: list[int], dtype: torch.dtype
) -> dict[str, Any]:
    """The rewards are not among them, so a finished job can be scored anew."""
    weights = weight_hashes(source, settings.cache_path)
    options = settings.generate.model_dump(exclude={"min_reward", "val_samples", "val_temperature"})
    options |= {key: options[key] or None for key in ("top_k", "min_p", "stop")}  # Version 0.1 logged none.
    return {f"generate.{key}": value for key, value in options.items()} | {
        "seed": settings.seed if settings.generate.temperature else None,
        "precision": str(dtype),
        "model.path": hash_of([*weights, source.config, stop_ids]),
        "data.test": hash_of(list(questions.tokens.items())),
    }


def _row_and_sample(request: Request) -> tuple[int, int]:
    return request.seed[1], request.seed[2]


def _finish(
    folder: RunFolder,
    questions: Questions,
    prompter: Prompter,
    replies: _Replies,
    scores: Scores | None,
    settings: Settings,
) -> None:
    samples, rows = settings.generate.samples, questions.rows
    has_extras = scores is not None and any(any(each) for each in scores.extras.values())
    names = _REPLY_COLUMNS + (_REWARD_COLUMNS if scores else ()) + (("extras",) if has_extras else ())
    added: list[dict[str, Any]] = []
    matches = []
    for index in range(len(rows)):
        if index in questions.left_out:
            added.append(dict.fromkeys(names) | {"left_out": questions.left_out[index]})
            continue
        chat = index in questions.conversations, questions.conversations.get(index)
        prompt, stop = questions.tokens[index], settings.generate.stop
        drawn = [
            Completion.of(replies[index, each], prompt, prompter, stop, *chat) for each in range(samples)
        ]
        columns: dict[str, list[Any]] = {
            "prediction": [each.text for each in drawn],
            "finish_reason": [each.finish_reason for each in drawn],
            "message": [each.message for each in drawn],
        }
        added.append(columns.copy() if samples > 1 else {name: values[0] for name, values in columns.items()})
        if scores is not None:
            totals = with_nulls(scores.totals(index))
            best = best_of(totals, columns["finish_reason"], settings.generate.min_reward)
            added[-1] |= {
                "scores": totals,
                "best": None if best is None else drawn[best].text,
                "rewards": dict(zip(scores.names, map(with_nulls, scores.values[index].T), strict=True)),
            } | ({"extras": scores.extras[index]} if has_extras else {})
        if answer := questions.answers.get(index):
            matches.append(sum(is_exact_match(each.message, answer) for each in drawn) / samples)
    if cut := sum(reply.is_cut for reply in replies.values()):
        console.warn(
            f"{cut:,} of {len(replies):,} replies were cut off before their end token, by "
            f"generate.max_new_tokens={settings.generate.max_new_tokens} or by the model's context."
        )
    metrics = exact_match_metric(matches, len(rows))
    if scores is not None:
        metrics |= scores.summary("test_")
        console.info(
            f"{sum(each['best'] is not None for each in added):,} of {len(rows):,} rows have a best."
        )
    write_predictions(folder, rows, added, metrics, names)

"""`predict` with a language model: a reply to each row of `data.test`."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.coordinator import Coordinator
from nemo_lite.commands.inference.predictions import exact_match_metric, write_predictions
from nemo_lite.commands.inference.replier import Replier
from nemo_lite.commands.inference.reply_log import ReplyLog
from nemo_lite.config.schema import DataSettings, Settings
from nemo_lite.config.unused_keys import is_given
from nemo_lite.data.left_out import check_left_out
from nemo_lite.data.prompts import Prompter, Question, is_exact_match
from nemo_lite.data.readers.sources import find_sources
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.table import Rows, read_rows
from nemo_lite.data.values import RowFault, at
from nemo_lite.generation.completions import Completion, requests_for
from nemo_lite.generation.requests import Decoding, Reply, Request
from nemo_lite.hf.fingerprint import weight_hashes
from nemo_lite.hf.source import ModelSource
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.support import console
from nemo_lite.support.cache import hash_of
from nemo_lite.support.errors import NemoLiteError

_REPLY_COLUMNS = ("prediction", "finish_reason", "message")
_BATCH = "data.global_batch_size"
_AS_QUERY = "+data.columns.query=YOUR_COLUMN makes each prompt a user's message."


@dataclass(frozen=True)
class _Prompts:
    """Each dict is keyed by the row's index. A row that is left out has no tokens."""

    tokens: dict[int, list[int]]
    left_out: dict[int, str]
    answers: dict[int, Message]
    conversations: dict[int, Any]  # This holds the tools of each row that is a conversation.


@dataclass(frozen=True)
class _GenerateOnRank:
    """What every rank runs. The first logs the replies as they come."""

    replier: Replier
    requests: list[Request]
    stop_ids: list[int]
    log: ReplyLog
    date: datetime.date

    def __call__(self) -> None:
        settings, data = self.replier.settings, self.replier.settings.data
        decode = Prompter(self.replier.source, data, self.date).decode if settings.generate.stop else None
        most_replies = data.micro_batch_size or (
            data.global_batch_size if is_given(settings, _BATCH) else None
        )
        decoding = Decoding(settings.generate, self.stop_ids, decode, most_replies, data.micro_batch_tokens)
        replies = self._logged(self.replier.load()(self.requests, decoding))
        if settings.trainer.enable_progress_bar:
            replies = console.track(replies, len(self.requests), "Generating")
        for _ in replies:
            pass

    def _logged(self, replies: Iterator[dict[int, Reply]]) -> Iterable[int]:
        for ended in replies:
            if dist.get_rank() == 0:
                self.log.append(
                    {_row_and_sample(self.requests[index]): each for index, each in ended.items()}
                )
            yield from ended


def launch(
    config: DictConfig, settings: Settings, source: ModelSource, functions: Sequence[Any] = ()
) -> None:
    if settings.resume not in (None, "auto"):
        raise NemoLiteError("predict goes on only in its own output_dir: set resume=auto.")
    with Coordinator.start(settings) as ranks:
        folder = ranks.choose_folder(config, settings.output_dir, "predict")
        log = ReplyLog(folder.path)
        date = ranks.once(lambda: _check_folder(folder, log, settings))
        data, dtype = settings.data, ranks.hardware.runtime.dtype
        with ranks.without_timeout():
            prompter = Prompter(source, data, date)
            rows = read_rows(find_sources("data.test", data.test or []), data, settings.cache_path)
            prompts = _read_prompts(rows, prompter, data)
            # Unlike `data`, the config lacks the options that were inherited from the model's run.
            if not prompts.conversations and (data.chat_template or config.data.chat_template_kwargs):
                raise NemoLiteError(
                    f"The chat template's keys have no effect, as no prompt is a conversation. {_AS_QUERY}"
                )
            stop_ids = prompter.stop_ids(bool(prompts.conversations))
            replier = Replier.place(settings, source, ranks.hardware)
            invariants = _invariants(settings, source, prompts, stop_ids, dtype)
        ranks.check_same_inputs(settings, lambda: invariants)

        def claim() -> dict[tuple[int, int], Reply]:
            ranks.lock(folder)
            _check_folder(folder, log, settings)
            log.begin(date, invariants)
            folder.write_config(config)
            return log.replies()

        done = ranks.once(claim)
        requests = [
            each
            for row, tokens in prompts.tokens.items()
            for each in requests_for(tokens, prompter, settings.generate, (settings.seed, row))
            if _row_and_sample(each) not in done
        ]
        if done:
            console.info(f"{len(done):,} replies are there already, and {len(requests):,} remain.")
        if requests:
            try:
                run_on_ranks(
                    _GenerateOnRank(replier, requests, stop_ids, log, date), replier.hardware, ranks.timeout
                )
            except NemoLiteError:
                # Without a reply there is nothing to go on from, so the folder is left free for another try.
                if console.is_first_rank() and not log.replies():
                    log.path.unlink()
                    folder.config.unlink()
                raise
        ranks.once(lambda: _finish(folder, rows, prompts, prompter, log.replies(), settings))


def _check_folder(folder: RunFolder, log: ReplyLog, settings: Settings) -> datetime.date:
    """Return the date for the chat template. A resumed job keeps the date of its first start."""
    if (date := log.date()) is None or settings.resume is None:
        folder.check_unused(can_resume=date is not None)
    return date or datetime.date.today()


def _read_prompts(rows: Rows, prompter: Prompter, data: DataSettings) -> _Prompts:
    prompts, limit = _Prompts({}, {}, {}, {}), min(prompter.max_length, prompter.context - 1)
    for index, row in enumerate(rows):
        with at(row.place):
            question = Question.of(row.fields)
            tokens = prompter.encode(question.prompt, question.options)
            if len(tokens) > limit and data.overlong == "error":
                raise RowFault(f"the prompt has {len(tokens):,} tokens, and at most {limit:,} are allowed")
            if (answer := prompter.answer(question)) is not None:
                prompts.answers[index] = answer
        if not tokens:
            prompts.left_out[index] = "left out for having an empty prompt"
        elif len(tokens) > limit:
            prompts.left_out[index] = f"left out for having a prompt of more than {limit} tokens"
        else:
            prompts.tokens[index] = tokens
        if is_conversation(question.prompt):
            prompts.conversations[index] = question.options.get("tools")
    check_left_out("data.test", rows, prompts.left_out, data)
    for note in rows.notes:
        console.warn(note)
    for reason in dict.fromkeys(prompts.left_out.values()):
        indices = [index for index, why in prompts.left_out.items() if why == reason]
        console.warn(
            f"data.test: {len(indices):,} of {len(rows):,} rows {reason}. First: {rows[indices[0]].place}."
        )
    if not prompts.tokens:
        raise NemoLiteError("data.test has no usable row.")
    if not prompts.conversations and prompter.tokenizer.pretrained.chat_template:
        console.info(f"The prompts are plain text, so they are continued with no chat template. {_AS_QUERY}")
    return prompts


def _invariants(
    settings: Settings, source: ModelSource, prompts: _Prompts, stop_ids: list[int], dtype: torch.dtype
) -> dict[str, Any]:
    weights = weight_hashes(source, settings.cache_path)
    options = settings.generate.model_dump()
    options |= {key: options[key] or None for key in ("top_k", "min_p", "stop")}  # Version 0.1 logged none.
    return {f"generate.{key}": value for key, value in options.items()} | {
        "seed": settings.seed if settings.generate.temperature else None,
        "precision": str(dtype),
        "model.path": hash_of([*weights, source.config, stop_ids]),
        "data.test": hash_of(list(prompts.tokens.items())),
    }


def _row_and_sample(request: Request) -> tuple[int, int]:
    return request.seed[1], request.seed[2]


def _finish(
    folder: RunFolder,
    rows: Rows,
    prompts: _Prompts,
    prompter: Prompter,
    replies: dict[tuple[int, int], Reply],
    settings: Settings,
) -> None:
    samples = settings.generate.samples
    added: list[dict[str, Any]] = []
    matches = []
    for index in range(len(rows)):
        if index in prompts.left_out:
            added.append(dict.fromkeys(_REPLY_COLUMNS) | {"left_out": prompts.left_out[index]})
            continue
        chat = index in prompts.conversations, prompts.conversations.get(index)
        drawn = [
            Completion.of(
                replies[index, sample], prompts.tokens[index], prompter, settings.generate.stop, *chat
            )
            for sample in range(samples)
        ]
        columns: dict[str, list[Any]] = {
            "prediction": [each.text for each in drawn],
            "finish_reason": [each.finish_reason for each in drawn],
            "message": [each.message for each in drawn],
        }
        added.append(columns if samples > 1 else {name: values[0] for name, values in columns.items()})
        if answer := prompts.answers.get(index):
            matches.append(sum(is_exact_match(each.message, answer) for each in drawn) / samples)
    if cut := sum(reply.is_cut for reply in replies.values()):
        console.warn(
            f"{cut:,} of {len(replies):,} replies were cut off before their end token, by "
            f"generate.max_new_tokens={settings.generate.max_new_tokens} or by the model's context."
        )
    write_predictions(folder, rows, added, exact_match_metric(matches, len(rows)), _REPLY_COLUMNS)

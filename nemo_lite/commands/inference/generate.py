"""`predict` with a language model: a reply to each row of `data.test`."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import torch
import torch.distributed as dist
from omegaconf import DictConfig

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.coordinator import Coordinator
from nemo_lite.commands.inference.predictions import exact_match_metric, write_predictions
from nemo_lite.commands.inference.reply_log import ReplyLog
from nemo_lite.config.schema import DataSettings, Settings
from nemo_lite.data.left_out import check_left_out
from nemo_lite.data.prompts import Prompter, Question, is_exact_match
from nemo_lite.data.readers.sources import find_sources
from nemo_lite.data.rows.conversations import Message, is_conversation
from nemo_lite.data.rows.table import Rows, read_rows
from nemo_lite.data.values import RowFault, at
from nemo_lite.hf.fingerprint import weight_hashes
from nemo_lite.hf.generation import Reply, Request, generate, gpus_needed, load_language_model
from nemo_lite.hf.source import ModelSource
from nemo_lite.launch.hardware import Hardware
from nemo_lite.launch.ranks import run_on_ranks
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import console
from nemo_lite.support.cache import hash_of
from nemo_lite.support.errors import NemoLiteError

# This counts prompts and replies together. In an 8B Llama, their keys and values take 4 GiB.
_BATCH_TOKENS = 32_768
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
    """What every rank runs. Each takes one batch of a round, and the first logs the round's replies."""

    settings: Settings
    source: ModelSource
    dtype: torch.dtype
    devices: list[list[torch.device]]  # Each rank of a node has a list.
    batches: list[list[Request]]
    stop_ids: list[int]
    log: ReplyLog

    def __call__(self) -> None:
        rank, rank_count = dist.get_rank(), dist.get_world_size()
        group: Any = dist.new_group(backend="gloo", timeout=self.settings.parallel.timeout)
        devices = self.devices[rank % len(self.devices)]
        model = load_language_model(self.source, self.dtype, devices, self.settings.cache_path)
        rounds: Any = list(batched(self.batches, rank_count))
        if self.settings.trainer.enable_progress_bar:
            rounds = console.track(rounds, len(rounds), "Generating")
        for batches in rounds:
            ours = batches[rank] if rank < len(batches) else []
            replies = generate(model, ours, self.settings.generate, self.stop_ids) if ours else []
            of_all_ranks = gather_objects(list(zip(map(_row_and_sample, ours), replies, strict=True)), group)
            if rank == 0:
                self.log.append(dict(pair for pairs in of_all_ranks for pair in pairs))


def launch(config: DictConfig, settings: Settings, source: ModelSource) -> None:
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
            generators, devices = _place_models(source, ranks.hardware, settings)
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
            each for each in _requests(prompts, prompter, settings) if _row_and_sample(each) not in done
        ]
        if done:
            console.info(f"{len(done):,} replies are there already, and {len(requests):,} remain.")
        if requests:
            work = _GenerateOnRank(
                settings, source, dtype, devices, list(_batches(requests, data)), stop_ids, log
            )
            try:
                run_on_ranks(work, generators, ranks.timeout)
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


def _place_models(
    source: ModelSource, hardware: Hardware, settings: Settings
) -> tuple[Hardware, list[list[torch.device]]]:
    """Give each device a rank with a copy of the model, or else spread one rank's copy over them all."""
    needed = gpus_needed(source, hardware.runtime.dtype, hardware.devices)
    if len(needed) == 1:
        return hardware, [[device] for device in hardware.devices]
    if hardware.launched is not None:
        raise NemoLiteError(
            f"{source.name} does not fit on one GPU. Run predict without torchrun or srun, and it spreads "
            "the model over a node's GPUs."
        )
    console.info(f"The model does not fit on one GPU, so it is spread over {len(needed)}.")
    return replace(hardware, layout=Layout.resolve(settings.parallel, 1), devices=needed[:1]), [needed]


def _invariants(
    settings: Settings, source: ModelSource, prompts: _Prompts, stop_ids: list[int], dtype: torch.dtype
) -> dict[str, Any]:
    weights = weight_hashes(source, settings.cache_path)
    return {f"generate.{key}": value for key, value in settings.generate.model_dump().items()} | {
        "seed": settings.seed if settings.generate.temperature else None,
        "precision": str(dtype),
        "model.path": hash_of([*weights, source.config, stop_ids]),
        "data.test": hash_of(list(prompts.tokens.items())),
    }


def _requests(prompts: _Prompts, prompter: Prompter, settings: Settings) -> Iterator[Request]:
    for index, tokens in prompts.tokens.items():
        room = min(settings.generate.max_new_tokens, prompter.context - len(tokens))
        for sample in range(settings.generate.samples):
            yield Request(tokens, room, seed=(settings.seed, index, sample))


def _row_and_sample(request: Request) -> tuple[int, int]:
    return request.seed[1], request.seed[2]


def _batches(requests: list[Request], data: DataSettings) -> Iterator[list[Request]]:
    """Prompts of like length share a batch. The longest come first, so that a lack of memory shows early."""
    most_rows = data.micro_batch_size or data.global_batch_size
    batch: list[Request] = []
    for request in sorted(requests, key=lambda each: -len(each.prompt)):
        if batch:
            tokens = (len(batch) + 1) * (len(batch[0].prompt) + batch[0].max_new_tokens)
            is_full = len(batch) == most_rows or tokens > (data.micro_batch_tokens or _BATCH_TOKENS)
            if is_full or request.max_new_tokens != batch[0].max_new_tokens:
                yield batch
                batch = []
        batch.append(request)
    yield batch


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
            added.append({"prediction": None, "left_out": prompts.left_out[index]})
            continue
        prompt, is_chat = prompts.tokens[index], index in prompts.conversations
        drawn = [replies[index, sample].tokens for sample in range(samples)]
        texts = [prompter.decode(tokens, None if is_chat else prompt) for tokens in drawn]
        added.append({"prediction": texts if samples > 1 else texts[0]})
        if answer := prompts.answers.get(index):
            messages = [
                prompter.message(tokens, prompt, prompts.conversations[index])
                if is_chat
                else {"content": text}
                for tokens, text in zip(drawn, texts, strict=True)
            ]
            matches.append(sum(is_exact_match(message, answer) for message in messages) / samples)
    if cut := sum(reply.is_cut for reply in replies.values()):
        console.warn(
            f"{cut:,} of {len(replies):,} replies were cut off before their end token, by "
            f"generate.max_new_tokens={settings.generate.max_new_tokens} or by the model's context."
        )
    write_predictions(folder, rows, added, exact_match_metric(matches, len(rows)))

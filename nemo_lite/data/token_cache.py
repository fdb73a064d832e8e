"""The cache of tokenized splits. The first caller tokenizes, and all others read its result."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nemo_lite.config.schema import DataSettings, Settings
from nemo_lite.data.code_stamp import code_stamp
from nemo_lite.data.readers.formats import suffix_of
from nemo_lite.data.readers.hub import HubSplit
from nemo_lite.data.readers.sources import Source, find_sources
from nemo_lite.data.store import Examples
from nemo_lite.data.tokens.build import Builder, Summary
from nemo_lite.data.tokens.chat import ChatTemplate
from nemo_lite.data.tokens.conversation_tokens import ConversationTokenizer
from nemo_lite.hf.tokenizer import tokenizer_stamp
from nemo_lite.support.cache import cached
from nemo_lite.support.errors import NemoLiteError

_KEYS_THAT_SHAPE_ROWS = {"encoding", "sample_by", "max_rows", "columns"}
_KEYS_THAT_SHAPE_TOKENS = {"max_length", "overlong", "bad_rows", "chat_template_kwargs", "train_on"}
_SUMMARY = TypeAdapter(Summary)


def sources_by_split(data: DataSettings, names: dict[str, list[str] | None]) -> dict[str, list[Source]]:
    sources = {split: find_sources(f"data.{split}", given) for split, given in names.items() if given}
    parts = [part for found in sources.values() for each in found for part in each.parts]
    may_hold_text = any(isinstance(part, HubSplit) or ".txt" in suffix_of(part.name) for part in parts)
    if data.sample_by != "line" and not may_hold_text:
        raise NemoLiteError("data.sample_by has no effect, as no source is a .txt file.")
    return sources


def cached_examples(
    settings: Settings,
    template: ChatTemplate,
    sources: dict[str, list[Source]],
    purpose: list[Any],
    build: Callable[[Builder], None],
    conversations: type[ConversationTokenizer] = ConversationTokenizer,
) -> tuple[dict[str, Examples], Summary]:
    """`build` adds the splits if the cache lacks them. `purpose` lists whatever else it depends on."""

    def fill(folder: Path) -> dict[str, Any]:
        build(builder := Builder(folder, settings, template, conversations))
        builder.check_faults()
        return asdict(builder.summary)

    identity = [
        purpose,
        conversations.__name__,
        # The names count too, because the warnings quote them and they hold the slices.
        {split: [(each.name, each.stamp) for each in found] for split, found in sources.items()},
        settings.data.model_dump(include=_KEYS_THAT_SHAPE_ROWS | _KEYS_THAT_SHAPE_TOKENS),
        template.tokenizer.source.config,
        tokenizer_stamp(template.tokenizer.source, template.text, template.date),
        code_stamp(),
    ]
    entry = cached(settings.cache_path / "tokens", identity, fill)
    summary = _SUMMARY.validate_python(entry.summary)
    splits = {split: Examples(entry.folder / path, names) for split, (path, names) in summary.splits.items()}
    return splits, summary

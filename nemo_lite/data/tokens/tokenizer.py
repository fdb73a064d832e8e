"""The model's tokenizer and chat template, and what a run changes about them."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_lite.data.tokens.report import RowFault
from nemo_lite.errors import NemoLiteError
from nemo_lite.model.source import ModelSource, locate, read_json

TEMPLATE_FILE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"


@dataclass(frozen=True)
class TokenizerChanges:
    chat_template: str | None = None  # replaces the source's
    stop_token_ids: tuple[int, ...] = ()  # the tokens that ended the trained answers
    pad_token: str | None = None  # for a model with a head
    pad_token_id: int | None = None


def has_tokenizer(source: ModelSource) -> bool:
    return not source.side_files.keys().isdisjoint(("tokenizer.json", "tokenizer.model", "vocab.json"))


def load_tokenizer(source: ModelSource) -> Any:
    if not has_tokenizer(source):
        raise NemoLiteError(
            f"model.path: {source.name} has no tokenizer, so only rows of token ids can be read."
        )
    from transformers import AutoTokenizer  # takes seconds, and a cached run never needs it

    try:
        return AutoTokenizer.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # the tokenizers library raises plain `Exception`s
        if "trust_remote_code" in str(error):
            raise NemoLiteError(
                f"model.path: the tokenizer of {source.name} needs the code in its folder. "
                "If you trust that code, set model.trust_remote_code=true."
            ) from None
        reason = " ".join(str(error).split())
        raise NemoLiteError(f"model.path: the tokenizer of {source.name} does not load ({reason}).") from None


def read_chat_template(name: str) -> str:
    """`data.chat_template`: a Jinja file, a `tokenizer_config.json`, or another model."""
    path = Path(name).expanduser()
    if not path.exists() and path.suffix in (".jinja", ".jinja2", ".j2", ".txt", ".json"):
        raise NemoLiteError(f"data.chat_template: the file {name} does not exist.")
    if not path.is_file():
        folder = locate("data.chat_template", name, None, [TEMPLATE_FILE, TOKENIZER_CONFIG])
        path = folder / (TEMPLATE_FILE if (folder / TEMPLATE_FILE).exists() else TOKENIZER_CONFIG)
    template = None
    if path.suffix != ".json":
        try:
            template = path.read_text("utf-8-sig")
        except UnicodeError:
            raise NemoLiteError(f"data.chat_template: {path} is not UTF-8 text.") from None
    elif path.exists():
        template = read_json(path).get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not template:
        raise NemoLiteError(f"data.chat_template: {name} has no chat template.")
    return template


class Vocabulary:
    """Text to ids. The tokenizer loads on first use, so rows of token ids never wait for it."""

    def __init__(self, source: ModelSource) -> None:
        if "vocab_size" not in source.config:
            raise NemoLiteError(f"model.path: the config.json of {source.name} has no vocab_size.")
        self.source = source
        self.size: int = source.config["vocab_size"]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.source)

    @cached_property
    def backend(self) -> Any:
        """The `tokenizers` object: it gives offsets, and a call costs far less than through transformers."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise NemoLiteError(f"model.path: {self.source.name} needs a tokenizer.json (a fast tokenizer).")
        backend.no_padding()
        backend.no_truncation()
        return backend

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder()
        return {token.content: id_ for id_, token in sorted(added.items()) if token.content.strip()}

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokens at which the source already stops."""
        return self.source.stop_token_ids | {self.tokenizer.eos_token_id} - {None}

    @cached_property
    def eos(self) -> str:
        if self.tokenizer.eos_token is None:
            raise NemoLiteError(
                f"model.path: the tokenizer of {self.source.name} has no eos_token to end a text."
            )
        return self.tokenizer.eos_token

    @cached_property
    def _bos_ids(self) -> list[int]:
        encoding = self.backend.encode("a")
        return encoding.ids[: encoding.special_tokens_mask.index(0)]

    def encode(self, text: str, add_special_tokens: bool = False) -> Any:
        try:
            return self.backend.encode(text, add_special_tokens=add_special_tokens)
        except TypeError:
            raise RowFault("the text is not valid Unicode: it holds half of a surrogate pair.") from None

    def plain_ids(self, text: str) -> list[int]:
        """With one BOS if the tokenizer adds one, and never with an EOS that it would add."""
        ids, bos = self.encode(text).ids, self._bos_ids
        return ids if ids[: len(bos)] == bos else bos + ids

    def with_eos(self, text: str) -> str:
        return text if text.endswith(self.eos) else text + self.eos

    def checked(self, ids: list[int]) -> NDArray[np.int32]:
        try:
            tokens = np.array(ids, np.int32)
            if not ids or tokens.view(np.uint32).max() < self.size:  # a negative id wraps around
                return tokens
        except OverflowError:
            pass
        wrong = next(id_ for id_ in ids if not 0 <= id_ < self.size)
        loaded = "backend" in self.__dict__ and 0 <= wrong < 2**32
        token = self.backend.id_to_token(wrong) if loaded else None
        raise RowFault(
            f"token id {wrong}{f' ({token!r})' if token else ''} is outside the model's vocabulary "
            f"(vocab_size is {self.size})."
        )

    def pad_for_head(self, last_ids: set[int]) -> tuple[str, int]:
        """transformers pools the last token that is not padding, so no sequence may end in the pad token."""
        tokenizer, added = self.tokenizer, self.added_tokens
        candidates = [
            tokenizer.pad_token_id,
            self.source.config.get("pad_token_id"),
            *(id_ for token, id_ in added.items() if re.search("(?<![a-z])pad", token.lower())),
            *(id_ for token, id_ in added.items() if re.search("reserved|unused", token)),
            tokenizer.unk_token_id,
            *(id_ for token, id_ in added.items() if token in tokenizer.all_special_tokens),
            *added.values(),
            *range(self.size - 1, -1, -1),  # late merges are the rarest tokens
        ]
        taken = last_ids | self.stop_ids
        for id_ in candidates:
            if id_ is None or id_ in taken or not 0 <= id_ < self.size:
                continue
            if token := self.backend.id_to_token(id_):
                return token, id_
        raise NemoLiteError(
            f"model.path: every token of {self.source.name} ends a row, so none can be padding."
        )

"""Text to token ids, with the model's tokenizer."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nemo_lite.data.tokens.windows import WINDOW, encode_in_windows
from nemo_lite.data.values import RowFault
from nemo_lite.hf.source import ModelSource
from nemo_lite.hf.tokenizer import load_tokenizer
from nemo_lite.support.errors import NemoLiteError


class _LongEncoding(NamedTuple):
    ids: list[int]
    offsets: NDArray[np.int32]


class TextTokenizer:
    """Text to ids. The tokenizer loads on first use, so rows of token ids never wait for it."""

    def __init__(self, source: ModelSource) -> None:
        self.source, self.size = source, source.vocab_size

    @cached_property
    def pretrained(self) -> Any:
        return load_tokenizer(self.source)

    @cached_property
    def backend(self) -> Any:
        """The `tokenizers` object: it gives offsets, and a call costs far less than through transformers."""
        backend = getattr(self.pretrained, "backend_tokenizer", None)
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
        return self.source.stop_token_ids | {self.pretrained.eos_token_id} - {None}

    @cached_property
    def eos(self) -> str:
        if self.pretrained.eos_token is None:
            raise NemoLiteError(
                f"model.path: the tokenizer of {self.source.name} has no eos_token to end a text."
            )
        return self.pretrained.eos_token

    @cached_property
    def _special_ids(self) -> tuple[list[int], list[int]]:
        """What the tokenizer adds before and after a text."""
        encoding = self.backend.encode("a")
        own = [index for index, is_special in enumerate(encoding.special_tokens_mask) if not is_special]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def encode(self, text: str) -> Any:
        """The text's `ids` and `offsets`, with no token added."""
        if len(text) > WINDOW:
            tokens = np.concatenate(list(encode_in_windows(self.backend, text)))
            return _LongEncoding(tokens[:, 0].tolist(), tokens[:, 1:])
        try:
            return self.backend.encode(text, add_special_tokens=False)
        except TypeError:
            raise RowFault("the text is not valid Unicode: it holds half of a surrogate pair.") from None

    def plain_ids(self, text: str) -> list[int]:
        """The ids of a text, with one BOS if the tokenizer adds one. An EOS is never added."""
        ids, bos = self.encode(text).ids, self._special_ids[0]
        return ids if ids[: len(bos)] == bos else bos + ids

    def plain_array(self, text: str) -> NDArray[np.int32]:
        """As `plain_ids`, but a long document takes only four bytes for each token."""
        if len(text) <= WINDOW:
            return np.array(self.plain_ids(text), np.int32)
        parts = [tokens[:, 0].copy() for tokens in encode_in_windows(self.backend, text)]
        bos = np.array(self._special_ids[0], np.int32)
        return np.concatenate(parts if np.array_equal(parts[0][: len(bos)], bos) else [bos, *parts])

    def classifier_ids(self, text: str) -> list[int]:
        """As `tokenizer(text)`, but a text that starts with a BOS gets no second one."""
        return self.plain_ids(text) + self._special_ids[1]

    def with_eos(self, text: str) -> str:
        """White space after a final EOS is dropped, as nothing follows the end of a text."""
        head, eos, tail = text.rpartition(self.eos)
        return head + eos if eos and not tail.strip() else text + self.eos

    def to_array(self, ids: list[int] | NDArray[np.int32]) -> NDArray[np.int32]:
        """This also refuses ids outside the model's vocabulary."""
        with suppress(OverflowError):
            tokens = np.asarray(ids, np.int32)
            if tokens.view(np.uint32).max(initial=0) < self.size:  # A negative id wraps around.
                return tokens
        wrong = next(int(id_) for id_ in ids if not 0 <= id_ < self.size)
        loaded = "backend" in self.__dict__ and 0 <= wrong < 2**32
        token = self.backend.id_to_token(wrong) if loaded else None
        raise RowFault(
            f"token id {wrong}{f' ({token!r})' if token else ''} is outside the model's vocabulary "
            f"(vocab_size is {self.size})."
        )

    def pad_for_head(self, last_ids: set[int]) -> tuple[str, int]:
        """transformers pools the last token that is not padding, so no sequence may end in the pad token."""
        tokenizer, added = self.pretrained, self.added_tokens
        candidates = [
            tokenizer.pad_token_id,
            self.source.config.get("pad_token_id"),
            *(id_ for token, id_ in added.items() if re.search("(?<![a-z])pad", token.lower())),
            *(id_ for token, id_ in added.items() if re.search("reserved|unused", token)),
            tokenizer.unk_token_id,
            *(id_ for token, id_ in added.items() if token in tokenizer.all_special_tokens),
            *added.values(),
            *range(self.size - 1, -1, -1),  # The last merges are the rarest tokens.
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

"""Add special tokens to the content of a tokenizer's files."""

import json
from typing import Any

from tokenizers import Tokenizer

from nemo_lite.support.errors import NemoLiteError

_TRAITS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def add_special_tokens(
    tokenizer: dict[str, Any], settings: dict[str, Any], tokens: list[str], embedding_rows: int
) -> tuple[int, ...]:
    """Edit tokenizer.json and tokenizer_config.json in place, and return the ids of the new tokens.

    A token that the tokenizer has, but past the embedding's last row, is new too.
    """
    if not all(token.strip() for token in tokens):
        raise NemoLiteError("model.new_tokens has a token that is empty or only white space.")
    ids = Tokenizer.from_str(json.dumps(tokenizer)).get_vocab()
    added = tokenizer.setdefault("added_tokens", [])
    # Some tokens are listed only in tokenizer_config.json. Their ids are taken, and must stay theirs.
    listed = settings.get("added_tokens_decoder", {})
    for id_ in sorted(listed, key=int):
        if listed[id_]["content"] not in ids:
            ids[listed[id_]["content"]] = int(id_)
            added.append({"id": int(id_)} | _TRAITS | listed[id_])
    unknown = [token for token in dict.fromkeys(tokens) if token not in ids]
    new = dict(enumerate(unknown, max(ids.values()) + 1))
    for id_, token in new.items():
        added.append({"id": id_, "content": token} | _TRAITS)
        if listed:
            listed[str(id_)] = {"content": token} | _TRAITS
    return (*sorted({ids[token] for token in tokens if ids.get(token, -1) >= embedding_rows}), *new)

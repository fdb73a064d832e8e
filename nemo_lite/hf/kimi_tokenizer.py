"""Kimi K2 and Moonlight publish a tiktoken vocabulary and code to read it, but no tokenizer.json.

Finding a turn's tokens needs the offsets that only a `tokenizers` object gives, so one is made here.
"""

import base64
from functools import lru_cache
from pathlib import Path
from typing import Any

from nemo_lite.hf.side_files import TOKENIZER_CONFIG, dump_json, parse_json
from nemo_lite.support.errors import NemoLiteError

_VOCABULARY = "tiktoken.model"
_CLASSES = (b"tokenization_kimi.TikTokenTokenizer", b"tokenization_moonshot.TikTokenTokenizer")
# The file does not say how text is split before merging. Those two classes split it like this.
_UPPER, _LOWER = (
    rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}%s{_LOWER}%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_NO_WORD = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLIT = "|".join([r"\p{Han}+", _WORD % ("*", "+"), _WORD % ("+", "*"), _NO_WORD])


def convert_kimi_tokenizer(files: dict[str, bytes], folder: Path) -> bool:
    """This edits `files`, and returns whether it had to. The result needs no code of the model's."""
    is_kimis = any(name in files.get(TOKENIZER_CONFIG, b"") for name in _CLASSES)
    if not is_kimis or _VOCABULARY not in files:
        return False
    config = parse_json(files[TOKENIZER_CONFIG], folder / TOKENIZER_CONFIG)
    added = tuple(
        (int(id_), token["content"], token.get("special", True))
        for id_, token in config.get("added_tokens_decoder", {}).items()
    )
    try:
        files["tokenizer.json"] = _tokenizer_json(files[_VOCABULARY], added)
    except ValueError:
        raise NemoLiteError(f"{folder / _VOCABULARY} is damaged: a line is no token with its rank.") from None
    config.pop("auto_map", None)
    files[TOKENIZER_CONFIG] = dump_json(config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return True


@lru_cache(maxsize=1)  # It takes seconds, and a run opens its model more than once.
def _tokenizer_json(vocabulary: bytes, added: tuple[tuple[int, str, bool], ...]) -> bytes:
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    ranks = {
        base64.b64decode(token).decode("latin-1").translate(letters): int(rank)
        for token, rank in map(bytes.split, vocabulary.splitlines())
    }
    # tiktoken joins any two tokens that make a third, those with the lowest result first.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    tokenizer: Any = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_SPLIT), "isolated"), to_bytes]
    )
    tokenizer.decoder = decoders.ByteLevel()
    # Added tokens take the next ids in turn, so the unnamed ones between them are added too.
    named = {id_: (content, is_special) for id_, content, is_special in added}
    ids = range(len(ranks), max(named, default=0) + 1)
    tokens = (named.get(id_, (f"<|reserved_token_{id_}|>", True)) for id_ in ids)
    tokenizer.add_tokens([AddedToken(content, special=flag, normalized=False) for content, flag in tokens])
    return tokenizer.to_str().encode()

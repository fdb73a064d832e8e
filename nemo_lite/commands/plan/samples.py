"""A few rows as the model sees them, with what it is trained on set apart."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from rich.text import Text

from nemo_lite.data.example import Example
from nemo_lite.hf.tokenizer import load_tokenizer
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.training.prepared_run import PreparedRun

_ROWS = 3
_TOKENS_AT_EACH_END = 40
_CONTEXT = 4  # tokens: SentencePiece drops the space at the start of what it decodes


def show_samples(prepared: PreparedRun) -> None:
    try:
        tokenizer = load_tokenizer(prepared.source)
    except NemoLiteError as error:  # rows of token ids need none
        console.info(f"Token ids are shown. {error}")
        tokenizer = None
    train = prepared.data.train
    for index in sorted(set(np.linspace(0, len(train) - 1, _ROWS).astype(int).tolist())):
        example = train[index]
        names = [", chosen", ", rejected"] if prepared.has_pairs else [_label(prepared, example)]
        for name, sequence in zip(names, example.sequences, strict=True):
            console.info(f"Row {train.source_rows[index] + 1:,}{name}: {len(sequence):,} tokens")
            mark, marked = "TARGET", sequence.is_target
            if prepared.task.has_head:
                mark, marked = "SCORED", np.arange(len(sequence)) == len(sequence) - 1
            for start, stop in _runs(marked):
                text = console.printable(_shown(tokenizer, sequence.tokens.tolist(), start, stop))
                line = Text(f"  {mark} | {text}", "bold green") if marked[start] else Text(f"{'':8} | {text}")
                console.out.print(line)


def _label(prepared: PreparedRun, example: Example) -> str:
    space, values = prepared.data.label_space, example.label.tolist()
    if space is None:
        return "" if not values else ", desirable" if values[0] else ", undesirable"
    if space.problem_type == "regression":
        return f", label {' '.join(f'{value:g}' for value in values)}"
    if space.problem_type == "multi_label_classification":
        return f", labels {[name for name, value in zip(space.names, values, strict=True) if value]}"
    return f", label {space.names[int(values[0])]!r}"


def _runs(marked: np.ndarray) -> Iterator[tuple[int, int]]:
    return pairwise([0, *(np.flatnonzero(marked[1:] != marked[:-1]) + 1).tolist(), len(marked)])


def _shown(tokenizer: Any, tokens: list[int], start: int, stop: int) -> str:
    if stop - start <= 3 * _TOKENS_AT_EACH_END:
        return _decoded(tokenizer, tokens, start, stop)
    head = _decoded(tokenizer, tokens, start, start + _TOKENS_AT_EACH_END)
    tail = _decoded(tokenizer, tokens, stop - _TOKENS_AT_EACH_END, stop)
    return f"{head} ... {stop - start - 2 * _TOKENS_AT_EACH_END:,} more tokens ... {tail}"


def _decoded(tokenizer: Any, tokens: list[int], start: int, stop: int) -> str:
    """In quotes, with all that is not printable spelled out. Ids stand for tokens that have no text."""
    if tokenizer is None or None in tokenizer.convert_ids_to_tokens(tokens[start:stop]):
        return " ".join(map(str, tokens[start:stop]))
    earlier = max(start - _CONTEXT, 0)
    before, joined, alone = (
        tokenizer.decode(part, clean_up_tokenization_spaces=False)
        for part in (tokens[earlier:start], tokens[earlier:stop], tokens[start:stop])
    )
    return repr(joined[len(before) :] if joined.startswith(before) else alone)

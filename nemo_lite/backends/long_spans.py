"""Attention over one long span, on the cuDNN that comes with torch. Its products are faster than ours.

cuDNN compiles for each shape, and its causal mask lines up the first query with the first key. So a span is
padded to a grid, and its keys are taken in two parts: a causal square, and the earlier keys, which all
queries see.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_lite.support.numbers import round_up

# With fewer queries, or fewer keys for the average query, padding and copies cost more than is gained.
LEAST_QUERIES, LEAST_KEYS = 2048, 4096


class LongSpan(NamedTuple):
    number: int  # Its place among the micro-batch's spans.
    queries: slice
    far: slice  # The keys before the square.
    near: slice
    padding: tuple[int, int]  # Queries of zeros, before and after the real ones.

    @property
    def shape(self) -> tuple[int, int]:
        """What cuDNN compiles for."""
        return self.far.stop - self.far.start, self.near.stop - self.near.start + self.padding[1]


def long_spans(lengths: Sequence[tuple[int, int]]) -> Iterator[LongSpan]:
    first_query = first_key = 0
    for number, (queries, keys) in enumerate(lengths):
        if queries >= LEAST_QUERIES and keys - queries // 2 >= LEAST_KEYS:
            # A finer grid would pad less, but have more shapes.
            grid = 2 ** min(queries.bit_length() - 5, keys.bit_length() - 6)
            far = (keys - queries) // grid * grid
            yield LongSpan(
                number,
                slice(first_query, first_query + queries),
                slice(first_key, first_key + far),
                slice(first_key + far, first_key + keys),
                (keys - queries - far, round_up(keys, grid) - keys),
            )
        first_query, first_key = first_query + queries, first_key + keys


def attend_alone(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """For a micro-batch that is one span on the grid. Nothing is copied, and torch has the backward pass."""
    context, _ = _forward(_padded(query, 0, 0), _padded(key, 0, 0), _padded(value, 0, 0), True, scale)
    return context.squeeze(0).transpose(0, 1)


def attend(span: LongSpan, inputs: Sequence[Tensor], context: Tensor, scale: float) -> Tensor:
    """Fill the span's rows of `context` from the queries, keys and values. It returns each log-sum-exp."""
    query = _padded(inputs[0][span.queries], *span.padding)
    parts = _parts(span, *inputs[1:])
    (result, totals), *far = (_forward(query, key, value, causal, scale) for _, key, value, causal in parts)
    for other, its_totals in far:
        share = (its_totals - totals).sigmoid().view(*result.shape[:3], 1)
        result, totals = result.lerp_(other, share.to(result.dtype)), totals.logaddexp(its_totals)
    _write(context[span.queries], result, span.padding[0])
    return totals


def gradients(
    span: LongSpan, inputs: Sequence[Tensor], context: Tensor, totals: Tensor, grad: Tensor, scale: float,
    grads: Sequence[Tensor],
) -> None:  # fmt: skip
    """Fill the span's rows of `grads`. With the span's result and totals, each part's share is exact."""
    query, context, grad = (_padded(each[span.queries], *span.padding) for each in (inputs[0], context, grad))
    for_query = None
    for keys, key, value, is_causal in _parts(span, *inputs[1:]):
        share, for_key, for_value = _backward(grad, query, key, value, context, totals, is_causal, scale)
        for_query = share if for_query is None else for_query.add_(share)
        _write(grads[1][keys], for_key)
        _write(grads[2][keys], for_value)
    assert for_query is not None
    _write(grads[0][span.queries], for_query, span.padding[0])


def _parts(span: LongSpan, key: Tensor, value: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, bool]]:
    for keys, after, is_causal in (span.near, span.padding[1], True), (span.far, 0, False):
        if keys.stop > keys.start:
            yield keys, _padded(key[keys], 0, after), _padded(value[keys], 0, after), is_causal


def _padded(heads: Tensor, before: int, after: int) -> Tensor:
    """[tokens, heads, d] in, [1, heads, tokens, d] out."""
    if before or after:
        zeros = heads.new_zeros(max(before, after), *heads.shape[1:])
        heads = torch.cat([zeros[:before], heads, zeros[:after]])
    return heads[None].transpose(1, 2)


def _write(target: Tensor, padded: Tensor, before: int = 0) -> None:
    target.copy_(padded[0].transpose(0, 1)[before : before + len(target)])


def _forward(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    run = torch.ops.aten._scaled_dot_product_cudnn_attention
    return run(query, key, value, None, True, 0.0, is_causal, scale=scale)[:2]


def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, context: Tensor, totals: Tensor, is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    unused_seed, lengths = query.new_empty((), dtype=torch.int64), (query.shape[2], key.shape[2])
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        grad, query, key, value, context, totals, unused_seed, unused_seed, None, None, None, *lengths,
        0.0, is_causal, scale=scale,
    )  # fmt: skip

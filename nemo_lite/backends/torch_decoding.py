"""The steps of generation in plain torch. `base.py` gives their meaning."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_lite.backends.base import PagedKeys
from nemo_lite.families.layers import Attention

_SCORES_AT_ONCE, _NEVER = 2**24, 2**40
_LEAST_FOR_ONEDNN = 2**18  # It compiles a kernel for each shape, which a small weight does not repay.
# MurmurHash3's finalizer, and the golden ratio. As signed numbers, since torch has no unsigned product.
MIX_FIRST, MIX_SECOND, GOLDEN = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32, 0x9E3779B9 - 2**32


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It has no backward pass. On a CPU oneDNN is up to twice as fast as the BLAS that torch would take."""
    is_worth_it = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_FOR_ONEDNN
    if is_worth_it and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)


def attend_cached(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    cache: Tensor,
    paged: PagedKeys,
    attention: Attention,
    sinks: Tensor | None,
) -> Tensor:
    cache.index_copy_(2, paged.slots, torch.stack([key] if value is None else [key, value]).transpose(1, 2))
    if not paged.shared:
        paged.shared.extend(_batches(paged, attention, query))
    mixed = query.new_zeros(len(query) + 1, *query.shape[1:])  # The last row takes the unused queries'.
    for queries, slots, mask, places in paged.shared:
        stored = cache.index_select(2, slots).unflatten(2, (len(queries), -1)).transpose(1, 2)
        keys, values = stored[0], stored[-1]
        if sinks is not None:  # A sink is a key of zeros with no value, whose score comes from the mask.
            keys, values = (F.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            mask = F.pad(mask, (0, 1)).repeat(1, len(sinks), 1, 1)
            mask[..., -1] = sinks[:, None]
        mixed[places] = F.scaled_dot_product_attention(
            query[queries].transpose(1, 2), keys, values, mask, scale=attention.scale, enable_gqa=True
        ).transpose(1, 2)
    return mixed[:-1, :, : attention.cached_value_dim].flatten(1)


def _batches(paged: PagedKeys, attention: Attention, like: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Runs of queries that see the same tiles, in batches: the queries, slots, mask and results' places."""
    runs = sorted(_runs(paged), key=lambda run: -run[2].shape[1])
    while runs:
        longest, most = runs[0][2].shape[1], max(count for _, count, _ in runs)
        fitting = _SCORES_AT_ONCE // (longest * like.shape[1] * max(most, like.shape[2] // 4))
        # A run is padded to twice its length at the most.
        batch = [run for run in runs[: max(fitting, 1)] if 2 * run[2].shape[1] >= longest]
        runs, keys = runs[len(batch) :], np.zeros((2, len(batch), longest), np.int64)
        keys[1] = _NEVER
        for row, (*_, own) in enumerate(batch):
            keys[:, row, : own.shape[1]] = own
        slots, positions = torch.from_numpy(keys).to(like.device)
        firsts, counts = torch.tensor([run[:2] for run in batch], device=like.device).T[..., None]
        rows = torch.arange(most, device=like.device)
        queries = firsts + rows.minimum(counts - 1)
        distances = paged.positions[queries][..., None] - positions[:, None]
        is_seen = (distances >= 0) & (distances < (attention.scores.window or _NEVER))
        mask = like.new_zeros(is_seen.shape).masked_fill_(~is_seen, -torch.inf)[:, None]
        # A slot that was never written may hold a NaN, so the padding's is read in its place.
        yield queries, (slots * is_seen.any(1)).flatten(), mask, queries.where(rows < counts, len(like))


def _runs(paged: PagedKeys) -> Iterator[tuple[int, int, np.ndarray]]:
    """Each run's first query, its number of queries, and its keys' slots and positions [2, keys]."""
    table, tiles = paged.table.cpu().numpy(), [tile for tile in paged.tiles.tolist() if tile[1]]
    edges = sorted({edge for first, count, *_ in tiles for edge in (first, first + count)})
    keys = defaultdict(list)
    for first, count, seat, start, low, high, _ in tiles:
        indices = np.arange(low, high)
        slots = table[seat, indices // paged.page] * paged.page + indices % paged.page
        for run in range(bisect_left(edges, first), bisect_left(edges, first + count)):
            keys[run].append(np.array([slots, start + indices]))
    for run, parts in keys.items():
        yield edges[run], edges[run + 1] - edges[run], np.concatenate(parts, 1)


def delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decays: Tensor,
    writes: Tensor,
    states: Tensor,
    seats: Tensor,
) -> Tensor:
    q, k = (x.float().repeat_interleave(value.shape[1] // x.shape[1], 1)[:, :, None] for x in (query, key))
    state = states[seats] * log_decays.exp()[..., None, None]
    state += k.mT * ((value[:, :, None] - k @ state) * writes[..., None, None])
    states[seats] = state
    return ((q @ state)[:, :, 0] * key.shape[2] ** -0.5).to(value.dtype)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * MIX_FIRST
    bits = (bits ^ (bits >> 13 & 0x7FFFF)) * MIX_SECOND
    return bits ^ (bits >> 16 & 0xFFFF)


def draw(
    logits: Tensor, floors: Tensor | None, keys: Tensor, counts: Tensor, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    scores = scaled = logits.float() / (temperature or 1)
    if temperature:
        first = _mix(keys[0].int() + counts.int() * GOLDEN)[:, None]
        second = _mix(keys[1].int()[:, None] ^ first)
        tokens = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
        bits = _mix(_mix(tokens + first) ^ second) & 0x7FFFFFFF
        # The small values decide the rare tokens, and a float has its finest steps there.
        uniform = ((bits.float() + 0.5) * 2.0**-31).clamp_(max=1 - 2.0**-24)
        scores = scaled - uniform.neg_().log1p_().neg_().log_()
    if floors is not None:
        scores = scores.masked_fill(logits < floors[:, None], -torch.inf)
    chosen, log_probs = scores.argmax(1), scaled.log_softmax(1)
    entropies = -(log_probs.exp() * log_probs).nansum(1)
    return chosen, log_probs.gather(1, chosen[:, None])[:, 0], entropies

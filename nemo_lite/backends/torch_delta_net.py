"""The steps of Gated DeltaNet in plain torch. `base.py` gives their formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_lite.backends.base import DeltaRule
from nemo_lite.batching.sequences import CHUNK, WholeSequences

LENGTH_EPS = 1e-6  # transformers adds this to a head's squared length.


def convolve(inputs: Tensor, filters: Tensor, positions: Tensor, normalizes: bool) -> Tensor:
    flat, width = inputs.flatten(1).float(), filters.shape[1]
    earlier = F.pad(flat, (0, 0, width - 1, 0))
    total = flat * filters[:, -1]
    for back in range(1, width):
        is_same_sequence = (positions >= back)[:, None]
        total = (
            total
            + earlier[width - 1 - back :][: len(flat)].where(is_same_sequence, 0) * filters[:, -1 - back]
        )
    heads = F.silu(total).view(inputs.shape)
    if normalizes:
        heads = heads * (heads.square().sum(2, keepdim=True) + LENGTH_EPS).rsqrt()
    return heads.to(inputs.dtype)


def gated_norm(heads: Tensor, gates: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(heads, gain.shape, gain, eps) * F.silu(gates)


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decays: Tensor,
    writes: Tensor,
    sequences: WholeSequences,
    states: Tensor | None = None,
) -> Tensor:
    """Within a chunk, what each token writes solves one triangular system (arXiv 2406.06484).

    So only the states between chunks need a loop. Tensors are [chunks, heads, CHUNK, d] here.
    """
    places = ((sequences.positions % CHUNK == 0).cumsum(0) - 1) * CHUNK + sequences.positions % CHUNK

    def in_chunks(tokens: Tensor) -> Tensor:
        """The tokens that fill up a sequence's last chunk are zeros, which neither write nor decay."""
        heads = tokens.float().repeat_interleave(value.shape[1] // tokens.shape[1], 1)
        padded = heads.new_zeros(len(sequences.chunks) * CHUNK, *heads.shape[1:]).index_copy(0, places, heads)
        return padded.unflatten(0, (-1, CHUNK)).transpose(1, 2)

    q, k, v, steps, write = map(in_chunks, (query, key, value, log_decays[..., None], writes[..., None]))
    # These logarithms are summed for each pair of tokens. A difference of two long sums would lose digits.
    between = steps.expand(-1, -1, -1, CHUNK).tril(-1).cumsum(2).exp().tril()
    since_start, until_end = steps.cumsum(2).exp(), between[:, :, -1, :, None]
    system = (write * k) @ k.mT * between
    sides = torch.cat([write * v, write * since_start * k], 3)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    from_values, from_state = solved.split([v.shape[3], k.shape[3]], 3)

    starts, written = [], []
    chunks = zip(from_values, from_state, (k * until_end).mT, since_start[:, :, -1:], strict=True)
    for number, size in enumerate(sequences.sizes):
        state = v.new_zeros(v.shape[1], k.shape[3], v.shape[3]) if states is None else states[number].clone()
        for _, (own, carried, keys, decay) in zip(range(0, size, CHUNK), chunks, strict=False):
            starts.append(state)
            written.append(own - carried @ state)
            state = state * decay + keys @ written[-1]
        if states is not None:
            states[number] = state
    result = (q * since_start) @ torch.stack(starts) + (q @ k.mT * between) @ torch.stack(written)
    return (result.transpose(1, 2).flatten(0, 1)[places] * key.shape[2] ** -0.5).to(value.dtype)


PLAIN_DELTA_RULE = DeltaRule("Gated DeltaNet in plain torch", _delta_rule)

"""Find out, on the real model and a few short rows, whether its rows can be packed or even padded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_lite.batching.micro_batch import build_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.hf.any_model.skeleton import text_model
from nemo_lite.model.any_model.attention import PACKED, PROBING, CannotPack, PackedAttention, use_attention
from nemo_lite.model.any_model.body import Body
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

_LENGTH, _PROMPT = 12, 5
# How far a token's hidden state may be from that of its row alone. A wrong position moves it much further.
_ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def check_causal(body: Body, device: torch.device) -> bool:
    """Refuse a model that looks ahead. The result says whether the rows of a padded batch stay apart."""
    tokens = torch.from_numpy(_tokens(body.model)[:2]).to(device)
    with _embedded(body.model) as embedded:
        hidden = body(tokens)
    reach = _reach(hidden[0, :_PROMPT], embedded).view(tokens.shape)
    if reach[0, _PROMPT:].any():
        raise NemoLiteError(
            f"model.path: in {type(body.model).__name__} a token sees the tokens after it, so with this "
            "config it is no causal language model."
        )
    with torch.no_grad():
        return not reach[1].any() and _agree(hidden[0, :_PROMPT], body(tokens[:1, :_PROMPT])[0], hidden.dtype)


def switch_to_packing(body: Body, attention: PackedAttention, device: torch.device) -> None:
    """Hand the attention to our kernels, or raise `CannotPack` and leave the model as it was.

    Two pairs with shared prompts are packed. The gradient shows exactly whether anything but attention joins
    tokens, and the values show whether each token is given its own position.
    """
    model = text_model(body.model)
    if getattr(model.config, "attn_temperature_tuning", False):  # It starts too late for the probe to see.
        raise CannotPack("its attention depends on a token's place in the batch")
    rows = _tokens(body.model)
    rows[1::2, :_PROMPT] = rows[::2, :_PROMPT]
    sequences = [TokenSequence(row, np.arange(_LENGTH) >= _PROMPT) for row in rows]
    pairs = [Example(tuple(sequences[at : at + 2]), _PROMPT, np.zeros(0, np.float32)) for at in (0, 2)]
    packing = Packing(Layout(), packed=True, share_prompt=True, multiple=1, token_budget=rows.size)
    batch = build_micro_batch(pairs, [0, 1], packing, 0).to(device)
    with torch.no_grad():
        alone = torch.cat([body(torch.from_numpy(row).to(device)[None])[0] for row in rows])

    attention.spans, native = batch.spans, model.config._attn_implementation
    try:
        use_attention(model, PROBING)
        with _embedded(body.model) as embedded:
            hidden = body(batch.tokens[None], position_ids=batch.positions[None])[0]
        if _reach(hidden[-1], embedded)[:-1].any():
            raise CannotPack("it joins tokens by other means than our attention, such as a convolution")
        use_attention(model, PACKED)
        with torch.no_grad():
            packed = body(batch.tokens[None], position_ids=batch.positions[None])[0]
        if not _agree(packed, alone[batch.origins], alone.dtype):
            raise CannotPack("a packed row's result differs from that of the row alone")
    except Exception as error:  # A model that handles its masks itself may raise anything without them.
        use_attention(model, native)
        if isinstance(error, CannotPack | torch.OutOfMemoryError):
            raise
        raise CannotPack("its layers do not run on another attention function") from error


def _tokens(model: Any) -> np.ndarray:
    """Special tokens lie at either end of a vocabulary, and may stand for an image."""
    size = len(model.get_input_embeddings().weight)
    return np.random.default_rng(0).integers(size // 8, size // 2, (4, _LENGTH))


@contextmanager
def _embedded(model: Any) -> Iterator[list[Tensor]]:
    """Collects the tokens' embeddings, as leaves for `_reach`."""
    leaves: list[Tensor] = []

    def make_leaf(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()  # Some models scale it in place.

    with model.get_input_embeddings().register_forward_hook(make_leaf), torch.enable_grad():
        yield leaves


def _reach(hidden: Tensor, embedded: list[Tensor]) -> Tensor:
    """For each token, whether `hidden` depends on it. A masked score passes a gradient of exactly zero."""
    direction = torch.arange(hidden.numel(), device=hidden.device).sin().view(hidden.shape).to(hidden.dtype)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(hidden, embedded[0], direction)
    return gradient.flatten(0, -2).ne(0).any(-1)


def _agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return bool(errors.max() <= _ROUNDING[dtype])

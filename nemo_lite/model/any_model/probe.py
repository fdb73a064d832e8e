"""Find out, on the real model and a few short rows, whether its rows can be packed or even padded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nemo_lite.batching.micro_batch import build_micro_batch
from nemo_lite.batching.packing import Packing
from nemo_lite.data.example import Example, TokenSequence
from nemo_lite.hf.any_model.skeleton import text_model, text_modules
from nemo_lite.model.any_model.attention import PACKED, PROBING, CannotPack, PackedAttention, use_attention
from nemo_lite.model.any_model.body import Body
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

_LENGTH, _PROMPT = 12, 5
# How far two hidden states may lie apart, in fp32 and in bf16. The same kernels on the same sizes give
# the same bits on a GPU. Other kernels round otherwise, which adds up over the layers.
_SAME_KERNELS, _OTHER_KERNELS = (1e-4, 0.02), (1e-3, 0.15)
_NOISE = 1e-4  # A scan's backward pass may leave this share of the largest gradient where none belongs.


def check_causal(body: Body, device: torch.device) -> bool:
    """Refuse a model that looks ahead. The result says whether the rows of a padded batch stay apart."""
    tokens = torch.from_numpy(_tokens(body.model)[:2]).to(device)
    with _embedded(body.model) as embedded:
        hidden = body(tokens)[0, :_PROMPT]
        reach = _reach(hidden, embedded).view(tokens.shape)
    if (reach[0, _PROMPT:] > _NOISE * reach.max()).any():
        raise NemoLiteError(
            f"model.path: in {type(body.model).__name__} a token sees the tokens after it, so with this "
            "config it is no causal language model."
        )
    with torch.no_grad():
        return not reach[1].any() and _agree(body, hidden, body(tokens[:1, :_PROMPT])[0], _OTHER_KERNELS)


def obstacle_to_packing(body: Body, attention: PackedAttention, device: torch.device) -> str:
    """Why the model's rows cannot be packed, or nothing if they can. The model is left as it was."""
    model = text_model(body.model)
    native = model.config._attn_implementation
    try:
        _check_what_no_probe_shows(model)
        rows = torch.from_numpy(_tokens(body.model)).to(device)
        rows[1::2, :_PROMPT] = rows[::2, :_PROMPT]
        with torch.no_grad():
            alone = torch.cat([body(row[None])[0] for row in rows])
        use_attention(model, PROBING)
        _check_that_tokens_stand_alone(body, rows[0])
        use_attention(model, PACKED)
        _check_a_pack(body, attention, rows, alone)
    except CannotPack as obstacle:
        return str(obstacle)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model that handles its masks itself may raise anything without them.
        return f"its layers do not run on our attention ({type(error).__name__})"
    finally:
        use_attention(model, native)
    return ""


def _check_what_no_probe_shows(model: Any) -> None:
    if any(isinstance(module, nn.Conv1d) for module in text_modules(model)):  # Its weights may be zeros yet.
        raise CannotPack("a convolution would carry one row into the next")
    if not model._can_set_attn_implementation():
        raise CannotPack("its layers have an attention of their own")
    if getattr(model.config, "attn_temperature_tuning", False):  # It starts only after thousands of tokens.
        raise CannotPack("its attention depends on a token's place in the batch")


def _check_that_tokens_stand_alone(body: Body, tokens: Tensor) -> None:
    """With attention taken out, a token's result must follow from the token and its position alone."""
    positions = torch.arange(len(tokens), device=tokens.device)
    with _embedded(body.model) as embedded:
        hidden = body(tokens[None], position_ids=positions[None])[0]
        if _reach(hidden[-1], embedded)[:-1].any():
            raise CannotPack("it joins tokens by other means than our attention, such as a recurrence")
    with torch.no_grad():
        unasked = body(tokens[None])[0]
        backwards = body(tokens.flip(0)[None], position_ids=positions.flip(0)[None])[0].flip(0)
    if not all(_agree(body, each, hidden, _SAME_KERNELS) for each in (unasked, backwards)):
        raise CannotPack("it counts positions in its own way")


@torch.no_grad()
def _check_a_pack(body: Body, attention: PackedAttention, rows: Tensor, alone: Tensor) -> None:
    """The rows are two pairs, each of which shares its prompt."""
    sequences = [TokenSequence(row, np.arange(_LENGTH) >= _PROMPT) for row in rows.cpu().numpy()]
    pairs = [Example(tuple(sequences[at : at + 2]), _PROMPT, np.zeros(0, np.float32)) for at in (0, 2)]
    packing = Packing(Layout(), packed=True, share_prompt=True, multiple=1, token_budget=rows.numel())
    batch = build_micro_batch(pairs, [0, 1], packing, 0).to(rows.device)
    attention.spans = batch.spans
    packed = body(batch.tokens[None], position_ids=batch.positions[None])[0]
    if not _agree(body, packed, alone[batch.origins], _OTHER_KERNELS):
        raise CannotPack("a packed row's result differs from that of the row alone")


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
    """For each token, how much `hidden` depends on it. A masked score passes a gradient of exactly zero."""
    direction = torch.arange(hidden.numel(), device=hidden.device).sin().view(hidden.shape).to(hidden.dtype)
    (gradient,) = torch.autograd.grad(hidden, embedded[0], direction)
    return gradient.flatten(0, -2).float().abs().amax(-1)


def _agree(body: Body, found: Tensor, expected: Tensor, tolerances: tuple[float, float]) -> bool:
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(1e-20)
    if body.model.get_input_embeddings().weight.dtype == torch.float32:
        return bool(errors.max() <= tolerances[0])
    return bool(errors.median() <= tolerances[1])  # Rounding may flip a few tokens' choices of experts.

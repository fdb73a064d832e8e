"""Generation on transformers' layers: its `generate` runs the model, and our sampler draws the tokens."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_lite.backends.torch_decoding import draw
from nemo_lite.families import FAMILIES
from nemo_lite.generation.requests import Decoding, Draft, Reply, Request, exchange, share_of
from nemo_lite.generation.sampling import sample, stream_key
from nemo_lite.hf.any_model.ropes import DynamicRopes, fixed_rope_length
from nemo_lite.hf.plain_torch import plain_delta_rules
from nemo_lite.model.any_model.routers import Routers
from nemo_lite.support.errors import NemoLiteError

# The tokens count prompts and replies together. In an 8B Llama, their keys and values take 4 GiB.
_BATCH_REPLIES, _BATCH_TOKENS = 64, 32_768


class TransformersGenerator:
    """Each rank of `group` has the whole model. A reply is the one that its request would get alone."""

    def __init__(
        self, module: Any, ropes: DynamicRopes, group: dist.ProcessGroup, routers: Routers | None = None
    ) -> None:
        self._module, self._ropes, self._group, self._routers = module, ropes, group, routers
        config = module.config.get_text_config(decoder=True)
        self._context = getattr(config, "max_position_embeddings", None) or math.inf
        # Up to this many tokens, a reply does not depend on its padding or on the lengths of the others.
        self._longest_padded = fixed_rope_length(config)
        if getattr(config, "attn_temperature_tuning", False):  # Llama 4 then counts padding as positions.
            self._longest_padded = min(self._longest_padded, config.floor_scale - 1)
        if module.config.model_type not in FAMILIES and not _ignores_padding(module):
            self._longest_padded = 0

    def __call__(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[dict[int, Reply]]:
        ours = share_of(requests, self._group.rank(), self._group.size())
        batches, is_done = list(self._batches(ours, decoding))[::-1], False
        while not is_done:
            batch = batches.pop() if batches else []
            replies = self._within_memory([ours[index] for index in batch], decoding) if batch else []
            ended, is_done = exchange(dict(zip(batch, replies, strict=True)), not batches, self._group)
            if ended:
                yield ended
            if follow_ups := decoding.follow_ups(is_done):
                ours |= (
                    our_follow_ups := {index: each for index, each in follow_ups.items() if index in ours}
                )
                batches, is_done = [*self._batches(our_follow_ups, decoding), *batches], False

    def _batches(self, requests: dict[int, Request], decoding: Decoding) -> Iterator[list[int]]:
        """Prompts of like length share a batch. The longest come first, so a lack of memory shows early."""
        groups, lengths = defaultdict(list), {key: len(_given(each)) for key, each in requests.items()}
        for index in sorted(requests, key=lambda index: -lengths[index]):
            request = requests[index]
            # A row runs on until its whole batch has ended, and must not pass the context as it does.
            is_near_the_end = lengths[index] + request.max_new_tokens > self._context
            new_tokens = Draft(request).room if is_near_the_end else request.max_new_tokens
            # Prompts of one length need no padding, and reach every length together.
            may_be_padded = lengths[index] + new_tokens <= self._longest_padded
            groups[new_tokens, 0 if may_be_padded else lengths[index]].append(index)
        for (new_tokens, _), group in groups.items():
            while group:
                fitting = (decoding.most_tokens or _BATCH_TOKENS) // (lengths[group[0]] + new_tokens)
                count = max(min(fitting, decoding.most_replies or _BATCH_REPLIES), 1)
                yield group[:count]
                group = group[count:]

    def _within_memory(self, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
        """A batch that runs out of memory is halved."""
        try:
            self._ropes.forget()
            with _noting_choices(self._routers if decoding.keeps_routes else None) as chosen:
                replies = _generate_batch(self._module, requests, decoding)
            return _with_routes(replies, requests, chosen) if chosen else replies
        except torch.OutOfMemoryError:
            if len(requests) == 1:
                raise NemoLiteError(
                    f"A prompt of {len(requests[0].prompt):,} tokens and its reply do not fit in the GPU's "
                    "memory. Lower data.max_length or generate.max_new_tokens."
                ) from None
        # This is outside the handler, whose traceback would keep the failed batch's tensors alive.
        halves = requests[: len(requests) // 2], requests[len(requests) // 2 :]
        return [reply for half in halves for reply in self._within_memory(half, decoding)]


def _given(request: Request) -> list[int]:
    return request.prompt + request.begun


@contextmanager
def _noting_choices(routers: Routers | None) -> Iterator[dict[int, list[Tensor]]]:
    """Each router's choices, for one call of the model after the other."""
    chosen: dict[int, list[Tensor]] = defaultdict(list)

    def note(router: int, _scores: Tensor, choices: Tensor) -> Tensor:
        chosen[router].append(choices)
        return choices

    steering = {} if routers is None else routers.steering
    steering["routes"] = note
    try:
        yield chosen
    finally:
        del steering["routes"]


def _with_routes(
    replies: list[Reply], requests: Sequence[Request], chosen: dict[int, list[Tensor]]
) -> list[Reply]:
    layers = {
        router: torch.cat([each.unflatten(0, (len(replies), -1)) for each in calls], 1)
        for router, calls in chosen.items()
    }
    unknown = torch.full_like(layers[max(layers)], -1)
    routes = torch.stack([layers.get(router, unknown) for router in range(max(layers) + 1)], 2)
    width = max(len(_given(each)) for each in requests)
    return [
        replace(reply, routes=own[width - len(_given(request)) : width + len(reply.tokens) - (not reply.end)])
        for reply, request, own in zip(replies, requests, routes.short().cpu().numpy(), strict=True)
    ]


def _generate_batch(module: Any, requests: Sequence[Request], decoding: Decoding) -> list[Reply]:
    drafts, replies = [Draft(each) for each in requests], dict[int, Reply]()
    keys = torch.tensor([stream_key(each.seed) for each in requests]).T

    def choose(_tokens: Tensor, logits: Tensor) -> Tensor:
        """Greedy search is left only the token that was drawn."""
        counts = torch.tensor(
            [each.request.max_new_tokens - each.room for each in drafts], device=logits.device
        )
        drawn = sample(logits, keys.to(logits.device), counts, decoding.settings, draw)
        for row, values in enumerate(zip(*(each.tolist() for each in drawn), strict=True)):
            if row not in replies and (reply := drafts[row].add(*values, decoding)):  # type: ignore[call-arg]
                replies[row] = reply
        return torch.full_like(logits, -math.inf).scatter(1, drawn[0][:, None], 0.0)

    def have_all_ended(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return tokens.new_full((len(tokens),), len(replies) == len(drafts), dtype=torch.bool)

    _continue(
        module,
        list(map(_given, requests)),
        pad=min(decoding.stop_ids, default=0),
        max_new_tokens=max(each.room for each in drafts),
        logits_processor=[choose],
        stopping_criteria=[have_all_ended],
    )
    return [replies[row] for row in range(len(requests))]


def _ignores_padding(module: Any) -> bool:
    """Some recurrent models read their padding, and some models count it among the positions."""
    size = len(module.get_input_embeddings().weight)
    # Special tokens lie at either end of a vocabulary, and may stand for an image.
    short, long = (
        np.random.default_rng(0).integers(size // 8, size // 2, count).tolist() for count in (3, 12)
    )
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    alone, padded = (
        torch.stack(_continue(module, prompts, pad=size // 2, **options).logits)[:, 0].log_softmax(-1)
        for prompts in ([short], [short, long])
    )
    tolerance = 1e-3 if module.dtype == torch.float32 else 0.05
    return bool((padded - alone).norm() <= tolerance * (alone - alone.mean(-1, keepdim=True)).norm())


def _continue(module: Any, prompts: list[list[int]], pad: int, **options: Any) -> Any:
    """transformers' greedy search, on prompts that are padded on the left."""
    width = max(map(len, prompts))
    tokens = torch.tensor([[pad] * (width - len(prompt)) + prompt for prompt in prompts])
    is_real = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
    with plain_delta_rules(module) if module.device.type == "cpu" else nullcontext():
        return module.generate(
            input_ids=tokens.to(module.device),
            attention_mask=is_real.long().to(module.device),
            pad_token_id=pad,
            do_sample=False,
            use_cache=True,
            **options,
        )

"""Replies from transformers' own model and `generate`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_lite.config.schema import GenerateSettings
from nemo_lite.families import FAMILIES
from nemo_lite.hf.any_model.ropes import DynamicRopes, fixed_rope_length
from nemo_lite.hf.any_model.skeleton import auto_class, build_skeleton, exact_kernels, read_config
from nemo_lite.hf.export import merged_tensors
from nemo_lite.hf.plain_torch import plain_delta_rules
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError

_SHARE_FOR_WEIGHTS = 0.8  # The rest of a GPU's memory holds the keys and values of the replies.


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    # A sampled reply has a random stream of its own, so it does not depend on its batch or its device.
    seed: tuple[int, ...]


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # The end token is not among them.
    is_cut: bool  # It reached its limit before an end token.


@dataclass(frozen=True)
class LanguageModel:
    module: Any
    ropes: DynamicRopes
    # Up to this many tokens, a reply does not depend on its padding or on the lengths of the others.
    longest_padded: float


def gpus_needed(
    source: ModelSource, dtype: torch.dtype, devices: Sequence[torch.device]
) -> list[torch.device]:
    """The devices that one copy of the model lies on: the first alone if it fits there, or else all."""
    if devices[0].type == "cpu":
        return [devices[0]]
    size = sum(math.prod(shape) for _, shape in source.tensors.values()) * dtype.itemsize
    room = _room_for_weights(devices)
    if size > sum(room.values()):
        raise NemoLiteError(
            f"The weights of {source.name} take {size / 2**30:.1f} GiB, and {len(room)} GPU(s) have room for "
            f"{sum(room.values()) / 2**30:.1f} GiB beside the replies. Give trainer.devices more GPUs."
        )
    return [devices[0]] if size <= min(room.values()) else list(devices)


def _room_for_weights(devices: Sequence[torch.device]) -> dict[int, int]:
    return {
        device.index: int(_SHARE_FOR_WEIGHTS * torch.cuda.get_device_properties(device).total_memory)
        for device in devices
    }


def load_language_model(
    source: ModelSource, dtype: torch.dtype, devices: Sequence[torch.device], cache: Path | None = None
) -> LanguageModel:
    """With several devices, the layers are spread over them."""
    module = _load_module(source, dtype, devices, cache)
    config = module.config.get_text_config(decoder=True)
    longest = fixed_rope_length(config)
    if getattr(config, "attn_temperature_tuning", False):  # Past this, Llama 4 counts padding as positions.
        longest = min(longest, config.floor_scale - 1)
    ropes = DynamicRopes(module)
    ignores_padding = source.config["model_type"] in FAMILIES or _ignores_padding(module)
    return LanguageModel(module, ropes, longest if ignores_padding else 0)


def _load_module(
    source: ModelSource, dtype: torch.dtype, devices: Sequence[torch.device], cache: Path | None
) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    placement: dict[str, Any] = {"device_map": devices[0]}
    if len(devices) > 1:
        placement = {"device_map": "balanced", "max_memory": _room_for_weights(devices)}
    _ = source.tensors  # This fetches a hub model's weights, and checks the files.
    kind, folder = transformers.AutoModelForCausalLM, source.folder
    config = read_config(source)
    # The kernels are those that `evaluate` uses, whichever config.json asks for.
    kernels = exact_kernels(source, dtype == torch.bfloat16 and devices[0].type == "cuda")
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:  # It has only a multimodal class.
        kind = auto_class(config)
    if source.needs_conversion:  # Merged, rounded or dequantized weights exist only in memory.
        kind, folder = type(build_skeleton(source)), None  # type: ignore[assignment]
        placement["state_dict"] = dict(merged_tensors(source, dtype, cache))
    try:
        model, report = kind.from_pretrained(
            folder,
            config=config,
            # The model's own generation_config.json may ask for sampling or a repetition penalty.
            generation_config=transformers.GenerationConfig(),
            dtype=dtype,
            trust_remote_code=config.__module__.startswith("transformers_modules"),
            output_loading_info=True,
            **{"attn_implementation": None} | kernels,
            **placement,
        )
    except (ValueError, RuntimeError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise NemoLiteError(f"model.path: transformers cannot load {source.name} ({reason}).") from None
    if missing := report["missing_keys"]:  # transformers would go on with random values for them.
        raise NemoLiteError(f"model.path: {source.name} lacks the tensor {min(missing)}.")
    return model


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


def generate(
    model: LanguageModel,
    requests: Sequence[Request],
    settings: GenerateSettings,
    stop_ids: list[int],
    streamer: Any = None,
) -> list[Reply]:
    """Each reply is the one that its request would get alone. The requests must share `max_new_tokens`."""
    groups = defaultdict(list)
    for index, request in enumerate(requests):
        # Prompts of one length need no padding, and reach every length together.
        may_be_padded = len(request.prompt) + request.max_new_tokens <= model.longest_padded
        groups[0 if may_be_padded else len(request.prompt)].append(index)
    replies: dict[int, Reply] = {}
    for group in groups.values():
        found = _within_memory(model, [requests[index] for index in group], settings, stop_ids, streamer)
        replies |= dict(zip(group, found, strict=True))
    return [replies[index] for index in range(len(requests))]


def _within_memory(model: LanguageModel, requests: Sequence[Request], *options: Any) -> list[Reply]:
    """A batch that runs out of memory is halved."""
    try:
        return _generate_batch(model, requests, *options)
    except torch.OutOfMemoryError:
        if len(requests) == 1:
            raise NemoLiteError(
                f"A prompt of {len(requests[0].prompt):,} tokens and its reply do not fit in the GPU's "
                "memory. Lower data.max_length or generate.max_new_tokens."
            ) from None
    # This is outside the handler, whose traceback would keep the failed batch's tensors alive.
    halves = requests[: len(requests) // 2], requests[len(requests) // 2 :]
    return [reply for half in halves for reply in _within_memory(model, half, *options)]


def _generate_batch(
    model: LanguageModel,
    requests: Sequence[Request],
    settings: GenerateSettings,
    stop_ids: list[int],
    streamer: Any,
) -> list[Reply]:
    width = max(len(each.prompt) for each in requests)

    def refuse_nan(tokens: Tensor, scores: Tensor) -> Tensor:
        """Greedy search would choose a NaN without a word. A reply that has ended no longer counts."""
        has_ended = torch.isin(tokens[:, width:], tokens.new_tensor(stop_ids)).any(1)
        if not (scores.amax(1).isfinite() | has_ended).all():
            raise NemoLiteError("The model's outputs are not finite, so it cannot reply. Check its weights.")
        return scores.masked_fill(has_ended[:, None], 0)

    model.ropes.forget()
    output = _continue(
        model.module,
        [each.prompt for each in requests],
        pad=min(stop_ids, default=0),
        max_new_tokens=requests[0].max_new_tokens,
        eos_token_id=stop_ids or None,
        logits_processor=[refuse_nan, _Sampler(settings, requests)] if settings.temperature else [refuse_nan],
        streamer=streamer,
    )
    replies = []
    for reply in output[:, width:].tolist():
        end = next((place for place, token in enumerate(reply) if token in stop_ids), None)
        replies.append(Reply(reply[:end], is_cut=end is None))
    return replies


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


class _Sampler:
    """Draws each row's next token from that row's own stream, and leaves greedy search only that token.

    transformers' sampling shares one stream across the batch, so a reply would depend on its neighbours.
    """

    def __init__(self, settings: GenerateSettings, requests: Sequence[Request]) -> None:
        from transformers import TopPLogitsWarper

        self._temperature = settings.temperature
        self._keep_top_p = TopPLogitsWarper(settings.top_p) if settings.top_p < 1 else None
        self._streams = [np.random.Generator(np.random.PCG64(each.seed)) for each in requests]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        logits = scores.double() / self._temperature
        if self._keep_top_p is not None:
            logits = self._keep_top_p(input_ids, logits)
        cumulative = logits.softmax(-1).cumsum(-1)
        draws = cumulative.new_tensor([[stream.random()] for stream in self._streams]) * cumulative[:, -1:]
        chosen = torch.searchsorted(cumulative, draws, right=True)
        return torch.full_like(scores, -math.inf).scatter(1, chosen, 0.0)

"""Replies from transformers' own model and `generate`."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_lite.config.schema import GenerateSettings
from nemo_lite.hf.any_model.skeleton import auto_class, build_skeleton, read_config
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


def load_language_model(source: ModelSource, dtype: torch.dtype, devices: Sequence[torch.device]) -> Any:
    """With several devices, the layers are spread over them."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    placement: dict[str, Any] = {"device_map": devices[0]}
    if len(devices) > 1:
        placement = {"device_map": "balanced", "max_memory": _room_for_weights(devices)}
    _ = source.tensors  # This fetches a hub model's weights, and checks the files.
    kind, folder = transformers.AutoModelForCausalLM, source.folder
    config = read_config(source)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:  # Some have only a class with towers.
        kind = auto_class(config)
    if source.adapter is not None or source.packed:  # Merged or unpacked weights exist only in memory.
        kind, folder = type(build_skeleton(source)), None  # type: ignore[assignment]
        placement |= {"config": config, "state_dict": dict(merged_tensors(source, dtype))}
    try:
        model, report = kind.from_pretrained(
            folder,
            dtype=dtype,
            trust_remote_code=source.trust_remote_code,
            output_loading_info=True,
            **placement,
        )
    except (ValueError, RuntimeError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise NemoLiteError(f"model.path: transformers cannot load {source.name} ({reason}).") from None
    if missing := report["missing_keys"]:  # transformers would go on with random values for them.
        raise NemoLiteError(f"model.path: {source.name} lacks the tensor {min(missing)}.")
    # The model's own generation_config.json may ask for sampling or a repetition penalty.
    model.generation_config = transformers.GenerationConfig()
    return model


def generate(
    model: Any,
    requests: Sequence[Request],
    settings: GenerateSettings,
    stop_ids: list[int],
    streamer: Any = None,
) -> list[Reply]:
    """The requests must share one `max_new_tokens`. A batch that runs out of memory is halved."""
    try:
        return _generate_batch(model, requests, settings, stop_ids, streamer)
    except torch.OutOfMemoryError:
        if len(requests) == 1:
            raise NemoLiteError(
                f"A prompt of {len(requests[0].prompt):,} tokens and its reply do not fit in the GPU's "
                "memory. Lower data.max_length or generate.max_new_tokens."
            ) from None
    # This is outside the handler, whose traceback would keep the failed batch's tensors alive.
    halves = requests[: len(requests) // 2], requests[len(requests) // 2 :]
    return [reply for half in halves for reply in generate(model, half, settings, stop_ids)]


def _generate_batch(
    model: Any, requests: Sequence[Request], settings: GenerateSettings, stop_ids: list[int], streamer: Any
) -> list[Reply]:
    width, pad = max(len(each.prompt) for each in requests), min(stop_ids, default=0)
    tokens = torch.tensor([[pad] * (width - len(each.prompt)) + each.prompt for each in requests])
    is_real = torch.arange(width) >= torch.tensor([[width - len(each.prompt)] for each in requests])
    with plain_delta_rules(model) if model.device.type == "cpu" else nullcontext():
        output = model.generate(
            input_ids=tokens.to(model.device),
            attention_mask=is_real.long().to(model.device),
            max_new_tokens=requests[0].max_new_tokens,
            eos_token_id=stop_ids or None,
            pad_token_id=pad,
            do_sample=False,
            use_cache=True,
            logits_processor=[_Sampler(settings, requests)] if settings.temperature else None,
            streamer=streamer,
        )
    replies = []
    for reply in output[:, width:].tolist():
        end = next((place for place, token in enumerate(reply) if token in stop_ids), None)
        replies.append(Reply(reply[:end], is_cut=end is None))
    return replies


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

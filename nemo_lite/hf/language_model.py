"""transformers' own language model, loaded to generate with."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nemo_lite.hf import nf4
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.any_model.skeleton import auto_class, build_skeleton, exact_kernels, read_config
from nemo_lite.hf.export import merged_tensors
from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError

_SHARE_FOR_WEIGHTS = 0.8  # The rest of a GPU's memory holds the keys and values of the replies.


def gpus_needed(
    source: ModelSource, dtype: torch.dtype, devices: Sequence[torch.device]
) -> list[torch.device]:
    """The devices that one copy of the model lies on: the first alone if it fits there, or else all."""
    if devices[0].type == "cpu":
        return [devices[0]]
    size = sum(math.prod(shape) for _, shape in source.tensors.values()) * dtype.itemsize
    if source.rounds_to_nf4:
        projections = sum(row.size for row in describe_model(source).layer_tensors if row.is_projection)
        size -= int(projections * (dtype.itemsize - nf4.VALUE_BYTES))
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
) -> Any:
    """With several devices, the layers are spread over them."""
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

"""A model with the same heads, RoPE and vocabulary, small enough for a laptop."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from nemo_lite.config.schema import Settings
from nemo_lite.families.architecture import Architecture
from nemo_lite.hf.any_model.choice import choose_layers
from nemo_lite.hf.any_model.skeleton import read_config
from nemo_lite.hf.any_model.small_config import small_config
from nemo_lite.hf.source import ModelSource
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import files

# The most that these fields may hold. The two layers that are left then have both kinds of MLP, and short
# rows outgrow the window.
_MOST = {
    "first_k_dense_replace": 1,
    "decoder_sparse_step": 2,
    "sliding_window": 16,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
}


def shrunken(settings: Settings, layout: Layout, folder: Path) -> Settings:
    if (teacher := settings.model.teacher) is not None:  # Without weights in its folder, it is random too.
        alone = settings.model.model_copy(update={"path": teacher, "revision": None, "teacher": None})
        small = shrunken(settings.model_copy(update={"model": alone}), layout, folder.with_name("teacher"))
        settings = settings.model_copy(
            update={"model": settings.model.model_copy(update={"teacher": small.model.path})}
        )
    source = ModelSource.open(settings.model.model_copy(update={"random_init": True}))
    _, model = choose_layers(settings, source)
    config = _for_any_layers(source) if model.fallback_reason else _for_our_layers(source, model, layout)
    files.write_files(folder, source.side_files | {"config.json": json.dumps(config).encode()})
    update = {"path": str(folder), "revision": None, "random_init": True}
    return settings.model_copy(update={"model": settings.model.model_copy(update=update)})


def _for_any_layers(source: ModelSource) -> dict[str, Any]:
    return small_config(json.loads(read_config(source).to_json_string(use_diff=False)))


def _for_our_layers(source: ModelSource, model: Architecture, layout: Layout) -> dict[str, Any]:
    model.check_layout(layout if model.experts else replace(layout, ep=1, expert_tp=1))
    full = read_config(source).get_text_config()
    heads, layers = full.num_attention_heads, max(layout.pp * layout.vpp, min(len(model.layers), 2))
    hidden = max(math.lcm(heads, 64), 128)  # NF4 needs whole blocks.
    width = (64 if model.experts else 128) * math.lcm(layout.tp, layout.expert_tp)
    widths = {key for key in full.to_dict() if key.endswith("intermediate_size")}
    config = source.text_config | dict.fromkeys(widths, width)
    config |= {"num_hidden_layers": layers, "hidden_size": hidden}
    if hasattr(full, "kv_lora_rank"):  # transformers takes `head_dim` to be the part that turns.
        config |= {"qk_nope_head_dim": 32, "v_head_dim": 32}
    else:
        config["head_dim"] = 32
    config |= {key: min(getattr(full, key), most) for key, most in _MOST.items() if getattr(full, key, None)}
    if getattr(full, "mlp_only_layers", None):
        config["mlp_only_layers"] = [0]
    if getattr(full, "mlp_layer_types", None):
        config["mlp_layer_types"] = ["dense", *["sparse"] * (layers - 1)]
    if types := getattr(full, "layer_types", None):
        kinds = list(dict.fromkeys(types))
        config["layer_types"] = [kinds[index % len(kinds)] for index in range(-layers, 0)]
    if full.model_type.startswith("gemma4"):  # Its layers without a window have their own heads.
        config.pop("per_layer_config", None)
        config |= {"global_head_dim": 64, "num_global_key_value_heads": model.attentions[-1].kv_heads}
    if not model.is_multimodal:
        return config
    return _for_any_layers(source) | {"text_config": config}

"""A model with the same heads, RoPE and vocabulary, small enough for a laptop."""

import json
import math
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


def shrunken(settings: Settings, layout: Layout, folder: Path) -> Settings:
    source = ModelSource.open(settings.model.model_copy(update={"random_init": True}))
    _, model = choose_layers(settings, source)
    config = _for_our_layers(source, model, layout) if model.layers else _for_any_layers(source)
    files.write_files(folder, source.side_files | {"config.json": json.dumps(config).encode()})
    small = settings.model.model_copy(update={"path": str(folder), "revision": None, "random_init": True})
    return settings.model_copy(update={"model": small})


def _for_any_layers(source: ModelSource) -> dict[str, Any]:
    return small_config(json.loads(read_config(source).to_json_string(use_diff=False)))


def _for_our_layers(source: ModelSource, model: Architecture, layout: Layout) -> dict[str, Any]:
    model.check_layout(layout)
    layers = max(layout.pp, min(len(model.layers), 2))
    sizes = {"num_hidden_layers": layers, "hidden_size": 16 * model.layers[0].attention.heads, "head_dim": 32}
    widths = {key for key in source.config if key.endswith("intermediate_size")} | {"intermediate_size"}
    width = (32 if model.experts else 128) * math.lcm(layout.tp, layout.expert_tp)
    config = source.config | sizes | dict.fromkeys(widths, width)
    if model.experts:  # The few layers that are left must hold both kinds of MLP.
        config |= {key: min(config[key], 1) for key in ("first_k_dense_replace",) if key in config}
        config |= {key: min(config[key], 2) for key in ("decoder_sparse_step",) if key in config}
        config |= {key: [0] for key in ("mlp_only_layers",) if config.get(key)}
    if config.get("layer_types"):
        config["layer_types"] = source.config["layer_types"][-layers:]
    return config

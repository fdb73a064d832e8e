"""A model with the same heads, RoPE and vocabulary, small enough for a laptop."""

import json
import math
from pathlib import Path

from nemo_lite.config.schema import Settings
from nemo_lite.families.architecture import Architecture
from nemo_lite.hf.source import ModelSource
from nemo_lite.parallel.layout import Layout
from nemo_lite.support import files


def shrunken(settings: Settings, layout: Layout, folder: Path) -> Settings:
    source = ModelSource.open(settings.model)
    model = Architecture.read(source)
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
    files.write_files(folder, source.side_files | {"config.json": json.dumps(config).encode()})
    small = settings.model.model_copy(update={"path": str(folder), "revision": None, "random_init": True})
    return settings.model_copy(update={"model": small})

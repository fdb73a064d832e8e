"""A model with the same heads, RoPE and vocabulary, small enough for a laptop."""

import json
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
    config = source.config | sizes | {"intermediate_size": 128 * layout.tp}
    if config.get("layer_types"):
        config["layer_types"] = source.config["layer_types"][-layers:]
    files.write_files(folder, source.side_files | {"config.json": json.dumps(config).encode()})
    small = settings.model.model_copy(update={"path": str(folder), "revision": None, "random_init": True})
    return settings.model_copy(update={"model": small})

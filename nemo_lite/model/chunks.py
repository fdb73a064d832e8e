"""An interleaved pipeline's chunks, as views of the one model that holds all of a rank's layers.

The views share its parameters and its hooks. So DDP, the optimizer and callbacks see one model in any layout.
"""

import copy
from typing import Any

from torch import nn

from nemo_lite.backends.megatron_private import view_of
from nemo_lite.parallel.layout import Layout


def layers_by_chunk(gpt: Any, layout: Layout, stage: int) -> list[list[Any]]:
    layers = iter(gpt.decoder.layers)
    return [[next(layers) for _ in chunk] for chunk in layout.chunks_of(stage, gpt.config.num_layers)]


def chunk_views(gpt: Any, layout: Layout, stage: int) -> list[Any]:
    """Make them anew for each pass, as they copy the model's mode and its config."""
    config, views = copy.copy(gpt.config), []
    # Only the schedule is told of the chunks. Megatron's model would insist that they divide the layers.
    config.virtual_pipeline_model_parallel_size = layout.vpp
    left_to_recompute = gpt.config.recompute_num_layers or 0
    for number, layers in enumerate(layers_by_chunk(gpt, layout, stage)):
        own_config = copy.copy(gpt.config)
        own_config.recompute_num_layers = left_to_recompute
        left_to_recompute -= len(layers)
        ends = {
            "pre_process": gpt.pre_process and number == 0,
            "post_process": gpt.post_process and number == layout.vpp - 1,
        }
        decoder = view_of(
            gpt.decoder,
            config=own_config,
            layers=nn.ModuleList(layers),
            num_layers_per_pipeline_rank=len(layers),
            final_layernorm=gpt.decoder.final_layernorm if ends["post_process"] else None,
            **ends,
        )
        views.append(view_of(gpt, decoder=decoder, config=config, **ends))
    return views

"""Megatron's schedules, which take a step's micro-batches through the pipeline's stages, if there are any."""

from collections.abc import Callable
from typing import Any

from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

from nemo_lite.backends.megatron_private import InterleavedCommunicator
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.model.chunks import chunk_views
from nemo_lite.parallel.groups import ProcessGroups


def run_schedule(
    gpt: Any,
    wrapped: Any,
    groups: ProcessGroups,
    forward: Callable[..., Any],
    batches: list[MicroBatch],
    forward_only: bool,
) -> None:
    """`wrapped` is `gpt` or its DDP. `forward` is given an iterator over `batches`, and what to run."""
    layout, pp = groups.layout, groups.collection.pp
    iterator: Any
    if layout.vpp == 1:
        model, iterator = wrapped, iter(batches)
        communicator = P2PCommunicator(pp, gpt.config) if layout.pp > 1 else None
    else:  # DDP does its work in hooks, which the views share.
        model, iterator = chunk_views(gpt, layout, pp.rank()), [iter(batches) for _ in range(layout.vpp)]
        split = layout.tp if layout.sequence_parallel else 1
        shapes = [(len(batch.tokens) // split, 1, gpt.config.hidden_size) for batch in batches]
        communicator = InterleavedCommunicator(pp, model[0].config, shapes)
    get_forward_backward_func(pp_size=layout.pp, vp_size=layout.vpp if layout.vpp > 1 else None)(
        forward_step_func=forward,
        data_iterator=iterator,
        model=model,
        num_microbatches=len(batches),
        seq_length=0,  # The communicator finds every shape.
        micro_batch_size=1,
        forward_only=forward_only,
        pg_collection=groups.collection,
        p2p_communicator=communicator,
    )

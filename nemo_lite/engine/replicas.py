"""The traffic between the ranks that hold the same weights, and how it hides behind the passes."""

import math
import weakref
from collections import Counter, deque
from functools import partial
from typing import Any

import torch
from megatron.core import distributed
from megatron.core.tensor_parallel import gtp_api
from megatron.core.utils import ensure_params_ready

from nemo_lite.backends.megatron_private import Patches, release_model
from nemo_lite.config.schema import ParallelSettings
from nemo_lite.parallel.groups import ProcessGroups

BUCKET_VALUES: int | None = None  # None takes Megatron's size. Tests set one that splits a tiny model.


class Replicas:
    """Megatron's DDP. Each rank gets the sum of its shards' gradients, and hands out their new weights."""

    def __init__(self, gpt: Any, parallel: ParallelSettings, groups: ProcessGroups, patches: Patches) -> None:
        # The hooks cost the host time, so a rank that has no peer goes without.
        has_peers = max(groups.collection.dp_cp.size(), groups.collection.expt_dp.size()) > 1
        options = distributed.DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=parallel.overlap_grad_reduce and has_peers,
            overlap_param_gather=parallel.overlaps_gather and has_peers,
            bucket_size=BUCKET_VALUES,
        )
        self.wrapped = distributed.DistributedDataParallel(
            gpt.config, options, gpt, pg_collection=groups.collection
        )
        weakref.finalize(self, release_model, self.wrapped)
        self._patches, self.gathers_in_forward = patches, options.overlap_param_gather
        self.gather_in_forward(False)
        self._buckets = _OrderedBuckets(self.wrapped) if options.overlap_grad_reduce else None
        gpt.config.no_sync_func = self.wrapped.no_sync
        gpt.config.finalize_model_grads_func = partial(_finish_gradients, self.wrapped, self._buckets)

    def start_gradients(self) -> None:
        self.wrapped.zero_grad_buffer()
        if self._buckets is not None:
            self._buckets.reset()

    def gather(self) -> None:
        with self._patches.applied(), torch.no_grad():
            self.wrapped.start_param_sync(force_sync=True)

    def gather_in_forward(self, is_wanted: bool) -> None:
        """While this is on, other ranks' shards are stale from an update until a layer needs them."""
        is_wanted &= self.wrapped.ddp_config.overlap_param_gather
        if is_wanted and not self.gathers_in_forward:
            self.wrapped.enable_forward_pre_hook()
        elif self.gathers_in_forward and not is_wanted:
            with self._patches.applied():
                self.wrapped.disable_forward_pre_hook()  # This also gathers.
        self.gathers_in_forward = is_wanted


def _finish_gradients(wrapped: Any, buckets: Any, _chunks: Any, _tokens: Any, **options: Any) -> None:
    """The loss is divided already, and an interleaved schedule's chunks are all views of the one model."""
    if buckets is not None:
        if wrapped.config.gtp_weight_remat_size > 1:  # Its last gradients may still be on another stream.
            gtp_api.wait_for_gtp_grad_reduction_on_current_stream()
        buckets.start_the_rest()
        ensure_params_ready(wrapped.params_with_grad)  # No gather may be under way during the update.
    distributed.finalize_model_grads([wrapped], **options)


class _OrderedBuckets:
    """It starts each bucket's sum during the last backward pass, and in the same order on all ranks.

    Megatron's own rule needs every parameter to get a gradient in every step. An idle expert of transformers'
    gets none on some ranks, and neither does a weight that a callback has frozen.
    """

    def __init__(self, wrapped: Any) -> None:
        places = {parameter: place for place, parameter in enumerate(wrapped.parameters())}
        buckets = wrapped.bucket_groups + wrapped.expert_parallel_bucket_groups
        self._order = sorted(buckets, key=lambda bucket: -min(map(places.__getitem__, bucket.params)))
        self._usual: Counter[Any] = Counter()  # How often each parameter has reported in one pass.
        self._seen: Counter[Any] = Counter()
        for bucket in buckets:
            bucket.register_grad_ready = partial(self._report, bucket)

    def reset(self) -> None:
        self._usual |= self._seen
        self._seen, self._queue = Counter(), deque(self._order)
        self._awaited = {
            bucket: {each for each in bucket.params if each.requires_grad} for bucket in self._order
        }

    def _report(self, bucket: Any, parameter: Any, *_: Any) -> None:
        if not bucket.is_last_microbatch:
            return
        assert bucket in self._awaited, "A gradient came after its bucket was summed."
        self._seen[parameter] += 1
        if self._seen[parameter] >= self._usual.get(parameter, math.inf):
            self._awaited[bucket].discard(parameter)
        while self._queue and not self._awaited[self._queue[0]]:
            self._start_next()

    def start_the_rest(self) -> None:
        while self._queue:
            self._start_next()

    def _start_next(self) -> None:
        del self._awaited[self._queue[0]]
        self._queue.popleft().start_grad_sync()

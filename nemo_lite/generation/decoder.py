"""Runs the scheduler's work on this rank's layers, with their cache. On one GPU, a step is a CUDA graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nemo_lite.backends.base import PagedKeys
from nemo_lite.batching.sequences import WholeSequences
from nemo_lite.families.layers import Attention, DeltaNet
from nemo_lite.generation.inputs import KEY, PARTS, POSITION, SEAT, START, TOKEN, Inputs, Tiling
from nemo_lite.generation.pages import BLANK_SEAT, CacheSize, Pace
from nemo_lite.generation.requests import Decoding
from nemo_lite.generation.sampling import sample
from nemo_lite.generation.scheduler import Result, Work
from nemo_lite.model.cache import CachedPass, Recurrence
from nemo_lite.model.network import OwnNetwork
from nemo_lite.support.numbers import round_up
from nemo_lite.support.threads import NO_CAPTURE

_ROOM_FOR_GRAPHS = 4 * 2**30
_SECONDS_FOR_A_REWARD = 0.1
_COMPILED: WeakKeyDictionary[OwnNetwork, set[Any]] = WeakKeyDictionary()  # The kinds of step that have run.


# [3, tokens]: the tokens drawn, their log-probabilities and the entropies. Then the routes, if they are kept.
_Outputs = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class _Graph:
    inputs: Inputs
    outputs: _Outputs
    graph: Any
    step: Callable[[], _Outputs]  # It keeps the other tensors alive that the graph reads.

    def replay(self) -> _Outputs:
        self.graph.replay()
        return self.outputs


class Decoder:
    def __init__(self, network: OwnNetwork, size: CacheSize, pace: Pace, decoding: Decoding) -> None:
        self._network, self._page, self._settings = network, pace.page, decoding.settings
        self._groups, self._layout = network.groups.collection, network.groups.layout
        self._device, self._keeps_routes = network.device, decoding.keeps_routes
        self._tilings = {
            is_step: [
                Tiling.of(kind, self._layout.tp, size.samples if is_step else None) for kind in size.pages
            ]
            for is_step in (False, True)
        }
        self._memory = {
            layer.attention: self._allocate(layer, size) for layer in network.module.decoder.layers
        }
        self._tables: dict[Attention, Tensor] = {}
        self._has_read = False
        mixers = (layer.attention for layer in network.model.architecture.layers)
        self._tail = next((each.conv_width - 1 for each in mixers if isinstance(each, DeltaNet)), None)
        self._logits = network.logits_function() if network.module.post_process else None
        self._graphs: list[_Graph] | None = [] if network.never_waits else None
        # Padding costs a dense model little, but has more of a mixture's experts read.
        self._few_tokens = (1, 2, 4, 8, 16, 32) if network.model.architecture.experts else (1, 8, 32)
        if self._graphs is not None:
            if torch.cuda.mem_get_info(self._device)[0] < _ROOM_FOR_GRAPHS:
                torch.cuda.empty_cache()  # A graph cannot use the blocks that the allocator keeps.
            self._pool = torch.cuda.graph_pool_handle()

    def _allocate(self, layer: Any, size: CacheSize) -> list[Tensor]:
        mixer, memory = layer.description.attention, []
        is_paged = isinstance(mixer, Attention)
        count = size.pages[mixer] * self._page if is_paged else size.seats
        for shape, is_fp32 in mixer.cache_shapes(count, self._layout.tp):
            dtype = torch.float32 if is_fp32 else self._network.runtime.dtype
            memory.append(torch.empty(shape, dtype=dtype, device=self._device))
            (memory[-1][:, :, : self._page] if is_paged else memory[-1][: BLANK_SEAT + 1]).zero_()
        return memory

    def run(self, work: Work, tables: dict[Attention, np.ndarray]) -> Result:
        """With no piece, it runs on padding."""
        for kind, table in tables.items():
            if kind not in self._tables:
                self._tables[kind] = torch.empty(table.shape, dtype=torch.int32, device=self._device)
            self._tables[kind].copy_(torch.from_numpy(table))
        is_step, length = work.steps > 0, max(sum(piece.count for piece in work.pieces), 1)
        if self._graphs is not None:  # Few sizes mean few graphs, and few searches for a product's kernel.
            length = next((size for size in self._few_tokens if size >= length), round_up(length, 64))
        length = round_up(length, self._layout.tp if self._layout.sequence_parallel else 1)
        inputs = Inputs.of(work, self._tilings[is_step], self._page, length)
        self._copy_states(inputs.state_copies)
        if not is_step:
            self._has_read = True
            _, chosen = self._prepare(self._on_device(inputs), is_step=False)()
            return Result([], self._of_all_ranks([chosen]))
        steps = [
            [each if each is None else each.clone() for each in step] for step in self._steps(inputs, work)
        ]
        drawn, routes = zip(*steps, strict=True)
        by_piece = torch.stack(drawn, 2)[:, : len(work.pieces)].transpose(0, 1)
        return Result(by_piece.tolist(), self._of_all_ranks(routes))

    def _of_all_ranks(self, steps: Sequence[Any]) -> np.ndarray | None:
        """Each stage knows only its own layers' routes, and each TP rank only its own tokens'."""
        if steps[0] is None:
            return None
        routes = torch.stack(list(steps), 1).int()
        for group in self._groups.tp, self._groups.pp:
            if group.size() > 1:
                dist.all_reduce(routes, group=group)
        return routes.short().cpu().numpy()

    def _on_device(self, inputs: Inputs, tiles: int | None = None) -> Inputs:
        padded = torch.nn.functional.pad(
            inputs.tiles, (0, 0, 0, tiles - inputs.tiles.shape[1] if tiles else 0)
        )
        return replace(inputs, per_token=inputs.per_token.to(self._device), tiles=padded.to(self._device))

    def _copy_states(self, copies: list[tuple[int, int]]) -> None:
        if self._tail is None or not copies:
            return
        sources, targets = torch.tensor(copies, device=self._device).T
        for mixer, memory in self._memory.items():
            for each in memory if isinstance(mixer.description, DeltaNet) else ():
                each[targets] = each[sources]

    def _steps(self, inputs: Inputs, work: Work) -> Iterator[_Outputs]:
        """A step's outputs hold only until the next is taken."""
        count, needed = work.steps, inputs.tiles.shape[1]
        if self._graphs is None:
            step = self._prepare(self._on_device(inputs), is_step=True)
        elif known := next((each for each in self._graphs if _fits(inputs, each.inputs)), None):
            known.inputs.per_token.copy_(inputs.per_token)
            known.inputs.tiles.copy_(self._on_device(inputs, known.inputs.tiles.shape[1]).tiles)
            step = known.replay
        else:
            static = self._on_device(inputs, max(2 * needed, 64))
            step = self._prepare(static, is_step=True)
            compiled, kind = (
                _COMPILED.setdefault(self._network, set()),
                (*self._tilings[True], repr(self._settings)),
            )
            # A first step compiles kernels and starts cuBLAS for this thread, which a capture must not do.
            if not self._graphs and not (self._has_read and kind in compiled):
                count -= 1
                yield step()
                compiled.add(kind)
            step = self._capture(static, step, _SECONDS_FOR_A_REWARD)
        for _ in range(count):
            yield step()
        self._capture_ahead(inputs)

    def _capture_ahead(self, inputs: Inputs) -> None:
        """The device is busy for a while, so the host records the graph for fewer replies now."""
        fields, length = inputs.per_token.shape
        fewer = max(
            (size for size in (*self._few_tokens, *range(64, length, 64)) if size < length), default=0
        )
        if (
            self._graphs is None
            or not fewer
            or any(each.inputs.per_token.shape[1] == fewer for each in self._graphs)
        ):
            return
        kinds, tiles, width = inputs.tiles.shape
        per_token = torch.zeros(fields, fewer, dtype=inputs.per_token.dtype, device=self._device)
        static = replace(
            inputs,
            per_token=per_token,
            tiles=per_token.new_zeros(kinds, max(3 * tiles // 2, 64), width, dtype=inputs.tiles.dtype),
        )
        self._capture(static, self._prepare(static, is_step=True), 0)

    def _capture(
        self, inputs: Inputs, step: Callable[[], _Outputs], patience: float
    ) -> Callable[[], _Outputs]:
        """The graph's replay, or the step as it is if a reward function runs for longer than we wait."""
        if not NO_CAPTURE.acquire(timeout=patience):
            return step
        # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than the capture.
        with ExitStack() as stack, torch.cuda.stream(self._network.capture_stream):
            stack.callback(NO_CAPTURE.release)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # A save may run beside it.
            try:
                outputs = step()
            finally:
                graph.capture_end()
        assert self._graphs is not None
        self._graphs.append(_Graph(inputs, outputs, graph, step))
        return self._graphs[-1].replay

    def _prepare(self, inputs: Inputs, is_step: bool) -> Callable[[], _Outputs]:
        recurrence, seats = None, inputs.per_token[SEAT]
        if self._tail is not None:
            sizes, sequences = [1] * len(seats), None
            if not is_step:
                sizes, sequences = inputs.sizes, WholeSequences.of_sizes(inputs.sizes, self._device)
                seats = seats[sequences.bounds[:-1]]
            recurrence = Recurrence(seats, sequences, *Recurrence.indices(sizes, self._tail, self._device))
        return partial(self._step if is_step else self._hidden, inputs, recurrence, self._tilings[is_step])

    def _hidden(self, inputs: Inputs, recurrence: Recurrence | None, tilings: list[Tiling]) -> _Outputs:
        fields, paged = inputs.per_token, {}
        indices = fields[POSITION] - fields[START]
        for number, tiling in enumerate(tilings):
            table = self._tables[tiling.kind]
            slots = table[fields[SEAT], indices // self._page] * self._page + indices % self._page
            sizes = self._page, tiling.queries, tiling.parts
            paged[tiling.kind] = PagedKeys(
                table, inputs.tiles[number], fields[PARTS + number], fields[POSITION], slots, *sizes, []
            )
        cache = CachedPass(self._memory, paged, recurrence, {} if self._keeps_routes else None)
        hidden = self._network.forward_cached(fields[TOKEN], fields[POSITION], cache)
        return hidden, None if cache.chosen is None else self._routes(cache.chosen, fields.shape[1])

    def _routes(self, chosen: dict[int, Tensor], tokens: int) -> Tensor:
        """[tokens, layers, K], with zeros for what other ranks have routed."""
        model, tp = self._network.model.architecture, self._groups.tp
        assert model.experts is not None
        own = tokens // tp.size()
        none = torch.zeros(own, model.experts.chosen, dtype=torch.long, device=self._device)
        routes = torch.stack([chosen.get(layer, none) for layer in range(model.depth)], 1)
        before = own * tp.rank()
        return torch.nn.functional.pad(routes, (0, 0, 0, 0, before, tokens - own - before))

    def _step(self, inputs: Inputs, recurrence: Recurrence | None, tilings: list[Tiling]) -> _Outputs:
        """The inputs move on to the next step."""
        fields, (hidden, routes) = inputs.per_token, self._hidden(inputs, recurrence, tilings)
        if self._logits is None:
            drawn = torch.empty(3, fields.shape[1], device=self._device)
        else:
            counts, draw = fields[POSITION] - fields[START], self._network.backend.draw
            drawn = torch.stack(sample(self._logits(hidden), fields[KEY], counts, self._settings, draw))
        if self._layout.pp > 1:
            dist.broadcast(drawn, group=self._groups.pp, group_src=self._layout.pp - 1)
        fields[TOKEN] = drawn[0]
        fields[POSITION] += 1
        return drawn, routes

    def close(self) -> None:
        """The graphs refer back to the decoder, so its memory would otherwise wait for the collector."""
        self._graphs, self._memory, self._logits = None, {}, None


def _fits(inputs: Inputs, static: Inputs) -> bool:
    """Unused tiles cost a little time, so a graph with far too many is not taken."""
    needed = inputs.tiles.shape[1]
    has_room = needed <= static.tiles.shape[1] <= max(4 * needed, 256)
    return has_room and static.per_token.shape == inputs.per_token.shape

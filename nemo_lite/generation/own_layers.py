"""Generation on our own layers, in the engine's layout."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from megatron.core.utils import ensure_params_ready

from nemo_lite.engine.engine import Engine
from nemo_lite.generation.decoder import Decoder
from nemo_lite.generation.pages import SHARE_FOR_THE_CACHE, CacheSize, Pace, cache_bytes
from nemo_lite.generation.requests import Decoding, Reply, Request, exchange, share_of
from nemo_lite.generation.scheduler import Scheduler
from nemo_lite.model.direct import direct_linears
from nemo_lite.model.network import OwnNetwork

# A CPU looks at every token, as a step that is taken for a finished reply costs it real time.
PACES = {"cpu": Pace(16, 1024, 1, 64), "cuda": Pace(64, 8192, 16, 512)}
# Generous bounds: a layer holds a few tensors of the MLP's width, and `top_p` sorts the logits.
_BYTES_PER_HIDDEN_VALUE, _BYTES_PER_LOGIT = 96, 48
_ROUNDS_BETWEEN_EXCHANGES = 8  # Copies of the model wait for each other only this often.


@dataclass(frozen=True)
class OwnGenerator:
    """Each rank of DP, GTP and CP has requests of its own. TP and PP ranks schedule the same ones alike."""

    engine: Engine

    def __call__(self, requests: Sequence[Request], decoding: Decoding) -> Iterator[dict[int, Reply]]:
        engine, groups, layout = self.engine, self.engine.groups, self.engine.groups.layout
        assert isinstance(engine.network, OwnNetwork)
        copies = layout.data_ranks * layout.cp
        ours = share_of(requests, groups.data_rank * layout.cp + groups.collection.cp.rank(), copies)
        # Under GTP and EP each layer is a collective, so all ranks take every pass, if only on padding.
        in_lockstep = layout.gtp * layout.expert_ranks > 1
        free = torch.tensor(free_bytes(engine.device, layout.world_size // engine.settings.trainer.num_nodes))
        dist.all_reduce(free, dist.ReduceOp.MIN, groups.control)
        pace = self._pace((1 - SHARE_FOR_THE_CACHE) * free.item(), decoding, in_lockstep)
        largest = list(ours.values())
        if decoding.longest_prompt:
            largest = [replace(each, prompt=[0] * decoding.longest_prompt) for each in requests]
        size = self._cache_size(largest, pace, SHARE_FOR_THE_CACHE * free.item(), decoding)
        scheduler = Scheduler(ours, decoding, size, pace)
        with self._running():
            ensure_params_ready(engine.gpt.parameters())
            decoder = Decoder(engine.network, size, pace, decoding)
        is_reporting = groups.collection.tp.rank() == groups.collection.pp.rank() == 0
        with closing(decoder), direct_linears(engine.gpt, engine.backend, layout):
            is_done = False
            while not is_done:
                ended: dict[int, Reply] = {}
                with self._running():
                    for _ in range(1 if in_lockstep or layout.world_size == 1 else _ROUNDS_BETWEEN_EXCHANGES):
                        if in_lockstep or not scheduler.is_done:
                            work = scheduler.next_work()
                            ended |= scheduler.record(work, decoder.run(work, scheduler.pages.tables))
                ended, is_done = exchange(ended if is_reporting else {}, scheduler.is_done, groups.control)
                if ended:
                    yield ended
                if follow_ups := decoding.follow_ups(is_done):
                    scheduler.add(follow_ups)
                    is_done = False

    @contextmanager
    def _running(self) -> Iterator[None]:
        # Inference mode saves the host's time, but ranks share buffers that training must still write.
        is_alone = self.engine.groups.layout.world_size == 1 and self.engine.device.type == "cpu"
        with self.engine.megatron_running(), torch.inference_mode(is_alone), torch.no_grad():
            yield

    def _pace(self, room: float, decoding: Decoding, in_lockstep: bool) -> Pace:
        """A pass's activations and logits must fit in `room` bytes."""
        usual, model = PACES[self.engine.device.type], self.engine.model.architecture
        # Attention keeps an fp32 sum for each part of a query's keys. Over a latent these are very wide.
        tp = self.engine.groups.layout.tp
        sums = max((4 * kind.heads // tp * kind.cached_value_dim for kind in model.attentions), default=0)
        tokens = int(room / max(_BYTES_PER_HIDDEN_VALUE * model.hidden_size, 5 * sums))
        replies = int(room / max(_BYTES_PER_LOGIT * model.vocab_size, 40 * sums))
        return Pace(
            page=usual.page,
            prefill=min(usual.prefill, max(tokens, usual.page)),
            burst=1 if in_lockstep else usual.burst,
            replies=min(decoding.most_replies or usual.replies, max(replies, 1)),
        )

    def _cache_size(self, requests: list[Request], pace: Pace, room: float, decoding: Decoding) -> CacheSize:
        engine = self.engine
        token_bytes, seat_bytes = cache_bytes(
            engine.model.architecture, engine.groups.layout, engine.runtime.dtype.itemsize
        )
        return CacheSize.fit(requests, pace, token_bytes, seat_bytes, room, decoding.most_tokens)


def free_bytes(device: torch.device, ranks: int) -> float:
    """`ranks` share this node. On a GPU the result includes what training keeps for its next step."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3 / ranks
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)

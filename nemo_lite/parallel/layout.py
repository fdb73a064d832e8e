"""The degrees of a run, their checks, and the length multiple that they need."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import sub

from nemo_lite.config.schema import ParallelSettings, PrecisionSettings
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.numbers import round_up

MOST_GATHERING = 8  # A rank needs room for up to this many times its usual rows.


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    cp: int = 1
    gtp: int = 1
    dp: int = 1
    pp: int = 1
    sequence_parallel: bool = False
    # The experts factor a pipeline stage's ranks a second time, so these two add no ranks.
    ep: int = 1
    expert_tp: int = 1
    vpp: int = 1  # The chunks of layers on each pipeline stage.

    @classmethod
    def resolve(cls, parallel: ParallelSettings, world_size: int) -> "Layout":
        tp, cp, gtp, pp = parallel.tp, parallel.cp, parallel.gtp, parallel.pp
        replica = tp * cp * gtp * pp
        if world_size % replica:
            raise NemoLiteError(
                f"parallel.tp x cp x gtp x pp = {tp} x {cp} x {gtp} x {pp} = {replica} does not divide the "
                f"{world_size} rank(s). The product may be {divisors(world_size)}; "
                f"or set trainer.devices to a multiple of {replica}."
            )
        if parallel.vpp > 1 and pp == 1:
            raise NemoLiteError(
                f"parallel.vpp={parallel.vpp} interleaves a pipeline, so it needs parallel.pp > 1."
            )
        sequence_parallel = tp > 1 and parallel.sequence_parallel is not False
        ep, expert_tp, stage = parallel.ep, parallel.expert_tp, world_size // pp
        if stage % (ep * expert_tp):
            raise NemoLiteError(
                f"parallel.ep x expert_tp = {ep} x {expert_tp} does not divide the {stage} rank(s) of a "
                f"pipeline stage. The product may be {divisors(stage)}; or set trainer.devices to a multiple "
                f"of {math.lcm(replica, ep * expert_tp * pp)}."
            )
        return cls(tp, cp, gtp, world_size // replica, pp, sequence_parallel, ep, expert_tp, parallel.vpp)

    @property
    def degrees(self) -> dict[str, int]:
        return {"tp": self.tp, "cp": self.cp, "gtp": self.gtp, "dp": self.dp, "pp": self.pp}

    @property
    def world_size(self) -> int:
        return math.prod(self.degrees.values())

    @property
    def stage_size(self) -> int:
        return self.world_size // self.pp

    @property
    def expert_ranks(self) -> int:
        """How many ranks hold one copy of a layer's experts between them."""
        return self.ep * self.expert_tp

    def gathers_for_experts(self, chosen: int) -> bool:
        """Whether each of those ranks gets all their tokens, in place of only its own experts' rows.

        That needs no wait for the routers. With many ranks for a token's `chosen` experts, it moves too much.
        """
        return self.expert_ranks > 1 and self.ep <= min(2 * chosen, MOST_GATHERING)

    @property
    def data_ranks(self) -> int:
        """How many ranks take different rows."""
        return self.dp * self.gtp

    @property
    def micro_batch_multiple(self) -> int:
        """Of all data ranks together. An interleaved pipeline takes its micro-batches PP at a time."""
        return self.data_ranks * (self.pp if self.vpp > 1 else 1)

    @property
    def filling_micro_batches(self) -> int:
        """With this many, each stage holds as many at once as it ever does."""
        return self.pp * (2 if self.vpp > 1 else 1)

    def idle_share(self, micro_batches: int) -> float:
        """The share of a step in which a stage waits for the others, if all their work is alike."""
        return (self.pp - 1) / (self.vpp * micro_batches + self.pp - 1)

    @property
    def sequence_multiple(self) -> int:
        """CP cuts each sequence into 2·CP chunks."""
        return 2 * self.cp if self.cp > 1 else 1

    def __str__(self) -> str:
        degrees = self.degrees | {"vpp": self.vpp, "ep": self.ep, "etp": self.expert_tp}
        axes = [f"{axis.upper()}={degree}" for axis, degree in degrees.items() if degree > 1]
        return " ".join(axes + ["SP"] * self.sequence_parallel) or "one rank"

    def chunks_of(self, stage: int, layers: int) -> list[range]:
        """A micro-batch goes through every stage's first chunk, then through their second, and so on."""
        by_stage = [_shares(count, self.vpp) for count in _shares(layers, self.pp)]
        edges = list(accumulate((sizes[chunk] for chunk in range(self.vpp) for sizes in by_stage), initial=0))
        return [range(edges[place], edges[place + 1]) for place in range(stage, self.pp * self.vpp, self.pp)]

    def layers_of(self, stage: int, layers: int) -> list[int]:
        return [index for chunk in self.chunks_of(stage, layers) for index in chunk]

    def in_flight(self, stage: int) -> set[tuple[int, ...]]:
        """At each point where a backward pass begins, how many micro-batches each of the chunks holds."""
        return _in_flight(self.pp, self.vpp, stage)

    def padded_vocab(self, vocab_size: int) -> int:
        return round_up(vocab_size, 16 * self.tp * self.gtp)

    def length_multiple(self, precision: PrecisionSettings, requested: int | None = None) -> int:
        """What a padded row's or a whole pack's length must be a multiple of."""
        split = self.cp * (self.tp if self.sequence_parallel else 1)
        # FP8 kernels check the length that a rank holds after CP and SP have split it.
        fp8 = (128 if precision.scaling == "blockwise" else 16) * split if precision.name == "fp8" else 1
        if requested is None:
            return math.lcm(16, 2 * self.cp * self.tp, fp8)
        needed = math.lcm(self.sequence_multiple, split, fp8)
        if requested % needed:
            raise NemoLiteError(
                f"data.pad_seq_length_to_mult={requested} cannot work with {self} and "
                f"precision={precision.name}: use a multiple of {needed}, or null."
            )
        return requested


@cache
def _in_flight(pp: int, vpp: int, stage: int) -> set[tuple[int, ...]]:
    if vpp == 1:
        return {(pp - stage,)}
    # These follow Megatron's schedule. Its backward passes take the chunks in reverse order.
    ahead = 2 * (pp - stage - 1) + (vpp - 1) * pp + 1

    def passes(count: int) -> list[int]:
        return [sum(each // pp % vpp == chunk for each in range(count)) for chunk in range(vpp)]

    return {tuple(map(sub, passes(ahead + done), passes(done)[::-1])) for done in range(pp * vpp)}


@cache
def _shares(count: int, parts: int) -> list[int]:
    """The last stage and chunk also run the output layer, so the last share is never one of the larger."""
    return [math.ceil((part + 1) * count / parts) - math.ceil(part * count / parts) for part in range(parts)]


def divisors(number: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)

"""The degrees of a run, their checks, and the length multiple that they need."""

import math
from dataclasses import dataclass

from nemo_lite.config.schema import ParallelSettings, PrecisionSettings
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.numbers import round_up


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
        sequence_parallel = tp > 1 and parallel.sequence_parallel is not False
        ep, expert_tp, stage = parallel.ep, parallel.expert_tp, world_size // pp
        if stage % (ep * expert_tp):
            raise NemoLiteError(
                f"parallel.ep x expert_tp = {ep} x {expert_tp} does not divide the {stage} rank(s) of a "
                f"pipeline stage. The product may be {divisors(stage)}; or set trainer.devices to a multiple "
                f"of {math.lcm(replica, ep * expert_tp * pp)}."
            )
        return cls(tp, cp, gtp, world_size // replica, pp, sequence_parallel, ep, expert_tp)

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

    @property
    def data_ranks(self) -> int:
        """How many ranks take different rows."""
        return self.dp * self.gtp

    @property
    def sequence_multiple(self) -> int:
        """CP cuts each sequence into 2·CP chunks."""
        return 2 * self.cp if self.cp > 1 else 1

    def __str__(self) -> str:
        degrees = self.degrees | {"ep": self.ep, "etp": self.expert_tp}
        axes = [f"{axis.upper()}={degree}" for axis, degree in degrees.items() if degree > 1]
        return " ".join(axes + ["SP"] * self.sequence_parallel) or "one rank"

    def layers_of(self, stage: int, layers: int) -> range:
        """The last stage also runs the output layer, so it is never one of those with a layer more."""
        return range(math.ceil(stage * layers / self.pp), math.ceil((stage + 1) * layers / self.pp))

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


def divisors(number: int) -> str:
    return ", ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)

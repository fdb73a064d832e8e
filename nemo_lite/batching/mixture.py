"""`data.weights`: every step draws its rows from the sources in fixed proportions."""

import math
from fractions import Fraction

import numpy as np

from nemo_lite.data.store import Examples


class Mixture:
    """Which rows each step draws. All of it follows from the step's number."""

    def __init__(self, examples: Examples, weights: list[float], batch_size: int, seed: int | None) -> None:
        self.names, self.batch_size, self.seed = examples.source_names, batch_size, seed
        sources = examples.sources[examples.row_starts]
        self.members = [np.flatnonzero(sources == source) for source in range(len(weights))]
        # Whole numbers keep the remainders exact over any number of steps.
        exact = [Fraction(str(weight)) for weight in weights]
        self.weights = [int(weight * math.lcm(*(each.denominator for each in exact))) for weight in exact]
        self._rows = len(sources)
        self._drawn = [(0,) * len(weights)]  # Each source's rows before each step that was asked for so far.
        self._cycles: dict[int, tuple[int, np.ndarray]] = {}  # Each source's latest cycle, and its order.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mixture) and (self.weights, self.sizes) == (other.weights, other.sizes)

    @property
    def sizes(self) -> list[int]:
        return [len(members) for members in self.members]

    def drawn_before(self, step: int) -> tuple[int, ...]:
        """How many rows each source has given in the steps before this one."""
        steps_per_epoch = math.ceil(self._rows / self.batch_size)
        while len(self._drawn) <= step:
            left_in_epoch = self._rows - (len(self._drawn) - 1) % steps_per_epoch * self.batch_size
            self._drawn.append(self._draw(self._drawn[-1], min(self.batch_size, left_in_epoch)))
        return self._drawn[step]

    def batch(self, step: int) -> np.ndarray:
        spans = map(range, self.drawn_before(step), self.drawn_before(step + 1))
        return np.array([self._row(source, number) for source, span in enumerate(spans) for number in span])

    def _draw(self, drawn: tuple[int, ...], rows: int) -> tuple[int, ...]:
        """Each source gives the whole rows of its share. Those that are furthest behind give the rest."""
        total, all_rows = sum(self.weights), sum(drawn) + rows
        counts = [before + rows * weight // total for before, weight in zip(drawn, self.weights, strict=True)]
        with_remainder = [source for source, weight in enumerate(self.weights) if rows * weight % total]
        # The key is how far a source is ahead of its share, times `total` so that it stays a whole number.
        with_remainder.sort(key=lambda source: counts[source] * total - all_rows * self.weights[source])
        for source in with_remainder[: all_rows - sum(counts)]:
            counts[source] += 1
        return tuple(counts)

    def _row(self, source: int, number: int) -> int:
        """The row that a source gives after it has given `number` others."""
        members = self.members[source]
        cycle, index = divmod(number, len(members))
        if self.seed is None:
            return int(members[index])
        if source not in self._cycles or self._cycles[source][0] != cycle:
            order = np.random.RandomState([self.seed, cycle, source]).permutation(members)
            self._cycles[source] = cycle, order
        return int(self._cycles[source][1][index])

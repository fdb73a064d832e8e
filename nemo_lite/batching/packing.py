"""Deal one step's rows into micro-batches, from their lengths alone, so every rank makes the same plan."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nemo_lite.config.schema import Settings
from nemo_lite.data.example import Example
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.numbers import round_up

_TILE, _FEW_TILES = 128, 16
DEFAULT_TOKENS = {"cuda": 8192, "cpu": 2048}  # On a GPU the planner usually finds a better budget.


def last_layer_rows(tokens_read: int) -> int:
    """The last MLP runs only on the tokens that are read. FP8 needs whole tiles of them, and at least one."""
    return round_up(tokens_read + 1, _TILE)


@dataclass(frozen=True)
class Packing:
    layout: Layout
    packed: bool
    share_prompt: bool
    multiple: int  # The length of a padded row, or of a whole pack, is a multiple of this.
    token_budget: int
    row_budget: int | None = None  # If it is set, it replaces the token budget.
    tile: int = 1  # The length of a long pack is a multiple of this too.
    longest_packed: float = math.inf  # A step that has a longer sequence is padded.

    @classmethod
    def resolve(cls, settings: Settings, layout: Layout, device_type: str) -> "Packing":
        data = settings.data
        return cls(
            layout=layout,
            packed=data.padding_free,
            share_prompt=data.share_prompt and data.padding_free and layout.cp == 1,
            multiple=layout.length_multiple(settings.precision, data.pad_seq_length_to_mult),
            token_budget=data.micro_batch_tokens or DEFAULT_TOKENS[device_type],
            row_budget=data.micro_batch_size,
            tile=_TILE if device_type == "cuda" and data.pad_seq_length_to_mult is None else 1,
        )

    def padded(self) -> "Packing":
        return replace(self, packed=False, share_prompt=False)

    def for_rows(self, examples: Sequence[Example]) -> "Packing":
        longest = max(len(sequence) for example in examples for sequence in example.sequences)
        return self.padded() if longest > self.longest_packed else self

    def row_tokens(self, lengths: np.ndarray, prompt_lengths: np.ndarray) -> np.ndarray:
        """The tokens that each row takes up, before a neighbour or the pack's end adds padding."""
        lengths = lengths.astype(np.int64)
        sequences = lengths.shape[1]
        if not self.packed:
            return sequences * (-(-lengths.max(1) // self.multiple) * self.multiple)
        each = self.layout.sequence_multiple
        shared = (sequences - 1) * prompt_lengths if self.share_prompt else 0
        return (-(-lengths // each) * each).sum(1) - shared

    def pack_length(self, tokens: int) -> int:
        """A GPU multiplies whole tiles anyway, and picks its kernels anew for each length that it meets."""
        tile = math.lcm(self.multiple, self.tile)
        tiled = round_up(tokens, tile)
        fits = self.row_budget is not None or tiled <= self.token_budget or tokens > self.token_budget
        return tiled if fits and tokens >= _FEW_TILES * tile else round_up(max(tokens, 1), self.multiple)

    def micro_batch_tokens(self, row_tokens: np.ndarray) -> int:
        if self.packed or len(row_tokens) == 0:
            return self.pack_length(int(row_tokens.sum()))
        return len(row_tokens) * int(row_tokens.max())

    def deal(self, row_tokens: np.ndarray) -> list[list[list[int]]]:
        """For each data rank, the rows of each micro-batch. All get as many; an empty one is a filler."""
        ranks = self.layout.data_ranks
        longest_first = np.argsort(-row_tokens, kind="stable").tolist()
        bins = (self._pack if self.packed else self._group_by_length)(longest_first, row_tokens.tolist())
        # Ranks meet at every micro-batch under GTP, so those that run together should be alike.
        bins.sort(key=lambda rows: -self.micro_batch_tokens(row_tokens[rows]))
        rounds = [bins[start : start + ranks] for start in range(0, len(bins), ranks)]
        rounds[1::2] = [turn[::-1] for turn in rounds[1::2]]
        return [[turn[rank] for turn in rounds] for rank in range(ranks)]

    def _pack(self, longest_first: list[int], tokens: list[int]) -> list[list[int]]:
        """The fewest equally full packs: each row goes to the emptiest one."""
        multiple = self.layout.micro_batch_multiple
        budget = self.token_budget // self.multiple * self.multiple or self.token_budget
        if self.row_budget:
            count = math.ceil(len(tokens) / self.row_budget)
        else:
            sizes = np.clip([tokens[row] for row in longest_first], 1, budget)
            # Of the n longest rows, a pack holds only as many as the shortest of them fits into it. Without
            # this bound, long rows of one length would make the loop below try nearly every count.
            by_number = np.arange(1, len(sizes) + 1) / (budget // sizes)
            count = math.ceil(by_number.max(initial=sizes.sum() / budget))
        count = round_up(max(count, 1), multiple)
        while True:
            bins: list[list[int]] = [[] for _ in range(count)]
            emptiest = [(0, index) for index in range(count)]
            for row in longest_first:
                load, index = heapq.heappop(emptiest)
                if not self.row_budget and load and load + tokens[row] > budget:
                    break
                bins[index].append(row)
                if len(bins[index]) != self.row_budget:
                    heapq.heappush(emptiest, (load + tokens[row], index))
            else:
                return bins
            count += multiple

    def _group_by_length(self, longest_first: list[int], tokens: list[int]) -> list[list[int]]:
        """Put rows of similar length together, as each is padded to the longest of its micro-batch."""
        bins, start = [], 0
        while start < len(longest_first):
            rows = self.row_budget or max(self.token_budget // tokens[longest_first[start]], 1)
            bins.append(longest_first[start : start + rows])
            start += rows
        while len(bins) % self.layout.micro_batch_multiple:
            fullest = max(bins, key=len)
            half = (len(fullest) + 1) // 2
            bins.append(fullest[half:])
            del fullest[half:]
        return bins

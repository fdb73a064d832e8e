"""Run a micro-batch's rows so that none reaches another: packed where the model allows it, else padded."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_lite.backends.base import Backend
from nemo_lite.batching.micro_batch import MicroBatch
from nemo_lite.batching.packing import Packing
from nemo_lite.hf.any_model.ropes import fixed_rope_length
from nemo_lite.hf.any_model.skeleton import text_model
from nemo_lite.model.any_model import probe
from nemo_lite.model.any_model.attention import PACKED, PackedAttention, use_attention
from nemo_lite.model.any_model.body import Body
from nemo_lite.parallel.collectives import gather_objects
from nemo_lite.parallel.groups import ProcessGroups


class Rows:
    # Each token's place in the micro-batch, for the call of the model that is running.
    places: Tensor | slice = slice(None)

    def __init__(
        self,
        body: Body,
        backend: Backend,
        groups: ProcessGroups,
        device: torch.device,
        may_pack: bool,
    ) -> None:
        self._body, self._model = body, text_model(body.model)
        self._attention = PackedAttention(body.model, backend, groups.collection.cp)
        alone_above = fixed_rope_length(body.model.config.get_text_config(decoder=True))
        if not probe.check_causal(body, device):
            alone_above = 0
        if not may_pack:
            obstacle = "data.padding_free is false"
        else:
            obstacle = probe.obstacle_to_packing(body, self._attention, device)
        # All ranks must lay the rows out alike, also if their devices round differently.
        findings = gather_objects((obstacle, alone_above), groups.control)
        self.why_padded: str = max(obstacle for obstacle, _ in findings)
        self._alone_above: float = min(length for _, length in findings)
        self._own_attention = self._model.config._attn_implementation

    def fitted(self, packing: Packing) -> Packing:
        if self.why_padded:
            return packing.padded()
        return replace(packing, longest_packed=self._alone_above or math.inf)

    def choose_attention(self, is_packed: bool) -> None:
        """Ours for a pack, and otherwise the model's own."""
        if is_packed != (self._model.config._attn_implementation == PACKED):
            use_attention(self._model, PACKED if is_packed else self._own_attention)

    def hidden(self, batch: MicroBatch, **inputs: Any) -> tuple[Tensor, Tensor]:
        """The last hidden states, and the tokens' `uses` in the order in which they ran."""
        is_packed = batch.spans.padded_rows is None
        self.choose_attention(is_packed)
        if is_packed:
            self.places = slice(None)
            self._attention.spans = batch.spans
            positions = batch.positions * (batch.uses > 0)  # Padding may lie past the last learned position.
            packed = self._body(batch.tokens[None], position_ids=positions[None], **inputs)
            return packed.squeeze(0), batch.uses
        grid = torch.arange(len(batch.tokens), device=batch.tokens.device)
        grid = grid.view(batch.spans.padded_rows or 1, -1)
        # A filler has no real token, and must run all the same.
        lengths = batch.uses[grid].count_nonzero(1).clamp(min=2).tolist()
        hidden: dict[int, Tensor] = {}
        uses = []
        for group in _groups(lengths, self._alone_above):
            places = grid[group, : max(lengths[row] for row in group)]
            self.places = places.flatten()
            found = self._body(batch.tokens[places], **inputs)
            found = F.pad(found, (0, 0, 0, grid.shape[1] - places.shape[1]))
            hidden |= dict(zip(group, found, strict=True))
            uses.append(batch.uses[self.places])
        return torch.cat([hidden[row] for row in range(len(lengths))]), torch.cat(uses)

    @property
    def runs_some_alone(self) -> bool:
        return bool(self.why_padded or self._alone_above) and math.isfinite(self._alone_above)

    @property
    def keeps_all_scores(self) -> bool:
        has_attention = any("Attention" in type(module).__name__ for module in self._model.modules())
        return has_attention and bool(self.why_padded) and self._own_attention == "eager"

    @property
    def attention_label(self) -> str:
        if self.why_padded:
            return f"transformers' {self._own_attention}"
        return ", else ".join(self._attention.labels) or "none"

    @property
    def notes(self) -> list[str]:
        notes = [f"Rows are padded, not packed, because {self.why_padded}."] if self.why_padded else []
        if self.why_padded and self._alone_above == 0:
            notes.append("Each row runs alone, because its result would depend on the rest of its batch.")
        elif self.runs_some_alone:
            notes.append(
                f"A row of more than {self._alone_above:,} tokens changes RoPE, so it runs alone, and its "
                "step is padded."
            )
        return notes


def _groups(lengths: list[int], alone_above: float) -> list[list[int]]:
    """The rows that run together."""
    short = [row for row, length in enumerate(lengths) if length <= alone_above]
    long = [[row] for row, length in enumerate(lengths) if length > alone_above]
    return [short, *long] if short else long

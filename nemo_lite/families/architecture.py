"""A Hugging Face config, reduced to the numbers that change the maths. The rest is refused by name."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from nemo_lite.families import FAMILIES
from nemo_lite.families.base import ROPE_TYPES
from nemo_lite.families.layers import Layer
from nemo_lite.families.table import EMBEDDING, LM_HEAD, OUTPUTS, SCORE, Shapes, Table, TensorRow, norm
from nemo_lite.parallel.layout import Layout, divisors
from nemo_lite.support.errors import NemoLiteError


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    layer_tensors: tuple[TensorRow, ...] = field(repr=False)
    hidden_size: int
    vocab_size: int
    pad_token_id: int | None
    context_length: int
    norm_eps: float
    tied: bool
    init_std: float

    @classmethod
    def read(cls, source: Any) -> "Architecture":
        """`source` is a `ModelSource`."""
        _refuse_unsupported(source.name, source.config)
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        except Exception as error:  # Its validators raise several unrelated types.
            raise NemoLiteError(f"model.path: transformers rejects {source.name}'s config: {error}") from None
        family, pad = FAMILIES[config.model_type], config.pad_token_id
        layers = tuple(family.layer(config, index) for index in range(config.num_hidden_layers))
        tensors = tuple(
            replace(row, name=f"model.layers.{index}.{row.name}", layer=index)
            for index, layer in enumerate(layers)
            # Matrices come first, because the fingerprints in stored checkpoints hash this order.
            for row in sorted(family.tensors(layer, config.hidden_size), key=lambda row: len(row.shape) == 1)
        )
        return cls(
            layers=layers,
            layer_tensors=tensors,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            pad_token_id=pad + config.vocab_size if pad is not None and pad < 0 else pad,
            context_length=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            init_std=config.initializer_range,
        )

    def table(self, head_size: int | None) -> Table:
        """Every tensor of the transformers model, with a `score` head or else the language head."""
        vocabulary = self.vocab_size, self.hidden_size
        rows = [
            TensorRow(EMBEDDING, vocabulary, "embedding.word_embeddings.weight", OUTPUTS),
            *self.layer_tensors,
            norm("model.norm", self.hidden_size, "decoder.final_layernorm"),
        ]
        if head_size is not None:
            rows.append(TensorRow(SCORE, (head_size, self.hidden_size), "output_layer.weight"))
        elif not self.tied:
            rows.append(TensorRow(LM_HEAD, vocabulary, "output_layer.weight", OUTPUTS))
        return {row.name: row for row in rows}

    def shapes(self, head_size: int | None) -> Shapes:
        return {name: row.shape for name, row in self.table(head_size).items()}

    def check_layout(self, layout: Layout) -> None:
        attention, width = self.layers[0].attention, self.layers[0].mlp.width
        splittable = math.gcd(attention.heads, attention.kv_heads, width)
        if splittable % layout.tp:
            raise NemoLiteError(
                f"parallel.tp={layout.tp} must divide the model's {attention.heads} heads, "
                f"{attention.kv_heads} key-value heads and MLP width {width}. It may be "
                f"{divisors(splittable)}."
            )
        if len(self.layers) % layout.pp:
            raise NemoLiteError(
                f"parallel.pp={layout.pp} must divide the model's {len(self.layers)} layers. "
                f"It may be {divisors(len(self.layers))}."
            )

    def for_length(self, longest: int) -> "Architecture":
        """The same model for rows up to this length. Within a window, attention is full attention."""
        layers = []
        for layer in self.layers:
            scores = layer.attention.scores
            if scores.window is not None and longest > scores.window:
                raise NemoLiteError(
                    f"The model's sliding_window of {scores.window} tokens is not supported for longer "
                    f"rows, and one has {longest}. Set data.max_length={scores.window}."
                )
            layers.append(
                replace(layer, attention=replace(layer.attention, scores=replace(scores, window=None)))
            )
        return replace(self, layers=tuple(layers))


def _refuse_unsupported(name: str, config: dict[str, Any]) -> None:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    model_type = config.get("model_type")
    for what, value, known in (
        ("model_type", model_type, FAMILIES),
        ("the RoPE type", rope_type, ROPE_TYPES),
    ):
        if value not in known:
            raise NemoLiteError(
                f"model.path: {name} has {what} {value!r}, which is not supported. These are: "
                f"{', '.join(known)}."
            )
    only_values = {"quantization_config": None, "is_causal": True, **FAMILIES[str(model_type)].only_values}
    for key, only in only_values.items():
        if (value := (config | rope).get(key)) not in (None, only):
            raise NemoLiteError(f"model.path: {name}'s config has {key}={value!r}, which is not supported.")

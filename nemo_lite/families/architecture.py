"""A Hugging Face config, reduced to the numbers that decide what the model computes."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import xxhash

from nemo_lite.families import FAMILIES, KNOWN_AS
from nemo_lite.families.base import ROPE_TYPES, Family, NoLayers
from nemo_lite.families.layers import Attention, Experts, Layer
from nemo_lite.families.splitting import check_layout
from nemo_lite.families.table import OUTPUTS, SCORE, Shapes, Table, TensorRow
from nemo_lite.families.tensors import norm
from nemo_lite.parallel.layout import Layout
from nemo_lite.support.errors import NemoLiteError

# Checkpoints and adapters store fingerprints, so a model's must never change. The fingerprints of these
# families were fixed before `_hashed_fields` existed, and therefore leave it out.
_HASHED_BY_SIZES_ALONE = ("llama", "mistral", "qwen2", "qwen3")
# RoPE and the attention's scale are hashed separately. The other fields do not tell two models apart.
_NOT_HASHED = ("rope", "scores", "spelling", "context_length", "carried", "prefix")
_HASHED_AS = {"is_multimodal": "has_towers"}  # A renamed field is hashed under its first name.


@dataclass(frozen=True)
class Architecture:
    """A model that our own layers run. `AnyArchitecture` gives the same interface for all others."""

    model_type: str
    layers: tuple[Layer, ...]
    hidden_size: int
    vocab_size: int
    pad_token_id: int | None
    context_length: int
    norm_eps: float
    tied: bool
    init_std: float
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    has_balance_loss: bool = False  # Whether transformers has a load-balancing loss for the family.
    # Tensors whose names start with one of these are never trained. The export copies them unchanged.
    carried: tuple[str, ...] = ()
    spelling: int = 0  # The index in `Family.spellings` of the tensor names that the files use.
    prefix: str = "model."  # What the stored names of the text model's tensors start with.
    is_multimodal: bool = False  # Whether the model also has a vision or an audio encoder.
    # Why the model needs transformers' layers, as a sentence. It is empty if ours can run the model.
    fallback_reason: str = field(default="", compare=False)

    @classmethod
    def read(cls, source: Any) -> "Architecture":
        """`source` is a `ModelSource`."""
        _check_kinds(source.name, model_type := source.config.get("model_type"), source.text_config)
        from transformers import AutoConfig

        try:
            if model_type in KNOWN_AS:
                whole = AutoConfig.for_model(**source.config | {"model_type": KNOWN_AS[model_type]})
            else:
                whole = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        except Exception as error:  # Its validators raise several unrelated types.
            raise NemoLiteError(f"model.path: transformers rejects {source.name}'s config: {error}") from None
        family, config = FAMILIES[whole.model_type], whole.get_text_config()
        _check_values(source.name, config.to_dict(), family)
        pad = config.pad_token_id
        return cls(
            model_type=whole.model_type,
            layers=tuple(family.layer(config, index) for index in range(config.num_hidden_layers)),
            hidden_size=config.hidden_size,
            vocab_size=source.vocab_size,  # An adapter or new tokens may have grown it.
            pad_token_id=pad + config.vocab_size if pad is not None and pad < 0 else pad,
            context_length=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            tied=bool(source.config.get("tie_word_embeddings", config.tie_word_embeddings)),
            init_std=config.initializer_range,
            prefix=family.prefixes[0],
            is_multimodal=config is not whole,
            **family.model(config),
        )

    def with_stored_names(self, source: Any) -> "Architecture":
        """The same model, with the tensor names that the files of the `ModelSource` use."""
        family = FAMILIES[self.model_type]
        if not self.experts and not self.is_multimodal and len(family.prefixes) == 1:
            return self  # There is only one set of names, so a hub model's weights need not be fetched.
        names = source.tensor_names
        prefix = max(family.prefixes, key=lambda prefix: f"{prefix}embed_tokens.weight" in names)
        model = replace(self, prefix=prefix)
        if self.is_multimodal:
            encoders = (name for name in names if not name.startswith((prefix, model.lm_head, SCORE)))
            model = replace(model, carried=(*self.carried, *encoders))
        # The spellings differ only in their experts.
        spellings = [
            replace(model, spelling=each) for each in range(len(family.spellings) if self.experts else 1)
        ]
        return max(spellings, key=lambda model: sum(row.name in names for row in model.layer_tensors))

    @cached_property
    def layer_tensors(self) -> list[TensorRow]:
        tensors_of = FAMILIES[self.model_type].spellings[self.spelling]
        return _layer_tensors(tensors_of, self.layers, self.hidden_size, self.prefix)

    @cached_property
    def experts(self) -> Experts | None:
        """The mixture of experts, which is the same in every layer that has one."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, Experts)), None)

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def embedding(self) -> str:
        """The stored name of the input embedding."""
        return f"{self.prefix}embed_tokens.weight"

    @property
    def lm_head(self) -> str:
        """The stored name of the language head. A tied model's table has no row for it."""
        return "language_model.lm_head.weight" if self.prefix == "language_model.model." else "lm_head.weight"

    @cached_property
    def loaded_names(self) -> dict[str, str]:
        """For each tensor that transformers renames as it loads it, the parameter that it goes into."""
        in_modules = defaultdict(list)
        for row in replace(self, spelling=-1).layer_tensors:  # The last spelling is that of the modules.
            in_modules[row.layer, row.parameter].append(row.name)
        names = {}
        for row in self.layer_tensors:
            left = in_modules[row.layer, row.parameter]
            names[row.name] = left.pop(0) if row.expert is None else left[0]
        if self.is_multimodal:  # transformers keeps the text model at this path, however it is stored.
            names = {name: name for name in self.table(None)} | names
            names = {
                name: loaded.replace(self.prefix, "model.language_model.") for name, loaded in names.items()
            }
            names[self.lm_head] = "lm_head.weight"
        return {stored: loaded for stored, loaded in names.items() if stored != loaded}

    @cached_property
    def attentions(self) -> list[Attention]:
        """The softmax attention of each layer. Layers with a Gated DeltaNet are left out."""
        return [layer.attention for layer in self.layers if isinstance(layer.attention, Attention)]

    @property
    def windows(self) -> list[int | None]:
        return [attention.scores.window for attention in self.attentions]

    def table(self, head_size: int | None) -> Table:
        """Every tensor of the transformers model, with a `score` head or else the language head."""
        vocabulary = self.vocab_size, self.hidden_size
        rows = [
            TensorRow(self.embedding, vocabulary, "embedding.word_embeddings.weight", OUTPUTS),
            *self.layer_tensors,
            norm(f"{self.prefix}norm", self.hidden_size, "decoder.final_layernorm.weight", self.layers[-1]),
        ]
        if head_size is not None:
            rows.append(TensorRow(SCORE, (head_size, self.hidden_size), "output_layer.weight"))
        elif not self.tied:
            rows.append(TensorRow(self.lm_head, vocabulary, "output_layer.weight", OUTPUTS))
        return {row.name: row for row in rows}

    def shapes(self, head_size: int | None) -> Shapes:
        return {name: row.shape for name, row in self.table(head_size).items()}

    def check_layout(self, layout: Layout) -> None:
        check_layout(self.layers, layout)

    def fingerprint(self, source: Any, weights: list[Any]) -> str:
        """A hash of what the model computes. `weights` identifies the weights of the `ModelSource`."""
        heads = [count for first in self.attentions[:1] for count in (first.heads, first.kv_heads)]
        sizes = (*heads, self.norm_eps, self.tied, self.shapes(None))
        # The frequencies are rounded, because the last bits of a power differ between processors.
        ropes = dict.fromkeys(attention.rope for attention in self.attentions)
        rope = [f"{value:.3g}" for each in ropes for value in (*each.frequencies, each.scale)]
        scales = [attention.scores.scale for attention in self.attentions]
        others = [] if self.model_type in _HASHED_BY_SIZES_ALONE else [_hashed_fields(self), scales]
        parts = [sizes, rope, weights, *others, *source.new_token_ids]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _hashed_fields(value: Any) -> Any:
    """Fields at their defaults are left out, so that a field which is added later changes no fingerprint."""
    if not is_dataclass(value):
        return list(map(_hashed_fields, value)) if isinstance(value, tuple) else value
    return {
        _HASHED_AS.get(each.name, each.name): _hashed_fields(getattr(value, each.name))
        for each in fields(value)
        if each.name not in _NOT_HASHED and getattr(value, each.name) != each.default
    }


def _ropes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """A config has one RoPE, or one for each type of layer."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


@lru_cache(maxsize=4)  # A run or a plan makes many copies of a model, which may have 45,000 tensors.
def _layer_tensors(tensors_of: Any, layers: tuple[Layer, ...], hidden: int, prefix: str) -> list[TensorRow]:
    # Matrices come first, because the fingerprints in stored checkpoints hash this order.
    of_kind = {
        kind: sorted(tensors_of(kind, hidden), key=lambda row: len(row.shape) == 1) for kind in set(layers)
    }
    return [
        replace(row, name=f"{prefix}layers.{index}.{row.name}", layer=index)
        for index, layer in enumerate(layers)
        for row in of_kind[layer]
    ]


def _check_kinds(name: str, model_type: str | None, config: dict[str, Any]) -> None:
    """This reads config.json as it is, because transformers could not load some of these configs."""
    if model_type not in FAMILIES:
        raise NoLayers(f"{name} has model_type {model_type!r}")
    for key, only in FAMILIES[model_type].ignored_fields.items():
        if config.get(key) not in (None, only):
            raise NemoLiteError(
                f"model.path: {name}'s config has {key}={config[key]!r}. Neither our layers nor "
                f"transformers' compute that for {model_type}, so they would train another model."
            )
    for rope in _ropes(config):
        if (kind := rope.get("rope_type") or rope.get("type") or "default") not in ROPE_TYPES:
            raise NoLayers(f"{name} has the RoPE type {kind!r}")


def _check_values(name: str, config: dict[str, Any], family: Family) -> None:
    for key, only in {"is_causal": True, **family.only_values}.items():
        for value in (each.get(key) for each in (config, *_ropes(config))):
            if value not in (None, only):
                raise NoLayers(f"{name}'s config has {key}={value!r}")

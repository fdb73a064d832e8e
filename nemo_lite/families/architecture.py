"""A Hugging Face config, reduced to the numbers that change the maths. The rest is refused by name."""

from dataclasses import dataclass
from typing import Any

from nemo_lite.hf.source import ModelSource
from nemo_lite.support.errors import NemoLiteError

EMBEDDING, LM_HEAD, SCORE = "model.embed_tokens.weight", "lm_head.weight", "score.weight"


@dataclass(frozen=True)
class Family:
    qkv_bias: bool = False
    qk_norm: bool = False
    has_window: bool = True  # transformers' Llama never reads sliding_window


FAMILIES = {
    "llama": Family(has_window=False),  # Llama 2 and 3.x, SmolLM2
    "mistral": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norm=True),
}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ONLY_VALUES = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden_size: int
    ffn_size: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab_size: int
    pad_token_id: int | None
    context_length: int
    norm_eps: float
    tied: bool
    init_std: float
    sliding_window: int | None
    rope_frequencies: tuple[float, ...]
    rope_scale: float

    @classmethod
    def read(cls, source: ModelSource) -> "Architecture":
        model_type = source.config.get("model_type")
        if model_type not in FAMILIES:
            raise NemoLiteError(
                f"model.path: {source.name} has model_type {model_type!r}, which is not supported. "
                f"These are: {', '.join(FAMILIES)}."
            )
        _refuse_unsupported(source)
        from transformers import AutoConfig

        try:
            config = AutoConfig.from_pretrained(source.folder, trust_remote_code=False)
        except Exception as error:  # its validators raise several unrelated types
            raise NemoLiteError(f"model.path: transformers rejects {source.name}'s config: {error}") from None
        family = FAMILIES[model_type]
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
        slides = family.has_window and "sliding_attention" in layer_types
        frequencies, scale = _rope(config, head_dim)
        pad = config.pad_token_id
        return cls(
            family=family,
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            vocab_size=config.vocab_size,
            pad_token_id=pad + config.vocab_size if pad is not None and pad < 0 else pad,
            context_length=config.max_position_embeddings,
            norm_eps=config.rms_norm_eps,
            tied=config.tie_word_embeddings,
            init_std=config.initializer_range,
            sliding_window=config.sliding_window if slides else None,
            rope_frequencies=frequencies,
            rope_scale=scale,
        )

    def projections(self) -> dict[str, tuple[int, int]]:
        """A block's linear layers, as (outputs, inputs)."""
        hidden, query, key = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "self_attn.q_proj": (query, hidden),
            "self_attn.k_proj": (key, hidden),
            "self_attn.v_proj": (key, hidden),
            "self_attn.o_proj": (hidden, query),
            "mlp.gate_proj": (self.ffn_size, hidden),
            "mlp.up_proj": (self.ffn_size, hidden),
            "mlp.down_proj": (hidden, self.ffn_size),
        }

    def shapes(self, head_size: int | None) -> dict[str, tuple[int, ...]]:
        """Every tensor of the transformers model, with a `score` head or else the language head."""
        block: dict[str, tuple[int, ...]] = {f"{name}.weight": s for name, s in self.projections().items()}
        block |= {f"{norm}_layernorm.weight": (self.hidden_size,) for norm in ("input", "post_attention")}
        if self.family.qkv_bias:
            block |= {f"self_attn.{x}_proj.bias": block[f"self_attn.{x}_proj.weight"][:1] for x in "qkv"}
        if self.family.qk_norm:
            block |= {f"self_attn.{x}_norm.weight": (self.head_dim,) for x in "qk"}
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.hidden_size)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
        shapes["model.norm.weight"] = (self.hidden_size,)
        if head_size is not None:
            shapes[SCORE] = (head_size, self.hidden_size)
        elif not self.tied:
            shapes[LM_HEAD] = shapes[EMBEDDING]
        return shapes

    def check_length(self, longest: int) -> None:
        # Attention within the window is full attention, which is all that runs here.
        if self.sliding_window is not None and longest > self.sliding_window:
            raise NemoLiteError(
                f"The model's sliding_window of {self.sliding_window} tokens is not supported for longer "
                f"rows, and one has {longest}. Set data.max_length={self.sliding_window}."
            )


def _refuse_unsupported(source: ModelSource) -> None:
    config = source.config
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    found = {key: config[key] for key, only in _ONLY_VALUES.items() if config.get(key, only) != only}
    if (share := rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))) not in (None, 1):
        found["partial_rotary_factor"] = share
    if config.get("is_causal") is False:
        found["is_causal"] = False
    if rope_type not in _ROPE_TYPES:
        raise NemoLiteError(
            f"model.path: {source.name} has the RoPE type {rope_type!r}, which is not supported. "
            f"These are: {', '.join(_ROPE_TYPES)}."
        )
    for key, value in found.items():
        raise NemoLiteError(
            f"model.path: {source.name}'s config has {key}={value!r}, which is not supported."
        )


def _rope(config: Any, head_dim: int) -> tuple[tuple[float, ...], float]:
    import torch
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return tuple(frequencies.tolist()), float(scale)

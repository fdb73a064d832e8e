"""The Hugging Face folder that a run starts from."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_lite.config.schema import ModelSettings
from nemo_lite.families.table import SCORE
from nemo_lite.families.trained import PER_LAYER_EMBEDDING
from nemo_lite.hf import quantized_files
from nemo_lite.hf.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, StoredAdapter
from nemo_lite.hf.adapter_notes import ADAPTER_NOTES
from nemo_lite.hf.config_file import eos_ids, full_text_config, with_text_values
from nemo_lite.hf.kimi_tokenizer import convert_kimi_tokenizer
from nemo_lite.hf.locate import WEIGHTS_INDEX, is_adapter, locate, locate_small_files, locate_weights
from nemo_lite.hf.new_tokens import add_special_tokens
from nemo_lite.hf.quantized_files import QuantizedTensor, Stored
from nemo_lite.hf.side_files import (
    GENERATION_CONFIG,
    TEKKEN,
    TOKENIZER_CONFIG,
    correct_tokenizer_class,
    dump_json,
    parse_json,
    read_json,
    read_side_files,
    with_own_tokenizer,
)
from nemo_lite.support.errors import NemoLiteError

TINY_MODEL = Path(__file__).parents[1] / "samples" / "tiny_model"
Headers = dict[str, tuple[Path, tuple[int, ...]]]  # Each tensor's file and shape, by its name.
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
# A folder without config.json is recognized by one of these files.
_NOT_A_MODEL = {
    ADAPTER_CONFIG: " It is an adapter, and so cannot be the base of another.",
    "nemo_lite.json": " It is a checkpoint: `nemo-lite export` makes a model of it.",
}


@dataclass(frozen=True)
class ModelSource:
    name: str  # The path or the hub id, as the user wrote it.
    folder: Path
    config: dict[str, Any]  # The content of config.json, without transformers' defaults and renamings.
    # The small files are read at once, because the folder may move before the export.
    side_files: dict[str, bytes] = field(repr=False)
    is_on_hub: bool
    is_random: bool
    trust_remote_code: bool
    is_edited: bool = False  # Whether `side_files` or `config` differ from the files in `folder`.
    adapter: StoredAdapter | None = None  # If it is set, `name`, `folder` and the weights are the base's.
    base: "ModelSource | None" = None  # The adapter's base, as its own files have it.
    is_untied: bool = False  # Whether the adapter gives a tied base a head of its own.
    new_token_ids: tuple[int, ...] = ()  # The ids that `model.new_tokens` added.
    # The quantization_config of the files. It is taken out of `config`, as the weights are dequantized.
    quantization: dict[str, Any] = field(default_factory=dict)
    # Whether the base's projections are read as NF4 rounds them, before an adapter is merged.
    rounds_to_nf4: bool = False

    @classmethod
    def open(cls, model: ModelSettings, base_of_adapter: str | None = None) -> "ModelSource":
        """Find the config and the tokenizer. A hub model's weights are fetched later, by `weight_files`.

        `base_of_adapter` takes the place of the base model that an adapter names.
        """
        name = model.path or str(TINY_MODEL)
        folder = locate_small_files("model.path", name, model.revision, model)
        if is_adapter(folder):
            source = cls._open_adapter(name, folder, model, base_of_adapter)
        else:
            source = cls._open_model(name, folder, model)
        return source.with_new_tokens(model.new_tokens)

    @classmethod
    def _open_adapter(
        cls, name: str, folder: Path, model: ModelSettings, base_name: str | None
    ) -> "ModelSource":
        if model.random_init:
            raise NemoLiteError(
                f"model.random_init has no meaning for the adapter {name}. Name its base model."
            )
        if not Path(name).expanduser().is_dir():
            locate("model.path", name, folder.name, [ADAPTER_WEIGHTS, ADAPTER_NOTES])
        adapter = StoredAdapter.open(name, folder)
        revision = None if base_name else adapter.config.revision
        if not (base_name := base_name or adapter.config.base_model_name_or_path):
            raise NemoLiteError(
                f"The adapter {name} names no base model. Use the merged model, its run's hf/."
            )
        if Path(base_name).is_absolute() and not Path(base_name).exists():
            raise NemoLiteError(
                f"The base model of the adapter {name}, {base_name}, is not there. "
                f"Set base_model_name_or_path in its {ADAPTER_CONFIG} to where it is now."
            )
        revision = None if Path(base_name).expanduser().is_dir() else revision
        base_folder = locate_small_files(f"The base of the adapter {name}", base_name, revision, model)
        base = cls._open_model(base_name, base_folder, model)
        own = read_side_files(folder, model)
        adapter.check_files(base.side_files)
        _mend_tokenizer(own, folder)
        source = replace(
            base,
            config=adapter.applied_to(base.config),
            side_files=with_own_tokenizer(base.side_files, own),
            adapter=adapter,
            base=base,
            is_edited=True,
        )
        if size := adapter.vocab_size(base.vocab_size):
            source = source._resized(size, adapter.rows_in(PER_LAYER_EMBEDDING))
        if adapter.separates_head and base._is_tied:
            untied = {"tie_word_embeddings": False}
            source = replace(source, config=with_text_values(source.config, untied) | untied, is_untied=True)
        return source

    @classmethod
    def _open_model(cls, name: str, folder: Path, model: ModelSettings) -> "ModelSource":
        if not (folder / "config.json").is_file():
            advice = next((text for file, text in _NOT_A_MODEL.items() if (folder / file).exists()), "")
            raise NemoLiteError(f"model.path: {name} has no config.json.{advice}")
        side_files, config = read_side_files(folder, model), read_json(folder / "config.json")
        nested = (config.get("text_config") or {}).pop("quantization_config", None)
        quantization = config.pop("quantization_config", None) or nested or {}
        if quantization and not model.random_init:
            quantized_files.check_quantization(quantization, name)
        return cls(
            name=name,
            folder=folder,
            config=config,
            quantization=quantization,
            side_files=side_files,
            is_on_hub=not Path(name).expanduser().is_dir(),
            is_random=model.random_init or model.path is None,
            trust_remote_code=model.trust_remote_code,
            is_edited=_mend_tokenizer(side_files, folder),
        )

    def with_new_tokens(self, tokens: list[str]) -> "ModelSource":
        """Add the tokens that the tokenizer lacks. They take the embedding's spare rows before it grows."""
        if not tokens:
            return self
        if "tokenizer.json" not in self.side_files:
            raise NemoLiteError(f"model.new_tokens needs a tokenizer.json, and {self.name} has none.")
        tokenizer, settings = self.side_json("tokenizer.json"), self.side_json(TOKENIZER_CONFIG)
        if not (ids := add_special_tokens(tokenizer, settings, tokens, self.vocab_size)):
            return self
        edited = {"tokenizer.json": dump_json(tokenizer), TOKENIZER_CONFIG: dump_json(settings)}
        # Mistral's own tokenizer would be preferred to these files, and knows no added tokens.
        files = {name: content for name, content in self.side_files.items() if name != TEKKEN} | edited
        source = self._resized(max(self.vocab_size, max(ids) + 1))
        return replace(source, side_files=files, is_edited=True, new_token_ids=ids)

    def _resized(self, size: int, per_layer_size: int | None = None) -> "ModelSource":
        """Set the vocabulary's size. Gemma's per-layer embedding grows too, if it covered every token."""
        sizes, config = {"vocab_size": size}, self._full_text_config
        if getattr(config, "hidden_size_per_layer_input", None):
            old = config.vocab_size_per_layer_input
            if per_layer_size or self.vocab_size <= old < size:
                sizes["vocab_size_per_layer_input"] = per_layer_size or size
        return replace(self, config=with_text_values(self.config, sizes))

    @property
    def _is_tied(self) -> bool:
        default = getattr(self._full_text_config, "tie_word_embeddings", False)
        return bool(self.config.get("tie_word_embeddings", default))

    @cached_property
    def weight_files(self) -> list[Path]:
        return [] if self.is_random else locate_weights(self.name, self.folder, self.is_on_hub)

    @cached_property
    def tensors(self) -> Headers:
        """This reads only the files' headers. A quantized tensor is listed with its dequantized shape."""
        parts = {part.name for each in self.quantized.values() for part in (each.values, each.scales)}
        plain = {name: (each.path, each.shape) for name, each in self._stored.items() if name not in parts}
        return plain | {name: (each.values.path, each.shape) for name, each in self.quantized.items()}

    @cached_property
    def quantized(self) -> dict[str, QuantizedTensor]:
        return quantized_files.find_quantized(self._stored, self.quantization)

    @cached_property
    def _stored(self) -> dict[str, Stored]:
        return {each.name: each for path in self.weight_files for each in quantized_files.read_header(path)}

    @property
    def tensor_names(self) -> Collection[str]:
        """A hub model's index lists the names, so its weights need not be fetched for them."""
        index = self.folder / WEIGHTS_INDEX
        is_indexed = self.is_on_hub and not self.is_random and index.exists()
        return read_json(index)["weight_map"] if is_indexed else self.tensors

    @property
    def needs_conversion(self) -> bool:
        """Whether transformers would load another model from `folder` than the one that this stands for."""
        has_adapter = self.adapter is not None or (self.folder / ADAPTER_CONFIG).is_file()
        return has_adapter or self.rounds_to_nf4 or bool(self.quantized)

    @property
    def named_folder(self) -> Path:
        """The folder that `model.path` names, which is the adapter's if there is one."""
        return self.adapter.folder if self.adapter else self.folder

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's part of config.json. A model with a vision encoder nests it."""
        return self.config.get("text_config") or self.config

    @property
    def vocab_size(self) -> int:
        if size := self.text_config.get("vocab_size") or getattr(self._full_text_config, "vocab_size", None):
            return size
        raise NemoLiteError(f"model.path: the config.json of {self.name} has no vocab_size.")

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model was made for. A recurrent model, for one, may have no limit."""
        found = (getattr(self._full_text_config, key, None) for key in _CONTEXT_KEYS)
        return self._stated_context or next((length for length in found if length and length > 0), None)

    @property
    def context_is_binding(self) -> bool:
        """Whether longer rows are refused. With RoPE they are not, unless config.json states a context."""
        rope = self.text_config.get("rope_scaling") or self.text_config.get("rope_parameters") or {}
        if "dynamic" in (rope.get("rope_type"), rope.get("type")):  # It is made for rows beyond the context.
            return False
        return bool(self._stated_context) or not getattr(self._full_text_config, "rope_parameters", None)

    @property
    def _stated_context(self) -> int | None:
        return next((self.text_config[key] for key in _CONTEXT_KEYS if self.text_config.get(key)), None)

    @cached_property
    def _full_text_config(self) -> Any:
        return full_text_config(self.config)

    @property
    def stop_token_ids(self) -> set[int]:
        configs = self.config, self.text_config, self.side_json(GENERATION_CONFIG)
        return {id_ for config in configs for id_ in eos_ids(config)}

    def side_json(self, name: str) -> dict[str, Any]:
        return parse_json(self.side_files.get(name, b"{}"), self.folder / name)

    @property
    def head_size(self) -> int | None:
        """The outputs of the `score` head, if the model has one."""
        if not any("SequenceClassification" in name for name in self.config.get("architectures") or []):
            return None
        if self.adapter and SCORE in self.adapter.shapes:
            return self.adapter.shapes[SCORE][0]
        return self.tensors[SCORE][1][0] if SCORE in self.tensors else None


def _mend_tokenizer(files: dict[str, bytes], folder: Path) -> bool:
    return correct_tokenizer_class(files, folder) or convert_kimi_tokenizer(files, folder)

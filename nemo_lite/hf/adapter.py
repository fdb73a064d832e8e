"""A LoRA folder, ours or PEFT's, as far as its JSON and its file's header describe it."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open

from nemo_lite.families.table import SCORE
from nemo_lite.hf.adapter_notes import ADAPTER_NOTES, AdapterNotes
from nemo_lite.hf.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG
from nemo_lite.hf.stored_tensors import mapped_tensor
from nemo_lite.support.errors import NemoLiteError

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."
# Under this key, the header of our ADAPTER_WEIGHTS lists the other files that the adapter needs.
NEEDED_FILES = "nemo_lite_files"
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # Despite the name, these values replace their rows.
# The various families give their embedding and their head these names.
_EMBEDDING, _HEAD = "embed_tokens|embed_in|wte|word_embeddings|tok_embeddings", "lm_head|embed_out"
# PEFT's wrappers keep a module's own tensors under one of these. The first that is stored counts.
_WRAPPERS = ("", "modules_to_save.", "base_layer.", "token_adapter.base_layer.")
# Each of these options of PEFT's makes the model something other than base + scale · B · A.
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "lora_bias": "a bias in LoRA's B",
    "layer_replication": "replicated layers",
}
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
CHANGED_BY_A_RUN = ("architectures", "id2label", "label2id", "problem_type", "pad_token_id", "eos_token_id")


class LoraConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None
    ensure_weight_tying: bool = False
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    def scale(self, rank: int, name: str = "") -> float:
        """PEFT's factor on B · A for the module or parameter `name`."""
        patterns = (self.alpha_pattern or {}).items()
        matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return next(matches, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def unwrapped(name: str) -> str:
    """A tensor's name without the parts that depend on the class and the version that loaded the model."""
    return re.sub(r"^((model|language_model)\.)+", "", name).replace(".vision_model.", ".")


@dataclass(frozen=True)
class StoredAdapter:
    name: str  # The path or the hub id, as the user wrote it.
    folder: Path
    config: LoraConfig
    shapes: dict[str, tuple[int, ...]]  # The keys are without KEY_PREFIX.
    notes: AdapterNotes
    needed_files: tuple[str, ...]
    stored_keys: dict[str, str]  # The file's key for each of those in `shapes`.

    @classmethod
    def open(cls, name: str, folder: Path) -> "StoredAdapter":
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise NemoLiteError(
                f"The adapter {name} has no {ADAPTER_WEIGHTS}. Only safetensors weights are read."
            )
        try:
            config = LoraConfig.model_validate_json((folder / ADAPTER_CONFIG).read_bytes())
            with safe_open(folder / ADAPTER_WEIGHTS, "numpy") as file:
                stored = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
                needed_files = tuple((file.metadata() or {}).get(NEEDED_FILES, "").splitlines())
            notes = AdapterNotes.read(folder)
        except ValidationError as error:
            file_name = ADAPTER_CONFIG if error.title == LoraConfig.__name__ else ADAPTER_NOTES
            problem = error.errors()[0]
            reason = ": ".join([*map(str, problem["loc"]), problem["msg"]])
            raise NemoLiteError(f"{folder / file_name} is not valid ({reason}).") from None
        except (SafetensorError, ValueError) as error:
            raise NemoLiteError(f"A file of the adapter {name} is damaged or cut short ({error}).") from None
        keys = {key.removeprefix(KEY_PREFIX): key for key in stored}
        shapes = {short: stored[key] for short, key in keys.items()}
        adapter = cls(name, folder, config, shapes, notes, needed_files, keys)
        adapter._refuse_variants()
        return adapter

    @property
    def is_on_hub(self) -> bool:
        return self.folder != Path(self.name).expanduser().resolve()

    def refusal(self, trait: str) -> NemoLiteError:
        return NemoLiteError(
            f"The adapter {self.name} {trait}, which we cannot reproduce. Merge it with PEFT's "
            "merge_and_unload(), and use that model."
        )

    def key(self, name: str) -> str | None:
        """The key under which the adapter holds the tensor `name`, if it does."""
        return self._keys.get(unwrapped(name))

    def whole_key(self, name: str) -> str | None:
        """The key of the model's tensor `name`, if the adapter holds it whole."""
        module, _, leaf = name.rpartition(".")
        return next(filter(None, (self.key(f"{module}.{wrapper}{leaf}") for wrapper in _WRAPPERS)), None)

    def read(self, key: str) -> "Tensor":
        return mapped_tensor(self.folder / ADAPTER_WEIGHTS, self.stored_keys[key])

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {unwrapped(key): key for key in self.shapes}

    def trains_whole(self, key: str) -> bool:
        """Whether PEFT trains the stored tensor. It also stores an embedding that was only resized."""
        module = key.rpartition(".")[0].removesuffix(".modules_to_save")
        return module.endswith(tuple(self.config.modules_to_save or ()))

    def token_ids(self, key: str) -> list[int]:
        """The rows that a tensor of `trainable_token_indices` replaces."""
        ids, module = self.config.trainable_token_indices or [], key.removesuffix(f".{TOKEN_ROWS}")
        if isinstance(ids, dict):  # A tied head may have no entry, and then follows the embedding.
            ids = next((its for name, its in ids.items() if module.endswith(name)), next(iter(ids.values())))
        if len(ids) != self.shapes[key][0]:
            raise self.refusal(f"holds {key}, which its trainable_token_indices do not describe")
        return ids

    def _key_in(self, modules: str, leaf: str = "weight") -> str | None:
        """The key of the tensor `leaf`, in a module whose name matches `modules`."""
        matches = (re.match(rf"(.*\.)?({modules})\.", key) for key in self.shapes if ".layers." not in key)
        keys = (self.key(f"{each[0]}{wrapper}{leaf}") for each in matches if each for wrapper in _WRAPPERS)
        return next(filter(None, keys), None)

    def rows_in(self, modules: str) -> int | None:
        return self.shapes[key][0] if (key := self._key_in(modules)) else None

    def vocab_size(self, of_base: int) -> int | None:
        """The size that the base was resized to before the adapter was trained. None means its own size."""
        noted = (self.notes.config.get("text_config") or self.notes.config).get("vocab_size")
        ids = self.token_ids(key) if (key := self._key_in(_EMBEDDING, TOKEN_ROWS)) else []
        needed = max((id_ + 1 for id_ in ids if id_ >= of_base), default=None)
        return self.rows_in(_EMBEDDING) or self.rows_in(_HEAD) or noted or needed

    @property
    def separates_head(self) -> bool:
        """Whether the head and the embedding of a tied base end up with different values."""
        if SCORE in self.shapes:
            return False
        asks_for_tie = self.config.ensure_weight_tying
        if self._key_in(_HEAD, "lora_A.weight") or self._key_in(_EMBEDDING, "lora_embedding_A"):
            return not asks_for_tie
        for leaf in "weight", TOKEN_ROWS:
            embedding, head = self._key_in(_EMBEDDING, leaf), self._key_in(_HEAD, leaf)
            if embedding and head:
                other_rows = leaf == TOKEN_ROWS and self.token_ids(embedding) != self.token_ids(head)
                if other_rows or not self.read(embedding).equal(self.read(head)):
                    return True
            elif head or (embedding and self.trains_whole(embedding) and not asks_for_tie):
                return True
        return False

    def applied_to(self, base_config: dict[str, Any]) -> dict[str, Any]:
        """The base's config.json, with the head and the special tokens that came with the adapter."""
        changes = {key: value for key, value in self.notes.config.items() if key in CHANGED_BY_A_RUN}
        config = base_config | changes
        if SCORE in self.shapes and config.get("architectures"):
            family = re.sub(r"(For[A-Z]\w+|LMHeadModel)$", "", config["architectures"][0])
            config["architectures"] = [f"{family}ForSequenceClassification"]
        return config

    def check_files(self, base_files: Collection[str]) -> None:
        """If one of its files were missing, our adapter would silently get the base's tokens or weights."""
        needed, card = self.needed_files, self.folder / "README.md"
        if not needed and card.is_file() and b"nemo_lite wrote this card" in card.read_bytes():
            # Version 0.1 listed no files, but always wrote these.
            usual = ["tokenizer.json", TOKENIZER_CONFIG]
            usual += [] if SCORE in self.shapes else [GENERATION_CONFIG]
            needed = (ADAPTER_NOTES, *(name for name in usual if name in base_files))
        if missing := [name for name in needed if not (self.folder / name).is_file()]:
            raise NemoLiteError(
                f"The adapter {self.name} lacks its {', '.join(missing)}, and would not be the model that "
                "was trained. Copy its whole folder, or export its run again."
            )

    def _refuse_variants(self) -> None:
        options = self.config.model_extra or {}
        if (kind := options.get("peft_type", "LORA")) != "LORA":
            raise self.refusal(f"is of peft_type {kind}")
        for option, variant in _VARIANTS.items():
            if options.get(option):
                raise self.refusal(f"uses {variant} ({option})")
        if str(start := options.get("init_lora_weights")).lower().startswith(_INITS_THAT_CHANGE_THE_BASE):
            raise self.refusal(f"was trained on a base that init_lora_weights={start} had changed")


def adapter_in(export: Path) -> StoredAdapter | None:
    """The adapter that the export of a LoRA run holds beside its merged model."""
    folder = export / "adapter"
    return StoredAdapter.open(str(folder), folder) if (folder / ADAPTER_CONFIG).is_file() else None

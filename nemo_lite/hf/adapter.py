"""A LoRA folder, ours or PEFT's, as far as its JSON and its file's header describe it."""

import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open

from nemo_lite.families.table import SCORE
from nemo_lite.support.errors import NemoLiteError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_NOTES = "nemo_lite_adapter.json"
KEY_PREFIX = "base_model.model."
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
    "trainable_token_indices": "trainable token indices",
}
_STARTS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_CHANGED_BY_A_RUN = ("architectures", "id2label", "label2id", "problem_type", "pad_token_id", "eos_token_id")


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

    def scale(self, rank: int, name: str = "") -> float:
        """PEFT's factor on B · A for the module or parameter `name`."""
        patterns = (self.alpha_pattern or {}).items()
        matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
        return next(matches, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


class AdapterNotes(BaseModel):
    """What we know of our own adapters, and PEFT's config has no place for."""

    config: dict[str, Any] = {}  # The merged model's config.json.
    quantize: Literal["nf4"] | None = None  # The format that the base's projections were rounded to.
    # If there are any, the adapter's embeddings differ from the base's only in these rows.
    trained_token_ids: tuple[int, ...] = ()
    continues_adapter: bool = False  # Whether its run started from an earlier adapter.
    # Whether the factors of stacked experts join those of single projections, each with a share of the ranks.
    has_joined_ranks: bool = False


def unwrapped(name: str) -> str:
    """The name within the text model. What comes before it depends on the class that loaded the model."""
    return re.sub(r"^((model|language_model)\.)+", "", name)


@dataclass(frozen=True)
class StoredAdapter:
    name: str  # It is spelled as the user wrote it.
    folder: Path
    config: LoraConfig
    shapes: dict[str, tuple[int, ...]]  # The keys are without KEY_PREFIX.
    notes: AdapterNotes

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
            notes = _read_notes(folder)
        except ValidationError as error:
            file_name = ADAPTER_CONFIG if error.title == LoraConfig.__name__ else ADAPTER_NOTES
            problem = error.errors()[0]
            reason = ": ".join([*map(str, problem["loc"]), problem["msg"]])
            raise NemoLiteError(f"{folder / file_name} is not valid ({reason}).") from None
        except (SafetensorError, ValueError) as error:
            raise NemoLiteError(f"A file of the adapter {name} is damaged or cut short ({error}).") from None
        shapes = {key.removeprefix(KEY_PREFIX): shape for key, shape in stored.items()}
        adapter = cls(name, folder, config, shapes, notes)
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
        return self.key(name) or self.key(f"{module}.base_layer.{leaf}")

    @cached_property
    def _keys(self) -> dict[str, str]:
        return {unwrapped(key): key for key in self.shapes}

    @property
    def vocab_size(self) -> int | None:
        """It may have grown by new tokens. With None it is the base's."""
        for name, key in self._keys.items():
            if name.replace(".base_layer", "").endswith(("embed_tokens.weight", "lm_head.weight")):
                return self.shapes[key][0]
        return (self.notes.config.get("text_config") or self.notes.config).get("vocab_size")

    def applied_to(self, base_config: dict[str, Any]) -> dict[str, Any]:
        """The base's config.json, with the head and the special tokens that came with the adapter."""
        changes = {key: value for key, value in self.notes.config.items() if key in _CHANGED_BY_A_RUN}
        config = base_config | changes
        if SCORE in self.shapes and config.get("architectures"):
            family = re.sub(r"(For[A-Z]\w+|LMHeadModel)$", "", config["architectures"][0])
            config["architectures"] = [f"{family}ForSequenceClassification"]
        return config

    def _refuse_variants(self) -> None:
        options = self.config.model_extra or {}
        if (kind := options.get("peft_type", "LORA")) != "LORA":
            raise self.refusal(f"is of peft_type {kind}")
        for option, variant in _VARIANTS.items():
            if options.get(option):
                raise self.refusal(f"uses {variant} ({option})")
        if str(start := options.get("init_lora_weights")).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE):
            raise self.refusal(f"was trained on a base that init_lora_weights={start} had changed")


def adapter_in(export: Path) -> StoredAdapter | None:
    """The adapter that the export of a LoRA run holds beside its merged model."""
    folder = export / "adapter"
    return StoredAdapter.open(str(folder), folder) if (folder / ADAPTER_CONFIG).is_file() else None


def _read_notes(folder: Path) -> AdapterNotes:
    if (folder / ADAPTER_NOTES).is_file():
        return AdapterNotes.model_validate_json((folder / ADAPTER_NOTES).read_bytes())
    # The first release wrote no notes. Its adapter lies within the export, whose config has the labels.
    export_config = folder.parent / "config.json"
    is_in_export = folder.name == "adapter" and folder.parent.name == "hf" and export_config.is_file()
    return AdapterNotes(config=json.loads(export_config.read_bytes()) if is_in_export else {})

"""All that an export needs besides the trained tensors. A checkpoint stores it, so its field names stay."""

from typing import Literal

from pydantic import Field

from nemo_lite.config.schema import ModelSettings, PeftSettings
from nemo_lite.hf.adapter_notes import TrainingNotes


class ExportPlan(TrainingNotes):
    files: dict[str, bytes] = Field(default_factory=dict, exclude=True)  # The config and the tokenizer.
    dtype: Literal["float32", "bfloat16"]
    base: ModelSettings
    base_fingerprint: str
    seed: int
    head_size: int | None
    peft: PeftSettings
    copies_from_base: bool = False  # Whether the model has tensors that the run does not train.
    # The adapter that the run started from, and its fingerprint, if the export needs its frozen values.
    earlier_adapter: tuple[ModelSettings, str] | None = None
    # In a run that version 0.1 began, an earlier adapter's settings also replace a given default value.
    defaults_follow_adapter: bool = True

    @property
    def needs_base(self) -> bool:
        return self.copies_from_base or self.peft.is_lora

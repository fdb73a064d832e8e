"""A file beside our adapters, with the facts that PEFT's config has no place for."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from nemo_lite.families.architecture import Architecture
from nemo_lite.families.trained import TokenRows, split_key

ADAPTER_NOTES = "nemo_lite_adapter.json"


class TrainingNotes(BaseModel):
    """The notes that a checkpoint stores too."""

    # The single rows that were trained in frozen tensors, as in "lm_head.weight[7:9]".
    trained_rows: tuple[str, ...] = ()
    trained_token_ids: tuple[int, ...] = ()  # Version 0.1 named rows of the embedding and the head this way.
    continues_adapter: bool = False  # Whether the run started from an earlier adapter.

    def token_rows(self, model: Architecture) -> TokenRows:
        found = {name: set(self.trained_token_ids) for name in (model.embedding, model.lm_head)}
        for name, rows in map(split_key, self.trained_rows):
            found.setdefault(name, set()).update(range(rows.start, rows.stop))
        return found


class AdapterNotes(TrainingNotes):
    config: dict[str, Any] = {}  # The merged model's config.json. It is empty for another tool's adapter.
    base_fingerprint: str | None = None
    quantize: Literal["nf4"] | None = None  # The format that the base's projections were rounded to.
    # Whether an expert's fused gate and up projection holds two separate adapters, each on half of the ranks.
    has_joined_ranks: bool = False
    # Whether it holds an earlier adapter's values that its own run did not train.
    inherits_values: bool = False

    @classmethod
    def read(cls, folder: Path) -> "AdapterNotes":
        """Version 0.1 wrote fewer notes. The rest is taken from the run, if the adapter is still in it."""
        export = folder.parent
        is_in_run = folder.name == "adapter" and export.name == "hf" and (export / "config.json").is_file()
        if (folder / ADAPTER_NOTES).is_file():
            notes = cls.model_validate_json((folder / ADAPTER_NOTES).read_bytes())
        else:
            notes = cls(config=json.loads((export / "config.json").read_bytes()) if is_in_run else {})
        if is_in_run and notes.base_fingerprint is None:
            notes.base_fingerprint = notes._base_of_run(export.parent)
        return notes

    def _base_of_run(self, run: Path) -> str | None:
        for manifest in run.glob("checkpoints/*/nemo_lite.json"):
            with suppress(OSError, ValueError, LookupError):
                return json.loads(manifest.read_bytes())["export"]["base_fingerprint"]
        with suppress(OSError, ValueError, LookupError):
            invariants = json.loads((run / "run.json").read_bytes())["maths"]
            # With an earlier adapter or new tokens, the run's fingerprint is not that of the base alone.
            if not self.continues_adapter and not invariants.get("model.new_tokens"):
                return invariants["model.path"]
        return None

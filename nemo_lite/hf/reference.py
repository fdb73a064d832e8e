"""The file in which an export of DPO or KTO names its run's reference model, for `evaluate`."""

from pathlib import Path

from pydantic import BaseModel

from nemo_lite.config.schema import ModelSettings, Settings
from nemo_lite.hf.source import ModelSource

REFERENCE_FILE = "nemo_lite_reference.json"


class RunReference(BaseModel):
    model: ModelSettings  # It has the run's new tokens and quantization, which the reference had too.
    seed: int  # Random weights are drawn from it.
    fingerprint: str

    @classmethod
    def of(cls, model: ModelSettings, seed: int, fingerprint: str, working: Path) -> "RunReference":
        """`model` is the run's, whose relative paths start at the folder `working`."""
        if model.reference is not None:
            own = {"path": model.reference, "reference": None, "revision": None, "random_init": False}
            model = model.model_copy(update=own)
        if model.path and (folder := working / Path(model.path).expanduser()).is_dir():
            model = model.model_copy(update={"path": str(folder.resolve())})
        return cls(model=model, seed=seed, fingerprint=fingerprint)


def reference_file(settings: Settings, policy: ModelSource, fingerprint: str) -> dict[str, bytes]:
    """The file by its name in the export. `fingerprint` is the reference model's."""
    named = policy.adapter or policy
    # A hub's snapshot is named after its commit, which still finds the model when the branch has moved on.
    model = settings.model.model_copy(update={"revision": named.folder.name} if named.is_on_hub else {})
    reference = RunReference.of(model, settings.seed, fingerprint, Path.cwd())
    return {REFERENCE_FILE: reference.model_dump_json(indent=2).encode()}

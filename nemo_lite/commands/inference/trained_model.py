"""The reference model of the run that trained a model."""

from dataclasses import replace

from pydantic import ValidationError

from nemo_lite.checkpoint.run_folder import RunFolder
from nemo_lite.commands.results.summary import working_folder
from nemo_lite.config.schema import ModelSettings, Settings
from nemo_lite.engine.trained_model import run_of
from nemo_lite.hf.any_model.choice import describe_model
from nemo_lite.hf.fingerprint import fingerprint
from nemo_lite.hf.reference import REFERENCE_FILE, RunReference
from nemo_lite.hf.source import ModelSource
from nemo_lite.support import console
from nemo_lite.support.errors import NemoLiteError

_ASK_FOR_REFERENCE = "Set model.reference to the model that the training started from."


def open_reference_of(policy: ModelSource, settings: Settings) -> ModelSource:
    """`model.reference`, or else the reference of the run that wrote the policy, as that run loaded it."""
    known, given = _reference_of_run(policy), settings.model.reference
    if known is None and given is None:
        raise NemoLiteError(
            f"task={settings.task.name} measures a model against its reference, and {settings.model.path} "
            f"does not name one. {_ASK_FOR_REFERENCE}"
        )
    model = known.model if known else settings.model
    own = {"path": given, "revision": None, "random_init": False} if given else {}
    model = model.model_copy(update=own | {"trust_remote_code": settings.model.trust_remote_code})
    try:
        source = ModelSource.open(model)
        found = fingerprint(source, describe_model(source), settings.seed, settings.cache_path)
    except NemoLiteError as error:
        problem = str(error).removeprefix("model.path: ")
        if given:
            raise NemoLiteError(f"model.reference: {problem}") from None
        raise NemoLiteError(
            f"The run's reference model cannot be read: {problem} {_ASK_FOR_REFERENCE}"
        ) from None
    is_of_run = known is not None and found == known.fingerprint
    if known and not given:
        if source.is_random and known.seed != settings.seed:
            raise NemoLiteError(f"The run's reference model has random weights. Set seed={known.seed}.")
        if not is_of_run:
            raise NemoLiteError(
                f"The run's reference model, {model.path}, has changed since the run. {_ASK_FOR_REFERENCE}"
            )
        console.info(f"The reference model is that of the training run, {model.path or 'the tiny model'}.")
    return replace(source, rounds_to_nf4=policy.rounds_to_nf4 or (is_of_run and bool(model.quantize)))


def _reference_of_run(source: ModelSource) -> RunReference | None:
    """None if no run of DPO or KTO is known to have written the source, or if its record is damaged."""
    try:
        if (file := source.named_folder / REFERENCE_FILE).is_file():
            return RunReference.model_validate_json(file.read_bytes())
        if not (run := run_of(source)) or not (record := RunFolder(run[0]).record()):
            return None
        (folder, config), invariants = run, record.resume_invariants
        if invariants["task.name"] not in ("dpo", "kto"):
            return None
        identity = invariants.get("model.reference") or invariants["model.path"]
        model, working = ModelSettings(**config["model"]), working_folder(folder, config["output_dir"])
        return RunReference.of(model, config["seed"], identity, working)
    except (ValidationError, LookupError, NemoLiteError):
        return None

"""Find a model's files, in a local folder or on the hub."""

from pathlib import Path

from huggingface_hub import snapshot_download

from nemo_lite.config.schema import ModelSettings
from nemo_lite.hf.adapter import ADAPTER_CONFIG
from nemo_lite.hf.side_files import read_json, side_patterns
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.hub import plain_hub_errors
from nemo_lite.support.quiet import NoHubBar

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"


def locate(key: str, name: str, revision: str | None, files: list[str]) -> Path:
    """The local folder `name`, or the hub's snapshot of it with `files` in it."""
    local = Path(name).expanduser()
    if local.is_dir():
        if revision is not None:
            raise NemoLiteError(f"model.revision has no effect on the local folder {name}.")
        return _model_in(key, local.resolve())
    if local.exists():
        raise NemoLiteError(f"{key}: {name} is a file. Name the folder that holds it.")
    bar = None if any(file.endswith(".safetensors") for file in files) else NoHubBar
    with plain_hub_errors(key, name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bar))


def _model_in(key: str, folder: Path) -> Path:
    """A run's folder stands for its export."""
    if (folder / "config.json").is_file() or (folder / ADAPTER_CONFIG).is_file():
        return folder
    if (folder / "hf").is_dir():
        return folder / "hf"
    if (folder / "run.json").is_file():
        raise NemoLiteError(
            f"{key}: the run in {folder} has no model yet. `nemo-lite export` writes a checkpoint's."
        )
    return folder


def locate_small_files(key: str, name: str, revision: str | None, model: ModelSettings) -> Path:
    return locate(key, name, revision, ["config.json", ADAPTER_CONFIG, WEIGHTS_INDEX, *side_patterns(model)])


def locate_weights(name: str, folder: Path, is_on_hub: bool) -> list[Path]:
    index = folder / WEIGHTS_INDEX
    # As in transformers, a single file wins over an index.
    is_sharded = index.exists() and not (folder / WEIGHTS).exists()
    files = sorted(set(read_json(index)["weight_map"].values())) if is_sharded else [WEIGHTS]
    if is_on_hub and not all((folder / file).exists() for file in files):
        # A snapshot's folder is named after its commit. The hub's locks let one rank of a node download.
        locate("model.path", name, folder.name, files)
    if missing := [file for file in files if not (folder / file).is_file()]:
        raise NemoLiteError(
            f"model.path: {name} has no {missing[0]}. Only safetensors weights are read; "
            "model.random_init=true starts from random ones."
        )
    return [folder / file for file in files]


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / WEIGHTS_INDEX).exists()


def is_adapter(folder: Path) -> bool:
    """A folder that also has weights of its own is taken for the merged model."""
    return (folder / ADAPTER_CONFIG).is_file() and not has_weights(folder)

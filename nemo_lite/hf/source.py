"""The Hugging Face folder that a run starts from."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from nemo_lite.config.schema import ModelSettings
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.hub import plain_hub_errors
from nemo_lite.support.quiet import NoHubBar

TINY_MODEL = Path(__file__).parents[1] / "samples" / "tiny_model"
WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
SIDE_FILES = [
    GENERATION_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]
# A folder without config.json is recognized by one of these files.
_NOT_A_MODEL = {
    "adapter_config.json": " It is an adapter: use the merged model.",
    "hf/config.json": " It is a run's folder: the model is its hf/.",
    "nemo_lite.json": " It is a checkpoint: `nemo-lite export` makes a model of it.",
}


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user wrote it
    folder: Path
    config: dict[str, Any]  # config.json, as it is spelled there
    side_files: dict[str, bytes] = field(repr=False)  # read now, as the folder may move before the export
    is_on_hub: bool
    is_random: bool
    trust_remote_code: bool

    @classmethod
    def open(cls, model: ModelSettings) -> "ModelSource":
        """Find the config and the tokenizer. A hub model's weights wait for `weight_files`."""
        name = model.path or str(TINY_MODEL)
        patterns = SIDE_FILES + ["*.py"] * model.trust_remote_code
        folder = locate("model.path", name, model.revision, ["config.json", WEIGHTS_INDEX, *patterns])
        if not (folder / "config.json").is_file():
            advice = next((text for file, text in _NOT_A_MODEL.items() if (folder / file).exists()), "")
            raise NemoLiteError(f"model.path: {name} has no config.json.{advice}")
        paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
        return cls(
            name=name,
            folder=folder,
            config=read_json(folder / "config.json"),
            side_files={path.relative_to(folder).as_posix(): path.read_bytes() for path in paths},
            is_on_hub=not Path(name).expanduser().is_dir(),
            is_random=model.random_init or model.path is None,
            trust_remote_code=model.trust_remote_code,
        )

    @cached_property
    def weight_files(self) -> list[Path]:
        if self.is_random:
            return []
        index = self.folder / WEIGHTS_INDEX
        is_sharded = index.exists() and not (self.folder / WEIGHTS).exists()  # transformers' order
        names = sorted(set(read_json(index)["weight_map"].values())) if is_sharded else [WEIGHTS]
        if self.is_on_hub and not all((self.folder / name).exists() for name in names):
            # A snapshot's folder is named after its commit. The hub's locks let one rank of a node download.
            locate("model.path", self.name, self.folder.name, names)
        for name in names:
            if not (self.folder / name).is_file():
                raise NemoLiteError(
                    f"model.path: {self.name} has no {name}. Only safetensors weights are read; "
                    "model.random_init=true starts from random ones."
                )
        return [self.folder / name for name in names]

    @cached_property
    def tensors(self) -> dict[str, tuple[Path, tuple[int, ...]]]:
        """The file and the shape of each stored tensor, from the headers alone."""
        found: dict[str, tuple[Path, tuple[int, ...]]] = {}
        for path in self.weight_files:
            try:
                with safe_open(path, "numpy") as file:
                    names = file.keys()
                    found |= {name: (path, tuple(file.get_slice(name).get_shape())) for name in names}
            except SafetensorError as error:
                raise NemoLiteError(f"{path} is damaged or cut short ({error}).") from None
        return found

    @property
    def stop_token_ids(self) -> set[int]:
        return {*eos_ids(self.config), *eos_ids(self.side_json(GENERATION_CONFIG))}

    def side_json(self, name: str) -> dict[str, Any]:
        return _parse_json(self.side_files.get(name, b"{}"), self.folder / name)

    @property
    def head_size(self) -> int | None:
        """The outputs of the `score` head, if the model has one."""
        if not any("SequenceClassification" in name for name in self.config.get("architectures") or []):
            return None
        return self.tensors["score.weight"][1][0] if "score.weight" in self.tensors else None


def locate(key: str, name: str, revision: str | None, files: list[str]) -> Path:
    """The local folder `name`, or the hub's snapshot of it with `files` in it."""
    local = Path(name).expanduser()
    if local.is_dir():
        if revision is not None:
            raise NemoLiteError(f"model.revision has no effect on the local folder {name}.")
        return local.resolve()
    if local.exists():
        raise NemoLiteError(f"{key}: {name} is a file. Name the folder that holds it.")
    bar = None if any(file.endswith(".safetensors") for file in files) else NoHubBar
    with plain_hub_errors(key, name):
        return Path(snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=bar))


def eos_ids(config: dict[str, Any]) -> list[int]:
    value = config.get("eos_token_id")
    return [] if value is None else value if isinstance(value, list) else [value]


def read_json(path: Path) -> dict[str, Any]:
    return _parse_json(path.read_bytes(), path)


def _parse_json(content: bytes, path: Path) -> dict[str, Any]:
    try:
        return json.loads(content)
    except ValueError as error:
        raise NemoLiteError(f"{path} is not valid JSON: {error}.") from None

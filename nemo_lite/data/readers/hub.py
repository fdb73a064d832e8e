"""Data sets on the Hugging Face hub.

`datasets` says which files make up a config's split. Our readers then read them, because its own
readers guess types: they would turn the text `007` into 7 and `NA` into nothing.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants

from nemo_lite.data.readers.formats import reader_for
from nemo_lite.data.readers.reading import Reading, Records, choose_split
from nemo_lite.data.values import listed
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.hub import OFFLINE_ADVICE, plain_hub_errors
from nemo_lite.support.quiet import NoHubBar

HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?(?:(?::(?P<config>[^:]+))?:(?P<split>[\w.-]*))?"
)


@dataclass(frozen=True)
class HubSplit:
    key: str
    name: str
    repo: str
    config: str | None
    split: str | None
    snapshot: Path  # The commit's folder in the hub's cache, which is named after it.

    @classmethod
    def open(cls, key: str, match: re.Match[str]) -> "HubSplit":
        with plain_hub_errors(key, match[0]):
            # Offline, this finds the commit that was fetched last.
            snapshot = huggingface_hub.snapshot_download(
                match["repo"],
                repo_type="dataset",
                revision=match["revision"],
                allow_patterns=["README.md"],
                tqdm_class=NoHubBar,
            )
        return cls(key, match[0], match["repo"], match["config"], match["split"] or None, Path(snapshot))

    @property
    def commit(self) -> str:
        return self.snapshot.name

    @property
    def stamp(self) -> str:
        return f"{self.repo}@{self.commit}:{self.config}:{self.split or self.key}"

    def check_unchanged(self) -> None:
        """A commit never changes."""

    def records(self, reading: Reading) -> Records:
        files = self._cached_files(reading) if constants.HF_HUB_OFFLINE else self._files()
        readers = [reader_for(self.key, f"{self.repo}/{file}") for file in files]
        for file, reader in zip(files, readers, strict=True):
            with plain_hub_errors(self.key, self.name):
                path = huggingface_hub.hf_hub_download(
                    self.repo, file, repo_type="dataset", revision=self.commit
                )
            yield from reader(Path(path), f"{self.repo}/{file}", reading)

    def _cached_files(self, reading: Reading) -> list[str]:
        """Offline, `datasets` cannot list the repository, so its patterns are matched in the hub's cache."""
        from datasets import data_files

        missing = NemoLiteError(
            f"{self.key}: not all files of {self.name} are in the hub's cache. {OFFLINE_ADVICE}"
        )
        try:
            patterns, folder = self._card_config()
            found = (
                data_files.sanitize_patterns(patterns) if patterns else data_files.get_data_patterns(folder)
            )
            split = choose_split(self.key, f"the cached copy of {self.repo}", self.split, found)
            paths = data_files.DataFilesList.from_patterns(found[split], folder)
        except FileNotFoundError:
            raise missing from None
        files = [Path(path).relative_to(self.snapshot).as_posix() for path in dict.fromkeys(paths)]
        shard_counts = [int(match[1]) for file in files if (match := re.search(r"\d-of-(\d+)", file))]
        if not files or len(files) < max(shard_counts, default=0):
            raise missing
        reading.notes.append(
            f"{self.name} was read offline, from the {len(files)} file(s) in the hub's cache."
        )
        return files

    def _card_config(self) -> tuple[Any, str]:
        """The file patterns that the data set's card gives for this config, and their folder."""
        card = self.snapshot / "README.md"
        configs = (huggingface_hub.metadata_load(card) or {}).get("configs") if card.exists() else None
        by_name = {config["config_name"]: config for config in configs or [{"config_name": "default"}]}
        defaults = [name for name, config in by_name.items() if config.get("default") or len(by_name) == 1]
        if (config := by_name.get(self.config or next(iter(defaults), "default"))) is None:
            raise NemoLiteError(
                f"{self.key}: {self.repo} has the configs {listed(by_name)}. "
                f"Name one as {self.repo}:CONFIG:SPLIT."
            )
        return config.get("data_files"), str(self.snapshot / config.get("data_dir", ""))

    def _files(self) -> list[str]:
        import datasets

        try:
            with plain_hub_errors(self.key, self.name):
                builder = datasets.load_dataset_builder(self.repo, self.config, revision=self.commit)
        except (ValueError, RuntimeError) as error:  # The config is unknown, or the data set needs a script.
            raise NemoLiteError(
                f"{self.key}: `datasets` cannot load {self.name}: {' '.join(str(error).split())} "
                f"(A config is named as {self.repo}:CONFIG:SPLIT.)"
            ) from None
        urls = builder.config.data_files or {}
        name = f"{self.repo}:{self.config}" if self.config else self.repo
        split = choose_split(self.key, name, self.split, urls)
        matches = [(url, re.fullmatch(r"hf://datasets/[^@]+@\w+/(.+)", url)) for url in urls[split]]
        if foreign := [url for url, match in matches if not match]:
            raise NemoLiteError(f"{self.key}: {self.name} keeps {foreign[0]} outside its repository.")
        return [match[1] for _, match in matches if match]

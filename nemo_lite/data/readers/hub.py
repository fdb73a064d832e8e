"""Data sets on the Hugging Face hub.

`datasets` says which files make up a config's split. Our readers then read them, because its own
guess types: they would turn the text `007` into 7 and `NA` into nothing.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from nemo_lite.data.readers.formats import reader_for
from nemo_lite.data.readers.reading import Reading, Records, choose_split
from nemo_lite.support.errors import NemoLiteError
from nemo_lite.support.hub import plain_hub_errors
from nemo_lite.support.quiet import NoHubBar

HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?(?:(?::(?P<config>[^:]+))?:(?P<split>[\w.-]*))?"
)


@dataclass(frozen=True)
class HubSource:
    key: str
    name: str
    repo: str
    commit: str
    config: str | None
    split: str | None

    @classmethod
    def open(cls, key: str, match: re.Match[str]) -> "HubSource":
        with plain_hub_errors(key, match[0]):
            # A snapshot's folder is named after its commit. Offline, this finds the last one fetched.
            snapshot = huggingface_hub.snapshot_download(
                match["repo"],
                repo_type="dataset",
                revision=match["revision"],
                allow_patterns=["README.md"],
                tqdm_class=NoHubBar,
            )
        return cls(key, match[0], match["repo"], Path(snapshot).name, match["config"], match["split"] or None)

    @property
    def stamp(self) -> str:
        return f"{self.repo}@{self.commit}:{self.config}:{self.split or self.key}"

    def records(self, reading: Reading) -> Records:
        files = self._files()
        readers = [reader_for(self.key, f"{self.repo}/{file}") for file in files]
        for file, reader in zip(files, readers, strict=True):
            with plain_hub_errors(self.key, self.name):
                path = huggingface_hub.hf_hub_download(
                    self.repo, file, repo_type="dataset", revision=self.commit
                )
            yield from reader(Path(path), f"{self.repo}/{file}", reading)

    def _files(self) -> list[str]:
        import datasets

        try:
            with plain_hub_errors(self.key, self.name):
                builder = datasets.load_dataset_builder(self.repo, self.config, revision=self.commit)
        except (ValueError, RuntimeError) as error:  # an unknown config, or a loading script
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

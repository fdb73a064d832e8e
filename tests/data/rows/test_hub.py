from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from nemo_lite.data.readers.sources import find_sources

FILES = {
    None: {"train": ["train-0.csv", "train-1.csv"], "test": ["test.csv"]},
    "extra": {"train": ["extra.csv"], "pictures": ["cat.png"]},
}


@pytest.fixture
def hub(files, monkeypatch):
    state = SimpleNamespace(commit="a" * 40, downloads=[])

    def snapshot_download(repo, repo_type, revision, allow_patterns, tqdm_class):
        assert tqdm_class(disable=False).disable
        if repo != "acme/set":
            raise LocalEntryNotFoundError("No connection.")
        return f"snapshots/{revision or state.commit}"

    def load_dataset_builder(repo, config, revision):
        if config not in FILES:
            raise ValueError(f"BuilderConfig '{config}' not found. Available: ['extra']")
        root = f"hf://datasets/{repo}@{revision}"
        urls = {split: [f"{root}/{name}" for name in names] for split, names in FILES[config].items()}
        return SimpleNamespace(config=SimpleNamespace(data_files=urls))

    def hf_hub_download(repo, name, repo_type, revision):
        state.downloads.append((name, revision))
        return files.write(f"downloads/{name}", f"text,label\n007,{Path(name).stem}\n")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hf_hub_download)
    monkeypatch.setattr(datasets, "load_dataset_builder", load_dataset_builder)
    return state


@pytest.mark.parametrize(
    ("name", "key", "labels"),
    [
        ("acme/set", "data.train", ["train-0", "train-1"]),
        ("acme/set", "data.test", ["test"]),
        ("acme/set:test", "data.val", ["test"]),
        ("acme/set:train[:1]", "data.train", ["train-0"]),
        ("acme/set:extra:train", "data.val", ["extra"]),
    ],
)
def test_config_and_split(files, hub, name, key, labels):
    assert files.fields(name, key=key) == [{"text": "007", "label": label} for label in labels]
    assert hub.downloads == [(f"{label}.csv", hub.commit) for label in labels]


def test_a_commit_is_fetched_once_and_is_the_stamp(files, hub):
    def stamp(name):
        assert files.read(name)[0].place == "acme/set/test.csv, line 2"
        return find_sources("data.train", [name])[0].parts[0].stamp

    first, old = stamp("acme/set:test"), hub.commit
    assert (stamp("acme/set:test"), len(hub.downloads)) == (first, 1)
    hub.commit = "b" * 40
    assert stamp("acme/set:test") != first
    assert stamp(f"acme/set@{old}:test") == first


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("acme/gone", "acme/gone is no local file or folder, and the hub did not serve it"),
        ("acme/set", "has no split 'validation'. It has 'train', 'test'"),
        ("acme/set:other:train", "Available: ['extra']"),
        ("acme/set:extra:pictures", "acme/set/cat.png is in no format that is read"),
    ],
)
def test_hub_errors(files, hub, name, expected):
    assert expected in files.error(name, key="data.val")
    assert not hub.downloads


CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/train-*
  - split: test
    path: data/test-*
---
"""


@pytest.mark.parametrize("card", [CARD, "No metadata."], ids=["card", "guessed"])
def test_offline_a_data_set_comes_from_the_hubs_cache(files, monkeypatch, tmp_path, card):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repo = tmp_path / "hub" / "datasets--acme--set"
    snapshot = repo / "snapshots" / ("a" * 40)
    for folder in snapshot / "data", repo / "refs", repo / "blobs":
        folder.mkdir(parents=True)
    (repo / "refs" / "main").write_text(snapshot.name)
    (snapshot / "README.md").write_text(card)

    def download(shard):
        (repo / "blobs" / str(shard)).write_text(f"text\n00{shard}\n")
        (snapshot / "data" / f"train-0000{shard}-of-00002.csv").symlink_to(f"../../../blobs/{shard}")

    download(0)
    assert "not all files of acme/set are in the hub's cache" in files.error("acme/set")
    download(1)
    assert files.fields("acme/set") == [{"text": "000"}, {"text": "001"}]
    for absent in "acme/set:test", "acme/other":
        message = files.error(absent)
        assert "cache" in message and "login" not in message

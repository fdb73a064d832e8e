import errno
import fcntl
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nemo_lite.support.cache import cached, entries


def build(folder):
    (folder / "data.bin").write_bytes(b"content")
    return {"rows": 3}


def test_an_entry_is_built_once_for_each_identity(tmp_path):
    first = cached(tmp_path, {"a": 1, "b": 2}, build)
    assert cached(tmp_path, {"b": 2, "a": 1}, None) == first and first.summary == {"rows": 3}
    assert {entry.folder for entry in (cached(tmp_path, 2, build), first)} == {
        entry.folder for entry in entries(tmp_path)
    }


@pytest.mark.parametrize("name", ["data.bin", "summary.json", "hashes.json"])
def test_one_flipped_bit_rebuilds_the_entry(tmp_path, capsys, name):
    path = cached(tmp_path, 1, build).folder / name
    content = path.read_bytes()
    damaged = content[:-3] + bytes([content[-3] ^ 1]) + content[-2:]
    path.write_bytes(damaged)
    assert cached(tmp_path, 1, build).summary == {"rows": 3} and path.read_bytes() == content
    assert "is damaged" in capsys.readouterr().err
    path.write_bytes(damaged)
    assert entries(tmp_path) == []


def test_builders_that_share_no_lock_both_get_the_entry(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "no flock")

    def build_together(folder):
        summary = build(folder)
        both_are_building.wait(10)
        return summary

    both_are_building = threading.Barrier(2)
    monkeypatch.setattr(fcntl, "flock", no_locks)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: cached(tmp_path, 1, build_together), range(2))
    assert first == second and (first.folder / "data.bin").read_bytes() == b"content"
    assert not list(tmp_path.glob("*.partial"))


def test_only_abandoned_drafts_are_removed(tmp_path):
    for name in "old.partial", "recent.partial":
        (tmp_path / name).mkdir()
    os.utime(tmp_path / "old.partial", (0, 0))
    cached(tmp_path, 1, build)
    assert [path.name for path in tmp_path.glob("*.partial")] == ["recent.partial"]

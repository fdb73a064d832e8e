import json
from pathlib import Path

import pytest

from nemo_lite.data.readers.sources import find_sources
from nemo_lite.data.rows.table import read_rows
from nemo_lite.support.errors import NemoLiteError
from tests.settings import settings_for


class Files:
    """Writes files into the working folder and reads them back as rows."""

    def __init__(self, data, cache):
        self.data, self.cache = data, cache

    def write(self, name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def read(self, *sources, key="data.train", **settings):
        return read_rows(find_sources(key, list(sources)), self.data.model_copy(update=settings), self.cache)

    def fields(self, name, content=None, **settings):
        if content is not None:
            self.write(name, content)
        return [row.fields for row in self.read(name, **settings)]

    def error(self, name, content=None, **settings):
        with pytest.raises(NemoLiteError) as caught:
            self.fields(name, content, **settings)
        return str(caught.value)


@pytest.fixture(scope="session")
def default_data_settings():
    return settings_for().data


@pytest.fixture
def files(default_data_settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Files(default_data_settings, tmp_path / "cache")

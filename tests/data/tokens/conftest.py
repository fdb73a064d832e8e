import pytest

from tests.data.tokens.helpers import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)

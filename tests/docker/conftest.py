from pathlib import Path

import pytest

from tests.docker.engine import running_engine
from tests.docker.image import build, copy_repository


@pytest.fixture(scope="session")
def _engine():
    with running_engine() as engine:
        yield engine


@pytest.fixture(scope="session")
def image(_engine):
    return build(_engine)


@pytest.fixture
def engine(_engine, image):
    yield _engine
    _engine.remove_containers()


@pytest.fixture
def repository(monkeypatch):
    """Work in a copy of the repository."""
    folder = Path("repository").absolute()
    copy_repository(folder)
    monkeypatch.chdir(folder)
    return folder

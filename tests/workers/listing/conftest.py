import pytest

from support.places import Place


@pytest.fixture(params=["", "memory:/"], ids=["local", "remote"])
def place(request, tmp_path):
    """fsspec's `memory://` is listed as remote storage is, with no server."""
    return Place(tmp_path, request.param)


@pytest.fixture
def disk(tmp_path):
    return Place(tmp_path)

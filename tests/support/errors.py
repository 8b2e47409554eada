"""Expects an error by its code, which outlasts its wording."""

import contextlib

import pytest

from shmloader import ShmloaderError


@contextlib.contextmanager
def raises_code(code, match=None):
    with pytest.raises(ShmloaderError, match=match) as caught:
        yield caught
    assert caught.value.code == code, f"{caught.value.code}: {caught.value}"

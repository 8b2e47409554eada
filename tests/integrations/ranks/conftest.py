import os

import pytest


@pytest.fixture(autouse=True)
def own_environment():
    """Lightning takes the launcher's variables away."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)

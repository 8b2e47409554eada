import pytest


@pytest.fixture
def daemon(running):
    """The module's own `running` daemon, idle again after each test."""
    yield running
    running.dismiss()
    running.wait_until_idle()

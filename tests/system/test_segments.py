import os

import pytest

from shmloader.system import memory


def test_a_segment_is_a_memfd_that_cannot_shrink_and_is_not_inherited():
    with open(memory.create_segment("test", 8192), "r+b") as segment:
        assert os.readlink(f"/proc/self/fd/{segment.fileno()}").startswith("/memfd:shmloader-test")
        assert not os.get_inheritable(segment.fileno())
        with pytest.raises(PermissionError):
            segment.truncate(4096)


def test_a_segment_that_the_system_refuses_is_an_error_and_not_a_file():
    with pytest.raises(OSError, match="memfd_create"):
        memory.create_segment("a name that is too long" * 20, 8192)

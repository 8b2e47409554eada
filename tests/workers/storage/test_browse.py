"""Looking around a source gives the same answers on disk and over HTTP."""

import pytest

from support.processes import run_script
from support.serving import serving_files

FILES = {"/t/_log/0.json": b"{}", "/t/a.bin": b"abc"}

# In a process of its own, since the threads that make requests stay for a worker's life.
SCRIPT = """
    import pytest
    from shmloader import DataError
    from shmloader.workers.storage.files import children, look_up, read_small

    log, file = children("ROOT/t", b"")
    assert (log.name, log.is_folder, file[:3]) == ("_log", True, ("a.bin", False, 3))
    assert look_up("ROOT/t/a.bin", b"") == file
    assert look_up("ROOT/t/_log", b"").is_folder
    assert children("ROOT/none", b"") == children("ROOT/t/a.bin", b"") == []
    assert read_small("ROOT/t/none", b"") is None
    with pytest.raises(DataError, match="a.bin has 3 B"):
        read_small("ROOT/t/a.bin", b"", 2)
    print(read_small("ROOT/t/_log/0.json", b""))
"""


@pytest.mark.parametrize("place", ["local", "remote"])
def test_folders_and_small_files_are_found_and_missing_ones_are_no_fault(place, tmp_path):
    (tmp_path / "t" / "_log").mkdir(parents=True)
    for name, content in FILES.items():
        (tmp_path / name[1:]).write_bytes(content)
    with serving_files(FILES) as server:
        root = server.url if place == "remote" else str(tmp_path)
        assert run_script(tmp_path, SCRIPT.replace("ROOT", root)).stdout == "b'{}'\n"

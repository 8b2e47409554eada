"""The fixture that guards every other test really fails for each kind of leak."""

import os

from support.processes import ROOT, run_python, write_script

LEAKY = """
    import os, subprocess, sys, threading
    import pytest
    import conftest
    from shmloader import Client, Spec
    from shmloader.system import memory

    conftest.SETTLE_SECONDS = 0.2
    kept = []

    def test_process():
        read, write = os.pipe()
        kept.append(subprocess.Popen([sys.executable, "-c", "input()"], stdin=read,
                                     pass_fds=[write], stdout=subprocess.DEVNULL))
        os.close(read), os.close(write)

    def test_thread():
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    def test_descriptor():
        kept.append(open(__file__))

    def test_descriptor_of_a_file_that_is_open_already():
        kept.append(open(__file__))

    def test_segment():
        fd = memory.create_segment("ring", 4096)
        kept.append(memory.Mapping(fd, 4096))
        os.close(fd)

    def test_client(shards):
        kept.append(Client(Spec(shards, 10), output="numpy", workers=1))

    def test_nothing(shards):
        kept[0].kill(), kept[0].wait()
        assert len(list(Client(Spec(shards, 10), output="numpy", workers=1))) == 100
"""


def test_the_fixture_fails_each_kind_of_leak_and_nothing_else(tmp_path):
    conftest = (ROOT / "tests" / "conftest.py").read_text()
    (tmp_path / "conftest.py").write_text(conftest + "\nIN_PROCESS = ()\n")
    write_script(tmp_path, LEAKY, "test_leaky.py")
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "COLUMNS": "500",
    }
    arguments = ["-m", "pytest", "-q", "--tb=no", "-rE", "--basetemp", tmp_path / "temporary"]
    output = run_python(*arguments, cwd=tmp_path, env=environment, check=False).stdout
    errors = dict(
        line.partition("::test_")[2].split(" - ", 1)
        for line in output.splitlines()
        if line.startswith("ERROR")
    )
    assert "7 passed, 6 errors" in output
    for name, message in errors.items():
        assert f"left behind: ['{name.split('_')[0]} " in message

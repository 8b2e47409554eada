"""`pin_memory`, against a stand-in for the CUDA driver that reports the calls which it gets."""

import os
import shutil
import subprocess

import pytest

from support.processes import run_script

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
static int retained, pushed;
int cuDeviceGetCount(int *count) { return *count = 3, 0; }
int cuDeviceGet(int *device, int number) { return *device = 10 + number, 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *on) { return *on = device == 11, 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) {
    return retained++, *context = &pushed, device != 11;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return retained--, 0; }
int cuCtxPushCurrent_v2(void *context) { return pushed++, context != &pushed; }
int cuCtxPopCurrent_v2(void **context) { return pushed--, 0; }
static int report(const char *what, void *start, size_t size) {
    int is_sound = retained == 1 && pushed == 1 && !msync(start, size, MS_ASYNC);
    return dprintf(1, "%s %p %zu\n", is_sound ? what : "unsound", start, size), 0;
}
int cuMemHostRegister_v2(void *start, size_t size, int flags) {
    return getenv("REFUSE") ? 2 : report("pinned", start, size);
}
int cuMemHostUnregister(void *start) { return report("unpinned", start, 1); }
"""

TRAINER = """
import sys
from shmloader import Client, Spec
from shmloader.client.outputs import NumpyOutput

NumpyOutput.transfers = sys.argv[2] == "gpu"
with Client(Spec(sys.argv[1], 100), output="numpy", workers=1, pin_memory=sys.argv[3] == "on") as c:
    assert sum(len(batch["id"]) for batch in c) == 1000
    kept = next(iter(c))["id"]
print("closed", kept.ctypes.data, kept.sum(), flush=True)
del kept
print("dropped", flush=True)
"""


@pytest.fixture(scope="module")
def train(tmp_path_factory, shards):
    if not shutil.which("cc"):
        pytest.skip("the stand-in needs a compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)

    def run(device, option, **variables):
        path = f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}"
        environment = {**os.environ, "LD_LIBRARY_PATH": path, **variables}
        result = run_script(folder, TRAINER, shards, device, option, env=environment)
        return [line.split() for line in result.stdout.splitlines()], result.stderr

    return run


def test_the_ring_is_pinned_once_and_for_as_long_as_a_batch_points_into_it(train):
    (pinned, closed, unpinned, dropped), _ = train("gpu", "on")
    assert [pinned[0], unpinned[0], dropped[0]] == ["pinned", "unpinned", "dropped"]
    assert 0 <= int(closed[1]) - int(pinned[1], 16) < int(pinned[2])
    assert unpinned[1] == pinned[1] and int(closed[2]) == sum(range(100))


@pytest.mark.parametrize("settings", [("gpu", "off"), ("cpu", "on")])
def test_nothing_is_pinned_without_both_the_option_and_a_gpu(train, settings):
    assert [line[0] for line in train(*settings)[0]] == ["closed", "dropped"]


def test_a_refusal_is_one_warning(train):
    lines, log = train("gpu", "on", REFUSE="1")
    assert [line[0] for line in lines] == ["closed", "dropped"]
    assert log.count("not pinned, since cuMemHostRegister_v2 gave CUDA error 2") == 1

"""`shmloader serve`: claims a private socket, and runs the supervisor on it."""

import argparse
import contextlib
import os
import shlex
import signal

from shmloader.supervisor.loop import Supervisor
from shmloader.system.limits import check_ulimits, pool_settings
from shmloader.system.sockets import ENVIRONMENT, default_address, listening
from shmloader.text import counted, shown, size_text


def run(options: argparse.Namespace) -> int:
    settings = pool_settings(options.workers, options.memory, options.worker_memory)
    check_ulimits(settings)
    address = os.path.abspath(os.path.expanduser(options.address or default_address()))
    # Held until the loop handles them, so that an early signal still leaves no file behind.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
    with contextlib.ExitStack() as stack:
        lines = [
            f"shmloader is serving at {shown(address)} with {counted(settings.workers, 'worker')} "
            f"and {size_text(settings.memory_bytes)} of shared memory. To connect trainers:",
            f"  export {ENVIRONMENT}={shlex.quote(address)}",
        ]
        listener = stack.enter_context(listening(address))
        if options.metrics is not None:
            from .metrics import serving

            lines.append(f"Metrics are at {stack.enter_context(serving(options.metrics, address))}")
        os.chdir("/")
        supervisor = Supervisor(listener, settings, owner=None)
        print("\n".join(lines), flush=True)
        supervisor.run()
    return 0

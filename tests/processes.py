"""Real JAX processes on loopback."""

import contextlib
import os
import socket
import subprocess
import sys

from tests.pages import ROOT


@contextlib.contextmanager
def launched(count, arguments, folder):
    """Runs `python *arguments(address, process_id)` `count` times, and kills whatever is left at the end."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(ROOT)}
    processes = []
    try:
        for number in range(count):
            log = folder / f"output-{number}-of-{count}.txt"
            with log.open("w") as output:
                command = [sys.executable, *map(str, arguments(address, number))]
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            processes[-1].log = log
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def finish(processes):
    """What the first process printed, once all have ended well."""
    for process in processes:
        assert process.wait(400) == 0, process.log.read_text()
    return processes[0].log.read_text()

"""What Linux counts for this process."""

import re
from pathlib import Path


def _counter(file: str, name: str) -> int:
    return int(re.findall(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)[0])


def status_mb(name: str) -> float:
    """A size from /proc/self/status, such as "RssAnon" or "VmPTE"."""
    return _counter("status", name) * 1024 / 1e6


def io_bytes(name: str) -> int:
    """A count from /proc/self/io: "rchar" for bytes asked for, "read_bytes" for those from the disk."""
    return _counter("io", name)

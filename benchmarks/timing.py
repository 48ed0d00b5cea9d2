"""Time a whole Python process, and take its peak memory."""

import os
import subprocess
import sys
import time
from statistics import median
from typing import Any, NamedTuple


class ResourceUsage(NamedTuple):
    seconds: float
    peak_gigabytes: float


def measure_process(*arguments: object, check: bool = True, **options: Any) -> ResourceUsage:
    command = [sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 or not check, command
    return ResourceUsage(time.perf_counter() - start, usage.ru_maxrss / 1e6)


def format_spread(values: list[float], spec: str = ".2f") -> str:
    """Format the median and the range."""
    return f"{median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"

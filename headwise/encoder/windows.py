"""Cover a sequence that exceeds a model's maximum length with overlapping windows."""

from typing import NamedTuple


class Window(NamedTuple):
    span: slice  # of the sequence
    core: slice  # of the window: it excludes the margins, which lack context on one side


def make_windows(length: int, size: int, margin: int) -> list[Window]:
    """The concatenated cores cover the sequence exactly once."""
    starts = range(0, max(1, length - 2 * margin), size - 2 * margin)
    windows = []
    for start in starts:
        core_start = 0 if start == starts[0] else margin
        core_stop = None if start == starts[-1] else size - margin
        windows.append(Window(span=slice(start, start + size), core=slice(core_start, core_stop)))
    return windows
